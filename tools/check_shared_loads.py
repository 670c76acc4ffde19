"""Checks that no kernel hands shared memory back to the copy engine while it is still loading from it.

A barrier does not wait for a warp's loads, so a copy that follows it can overtake one that is held up. That
gives a few wrong rows, rarely, and racecheck misses it. The cure is fence_async_proxy before the barrier.

Usage: check_shared_loads.py PROGRAM
"""

import linecache
import sys
from collections.abc import Iterator
from pathlib import Path

from machine_code import Instruction, Kernel, read_kernels

KERNEL_FOLDER = Path(__file__).resolve().parents[1] / "src/ops/cuda"
COPIES = ("UBLKCP.S", "UTMALDG")
HANDOVERS = ("BAR.", "SYNCS.ARRIVE", "UCGABAR_ARV", *COPIES)

# For each file, pieces of the lines whose loads read only what threads have written.
LOADS_OF_NO_COPY = {
    "experts_few.cuh": ["= starts[threadIdx.x / LANES]", "= plan.jobs[span.job]", "= plan.visits["],
    "experts_grouped_product.cu": ["(x_scales + ", "memory.staging[", "ring.wait_task()"],
    "experts_grouped_ring.cuh": ["(int64_t)rows[first_token"],
    "index_blocks.cuh": ["? totals[turn][lane]"],
    "index_scores.cuh": ["memory.head_weights)[team"],
    "latent_attend_fp8.cu": ["= new_offsets[own_column(i)]", "*= shrinks[own_column(i)]"],
}
# Likewise for barriers that free nothing which a pending load could be reading.
BARRIERS_BEFORE_NO_COPY = {
    "latent_attend_fp8.cu": ["barrier_arrive(unsent)"],  # it announces weights
    "norms_gathered.cuh": ["at.sync()"],  # its one copy comes first
    "one_launch.cu": ["end_block()"],  # which fences before its last barrier
    "product_wide_packed.cu": ["start_square<"],  # it frees the square before, which has been multiplied
}


def is_listed(instruction: Instruction, pieces: dict[str, list[str]]) -> bool:
    for name, line in (place.split(":") for place in short_source(instruction)):
        text = linecache.getline(str(KERNEL_FOLDER / name), int(line))
        if any(piece in text for piece in pieces.get(name, [])):
            return True
    return False


def short_source(instruction: Instruction) -> list[str]:
    return [Path(place).name for place in instruction.source]


def is_shared_load(instruction: Instruction) -> bool:
    return instruction.operation.startswith("LDS") and instruction.guard != "@!PT"


def find_early_handovers(kernel: Kernel, load: int) -> Iterator[Instruction]:
    """Follows every path from a load until something waits for it."""
    paths = [(index, kernel.instructions[load].sets) for index in kernel.successors(load)]
    seen = set(paths)
    while paths:
        index, scoreboards = paths.pop()
        now = kernel.instructions[index]
        if now.waits & scoreboards or now.operation.startswith("MEMBAR"):
            continue
        if now.operation.startswith(HANDOVERS) and not is_listed(now, BARRIERS_BEFORE_NO_COPY):
            yield now
            continue
        # Loads end in order, so a wait for a later one will do. Some have no scoreboard of their own.
        if is_shared_load(now) and not (now.guard and scoreboards):
            scoreboards |= now.sets
        further = {(successor, scoreboards) for successor in kernel.successors(index)} - seen
        seen |= further
        paths += further


def find_hazards(kernel: Kernel) -> Iterator[str]:
    for index, load in enumerate(kernel.instructions):
        if is_shared_load(load) and not is_listed(load, LOADS_OF_NO_COPY):
            for handover in find_early_handovers(kernel, index):
                places = (" in ".join(short_source(each)) for each in (load, handover))
                yield "the load at {} may not have ended at {}".format(*places)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    kernels = list(read_kernels(Path(sys.argv[1]), having=COPIES))
    if not kernels:
        sys.exit(f"{sys.argv[1]} has no kernel that uses the copy engine")
    if hazards := {hazard for kernel in kernels for hazard in find_hazards(kernel)}:
        sys.exit("\n".join(sorted(hazards)))
    print(f"{len(kernels)} kernels end their loads before the copy engine may overwrite them")


if __name__ == "__main__":
    main()
