"""Times the first token of a long chat's next turn: cold, from the device's cache and from the host tier.

    python tools/time_prefix_cache.py FOLDER [-- FLAGS OF KAON SERVE]

FOLDER needs a config, a tokenizer and a chat template; the weights are dummies. The time is the client's,
from sending the messages as text to the first chunk of the stream. Every timed turn brings new tokens of
its own, and the tool fails unless the context came from where it should.
"""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from cache_checks import cached_tokens, from_host, reset, settled_stats
from server_process import PATIENCE_SECONDS, HttpClient, serving
from trained_checks import Case, require

SENTENCE = "the value of each item is read from a file and then returned to its caller with an error code"


def user(text: str) -> Case:
    return {"role": "user", "content": text}


def prose(server: HttpClient, n_tokens: int, seed: int) -> str:
    text = " ".join(random.Random(seed).choices(SENTENCE.split(), k=n_tokens))
    tokens = server.ask("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    return str(server.ask("/detokenize", tokens=tokens[:n_tokens])["prompt"])


def first_token(server: HttpClient, messages: list[Case]) -> tuple[float, Any]:
    """The seconds that it took, and the stream's last chunk, which has the usage."""
    body = {"messages": messages, "max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
    data, chunks, seconds = json.dumps(body).encode(), [], 0.0
    started = time.perf_counter()
    with server.session.post(
        server.url + "/v1/chat/completions", data=data, stream=True, timeout=PATIENCE_SECONDS
    ) as reply:
        require(reply.ok, f"the chat gave {reply.status_code}: {'' if reply.ok else reply.text}")
        for line in reply.iter_lines():
            if line.startswith(b"data: {"):
                chunks.append(json.loads(line.removeprefix(b"data: ")))
                require("error" not in chunks[-1], f"the stream ended with {chunks[-1]}")
                if chunks[-1]["choices"] and not seconds:
                    seconds = time.perf_counter() - started
    return seconds, chunks[-1]


def measure(server: HttpClient, args: argparse.Namespace) -> None:
    context = user(prose(server, args.context, seed=0))
    questions = (prose(server, args.new_tokens, seed) for seed in range(1, sys.maxsize))

    def next_turn(source: str) -> tuple[float, Any]:
        if source != "device":
            reset(server, keep_host_tier=source == "host")
        messages = [context, {"role": "assistant", "content": "Noted."}, user(next(questions))]
        before = from_host(server)
        seconds, last = first_token(server, messages)
        hit, restored = cached_tokens(last), from_host(server) - before
        require(hit == 0 if source == "cold" else hit >= args.context, f"{source}: {hit} tokens were cached")
        require(restored == hit * (source == "host"), f"{source}: {restored} tokens came from the host tier")
        return seconds, last

    def report(source: str, repeats: int) -> None:
        times, lasts = zip(*(next_turn(source) for _ in range(repeats)), strict=True)
        ms = [f"{1e3 * summary(times):.1f}" for summary in (statistics.median, min, max)]
        n_prompt = lasts[-1]["usage"]["prompt_tokens"]
        cells = [source, f"{ms[0]} ({ms[1]} to {ms[2]})", repeats, n_prompt, cached_tokens(lasts[-1])]
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print(
        "| context | first token, ms: median (range) | runs | prompt tokens | cached |\n|---|---|---|---|---|"
    )
    first_token(server, [user(next(questions))])  # a first prefill loads kernels
    if args.cold_repeats:
        report("cold", args.cold_repeats)
    # The chat's first turn leaves the checkpoint from which the others resume.
    first_token(server, [context])
    report("device", args.repeats)
    report("host", args.repeats)
    require(not settled_stats(server)["transfers_failed"], "a copy failed")


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--kaon", type=Path, default=Path(__file__).parent.parent / "build" / "kaon")
    parser.add_argument("--context", type=int, default=65536, help="tokens")
    parser.add_argument("--new-tokens", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cold-repeats", type=int, default=1)
    parser.add_argument("--host-gib", default="10", help="it must hold the context and its checkpoints")
    cut = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:cut])
    if min(args.context, args.new_tokens, args.repeats) < 1 or args.cold_repeats < 0:
        parser.error(
            "--context, --new-tokens and --repeats must be at least 1, and --cold-repeats at least 0"
        )
    # Few seats mean few decode graphs to capture.
    flags = ["--load-format", "dummy", "--max-num-seqs", "4", "--kv-offloading-size", args.host_gib]
    with serving([str(args.kaon.resolve()), "serve", args.folder, *flags, *words[cut + 1 :]]) as url:
        measure(HttpClient(url), args)


if __name__ == "__main__":
    main(sys.argv[1:])
