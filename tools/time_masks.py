"""Times token masks for Qwen's full vocabulary, in CPU time of the calling thread.

Usage: time_masks.py BUILD_DIR TOKENIZER_JSON[.gz]. The build needs -DKAON_TESTS=ON.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from structured_schemas import CASES, PROSE, record, text

VOCAB_SIZE, END_TOKEN = 248320, 248046
Request = dict[str, Any]


def examples(indent: int | None = None) -> list[Request]:
    return [
        {"schema": case.schema, "text": json.dumps(case.example, ensure_ascii=False, indent=indent)}
        for case in CASES.values()
    ]


def workloads() -> Iterator[tuple[str, list[Request]]]:
    """Each runs after those before it, in one process."""
    yield "40 schemas, first sight", examples()
    yield "40 schemas, again", examples()
    yield "the same with 3 drafts", [request | {"drafts": 3} for request in examples()]
    yield "the same schemas, new layout", examples(indent=2)
    yield "new schemas of known kinds", [r | {"schema": r["schema"] | {"title": "New"}} for r in examples()]
    bounded = [
        {"schema": record(a=text(len(PROSE) * n, 50)), "text": json.dumps({"a": PROSE * n})} for n in (1, 8)
    ]
    yield "up to maxLength, first sight", bounded
    yield "up to maxLength, again", bounded
    novel = {f"{word}_{i}": [i, word] for i, word in enumerate(PROSE.split())}
    yield "JSON mode, new keys", [{"schema": {"type": "object"}, "text": json.dumps(novel)}]
    tools = [{"name": "write", "parameters": record(path=text(80), content={"type": "string"})}]
    values = f"<parameter=path>\na.txt\n</parameter>\n<parameter=content>\n{PROSE}\n{PROSE}\n</parameter>\n"
    call = f"{PROSE}\n</think>\n\n<tool_call>\n<function=write>\n{values}</function>\n</tool_call>"
    forced = [{"tools": tools, "calls": "required", "thinking": "open", "text": call}]
    yield "reasoning and a call, first sight", forced
    yield "reasoning and a call, again", forced
    reply = call.replace("<tool_call>", f"{PROSE}\n\n<tool_call>")
    chosen = [{"tools": [tools[0] | {"strict": True}], "thinking": "open", "text": reply}]
    yield "text and a strict call, first sight", chosen
    yield "text and a strict call, again", chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("tokenizer", type=Path)
    args = parser.parse_args()
    loads = list(workloads())
    lines = "".join(json.dumps(request) + "\n" for _, requests in loads for request in requests)
    with tempfile.TemporaryDirectory() as folder:
        content = args.tokenizer.read_bytes()
        Path(folder, "tokenizer.json").write_bytes(
            gzip.decompress(content) if args.tokenizer.suffix == ".gz" else content
        )
        command = [args.build / "drive_grammar", folder, str(VOCAB_SIZE), str(END_TOKEN)]
        output = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout
    answers = map(json.loads, output.splitlines())
    print(
        "| workload | masks | mean, µs | 99th percentile, µs | worst, µs | median compile, ms | worst, ms |"
    )
    print("|---" * 7 + "|")
    for name, requests in loads:
        results = [next(answers) for _ in requests]
        if not all(result.get("ends") for result in results):
            raise SystemExit(f"{name}: a text was not accepted")
        times = sorted(us for result in results for us in result["mask_us"])
        compiles = [result["compile_us"] / 1000 for result in results]
        print(
            f"| {name} | {len(times)} | {statistics.mean(times):.1f} | {times[len(times) * 99 // 100]:.0f} "
            f"| {times[-1]:.0f} | {statistics.median(compiles):.2f} | {max(compiles):.1f} |"
        )


if __name__ == "__main__":
    main()
