"""Measures how truly `kaon bench agentx` times a server, against a mock with known delays.

    python tools/time_replay_client.py TOKENIZER_FOLDER [--kaon build/kaon] [--long-tokens 500000]

The mock sends a first token 50 ms after it has read a request, and ten more 10 ms apart. It notes when it
really did, so that its own lateness is not blamed on the client. Four lanes play short turns 20 ms apart. In
a second run, another lane sends long prompts to the same mock, and only the short turns are
judged. The tool fails if the 95th percentile of an error is over 2 ms.
"""

import argparse
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

FIRST_SECONDS, GAP_SECONDS, THINK_SECONDS, N_OUTPUT = 0.05, 0.01, 0.02, 11
N_LANES, N_TURNS, LIMIT_MS = 4, 50, 2
HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(payload: Any) -> bytes:
    event = b"data: %s\n\n" % json.dumps(payload).encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def answer(connection: socket.socket) -> None:
    """The mock's own times go back in the usage, as microseconds in place of token counts."""
    token = chunk({"choices": [{"delta": {"content": "a"}}]})
    with connection.makefile("rb") as request:
        lines = list(iter(lambda: request.readline().strip(), b""))
        if not lines[0].startswith(b"POST"):
            connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        request.read(next(int(line[15:]) for line in lines if line.startswith(b"Content-Length:")))
    start, times = time.monotonic(), []
    connection.sendall(HEAD)
    for i in range(N_OUTPUT):
        time.sleep(max(0, start + FIRST_SECONDS + i * GAP_SECONDS - time.monotonic()))
        times.append(round(1e6 * (time.monotonic() - start)))
        connection.sendall(token)
    usage = {"prompt_tokens": times[0], "completion_tokens": times[-1]}
    connection.sendall(chunk({"choices": [], "usage": usage}) + b"0\r\n\r\n")


def serve(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answer(connection)


def trace(name: str, n_tokens: int, gap: float) -> str:
    turn = {"in": n_tokens, "out": N_OUTPUT, "hash_ids": list(range(n_tokens // 64))}
    return json.dumps({"id": name, "requests": [turn | {"t": i * gap} for i in range(N_TURNS)]})


def replay(args: argparse.Namespace, port: int, traces: list[str]) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "traces.jsonl").write_text("\n".join(traces))
        command = [
            args.kaon,
            "bench",
            "agentx",
            args.tokenizer,
            "--url",
            f"http://127.0.0.1:{port}",
            "--once",
        ]
        command += [
            "--concurrency",
            str(len(traces)),
            "--input-file",
            folder,
            "--output-artifact-dir",
            folder,
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return [json.loads(line) for line in Path(folder, "requests_agentx.jsonl").read_text().splitlines()]


def errors(records: list[Any]) -> dict[str, list[float]]:
    ordered = sorted(records, key=lambda r: (r["play"], r["turn"]))
    return {
        "first token": [r["first_token_at"] - r["sent_at"] - r["input_tokens"] / 1e6 for r in records],
        "end to end": [r["last_token_at"] - r["sent_at"] - r["output_tokens"] / 1e6 for r in records],
        "think time": [
            b["sent_at"] - a["ended_at"] - THINK_SECONDS for a, b in pairwise(ordered) if b["turn"]
        ],
    }


def show(title: str, records: list[Any]) -> bool:
    print(f"{title:<42} error in ms: median    p95   worst")
    passed = True
    for name, values in errors(records).items():
        median, p95, worst = np.percentile(1e3 * np.abs(values), [50, 95, 100])
        print(f"  {name:<52} {median:7.2f}{p95:7.2f} {worst:7.2f}")
        passed &= bool(p95 <= LIMIT_MS)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("--kaon", default="build/kaon")
    parser.add_argument("--long-tokens", type=int, default=500_000)
    args = parser.parse_args()
    short = [trace(f"short{i}", 1000, THINK_SECONDS) for i in range(N_LANES)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(N_LANES + 2):
            multiprocessing.Process(target=serve, args=[listener], daemon=True).start()
        port = listener.getsockname()[1]
        alone = replay(args, port, short)
        mixed = replay(args, port, [*short, trace("long", args.long_tokens, THINK_SECONDS)])
    passed = show("short turns alone", alone)
    passed &= show("short turns beside long ones", [r for r in mixed if r["trace"] != "long"])
    show(f"turns of {args.long_tokens} tokens (not judged)", [r for r in mixed if r["trace"] == "long"])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
