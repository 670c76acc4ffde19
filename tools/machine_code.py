"""The instructions of a program's Hopper kernels, with their source lines and scoreboards."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

# An instruction's second word holds its scheduling: a scoreboard that counts it until its result has
# arrived, and a mask of the scoreboards that it waits for.
SETS_AT, WAITS_AT, N_SCOREBOARDS = 46, 52, 6

LINE = re.compile(
    r'^\t//## File "(?P<file>[^"]+)", line (?P<line>\d+)(?P<is_inlined> inlined)?'
    r"|^(?P<label>\.L_x_\d+):"
    r"|^ +/\*\w+\*/ +(?P<guard>@\S+ )?(?P<operation>[\w.]+)(?P<operands>[^;]*);.*\n +/\* (?P<word>0x\w+) \*/",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    guard: str  # a predicate such as "@!P0", or ""
    operation: str
    operands: str
    sets: int  # masks of scoreboards
    waits: int
    source: tuple[str, ...]  # "file:line", and then the calls that it was inlined at


class Kernel(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]

    def successors(self, index: int) -> list[int]:
        """A call is stepped over."""
        now = self.instructions[index]
        is_jump = now.operation.startswith(("BRA", "BRX"))
        targets = [self.labels[name] for name in re.findall(r"\.L_x_\d+", now.operands)] if is_jump else []
        is_conditional = now.guard or re.search(r"\bU?[PR]\w+,", now.operands)
        leaves = (is_jump or now.operation.startswith(("EXIT", "RET"))) and not is_conditional
        return [i for i in targets + ([] if leaves else [index + 1]) if i < len(self.instructions)]


def parse_kernel(listing: str) -> Kernel:
    kernel, all_scoreboards = Kernel([], {}), (1 << N_SCOREBOARDS) - 1
    source: tuple[str, ...] = ()
    calls: list[str] = []
    for found in LINE.finditer(listing):
        if found["file"]:
            calls.append(f"{found['file']}:{found['line']}")
            if not found["is_inlined"]:
                source, calls = tuple(calls), []
        elif found["label"]:
            kernel.labels[found["label"]] = len(kernel.instructions)
        else:
            word = int(found["word"], 16)
            sets, waits = 1 << (word >> SETS_AT & 7) & all_scoreboards, word >> WAITS_AT & all_scoreboards
            guard = (found["guard"] or "").strip()
            kernel.instructions.append(
                Instruction(guard, found["operation"], found["operands"], sets, waits, source)
            )
    return kernel


def run_nvidia_tool(name: str, *arguments: str | Path, folder: str) -> str:
    program = distribution(f"nvidia-cuda-{name}").locate_file(f"nvidia/cu13/bin/{name}")
    command = [str(program), *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_kernels(program: Path, having: Sequence[str]) -> Iterator[Kernel]:
    """Those that have one of these operations. An object file will do as the program."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        run_nvidia_tool("cuobjdump", "--extract-elf", "all", program.resolve(), folder=folder)

        def read_part(cubin: Path) -> list[Kernel]:
            listing = run_nvidia_tool("nvdisasm", "-c", "-gi", "-hex", cubin, folder=folder)
            texts = listing.split("\n.text.")[1:]
            return [parse_kernel(text) for text in texts if any(name in text for name in having)]

        for kernels in pool.map(read_part, sorted(Path(folder).glob("*.cubin"))):
            yield from kernels
