"""Checks a build on one device against the trained model, through HTTP. It needs no network.

    check_device.py build qwen3.5-tiny --device cuda
    check_device.py build qwen3.5-tiny --device cuda --short --prefix 'compute-sanitizer --error-exitcode 1'

The build must have its tests (-DKAON_TESTS=ON), for drive_mtp_logits.
"""

import argparse
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cache_checks
import trained_checks as checks
from server_process import HttpClient, serving
from trained_checks import Client

Checks = dict[str, Callable[[Client], str]]

# Small, so that several servers start quickly and share one device.
SIZES = ("--max-num-seqs", "16", "--max-model-len", "1024", "--kv-cache-tokens", "8192")


def attempt(name: str, check: Callable[[], str]) -> bool:
    try:
        passed, finding = True, check()
    except Exception as error:
        passed, finding = False, str(error) if isinstance(error, checks.CheckFailed) else repr(error)
    print(f"{'ok  ' if passed else 'FAIL'} {name}: {finding}\n", end="", flush=True)
    return passed


def check_server(name: str, command: Sequence[str], wanted: Checks) -> list[bool]:
    results: list[bool] = []

    def whole_life() -> str:
        with serving(command) as url:
            server = HttpClient(url)
            results.extend(attempt(f"{name}, {what}", partial(run, server)) for what, run in wanted.items())
        return "started and stopped cleanly"

    clean = attempt(name, whole_life)
    return [*results, clean]


def drafts(k: int) -> list[str]:
    return ["--method", "mtp", "--num-speculative-tokens", str(k)]


def plan_servers(folder: Path, short: bool) -> list[tuple[str, list[str], Checks]]:
    chats, code = checks.read_cases(folder, "messages"), checks.read_cases(folder, "prompt")
    chunked, fp8 = ["--long-prefill-token-threshold", "3"], ["--kv-cache-dtype", "fp8"]
    hits: Checks = {"cache hits": partial(cache_checks.check_hits, code=code)}
    tiered = [*cache_checks.HOST_TIER, "--state-checkpoint-interval-tokens", "128"]
    if short:
        few: Checks = {"chats batched": partial(checks.check_chats_batched, chats=chats[2:])}
        return [
            ("plain", [], few),
            ("k = 3, FP8 KV", [*drafts(3), *fp8, "--max-num-batched-tokens", "100"], few),
            (
                "k = 3, host tier",
                drafts(3) + tiered,
                {"cache hit": partial(cache_checks.check_hits, code=code, n_cases=1)},
            ),
        ]
    batched: Checks = {"chats batched": partial(checks.check_chats_batched, chats=chats)}
    answers: Checks = {"chats alone": partial(checks.check_chats_alone, chats=chats), **batched}
    decoded: Checks = {"decoded code": partial(checks.check_decoded_code, code=code)}
    accepted: Checks = {"acceptance length": partial(checks.check_acceptance, code=code)}
    servers: list[tuple[str, list[str], Checks]] = [
        ("plain", [], {**answers, "scored code": partial(checks.check_scored_code, code=code), **decoded}),
        ("k = 3", drafts(3), answers | decoded | accepted),
        ("k = 3, chunked", drafts(3) + chunked, batched | accepted),
        ("k = 7", drafts(7), batched | decoded),
        ("FP8 KV", fp8, answers),
        ("k = 3, FP8 KV", drafts(3) + fp8, batched | accepted),
        ("host tier", tiered, hits),
        ("k = 3, host tier", drafts(3) + tiered, hits),
        ("k = 3, host tier, chunked", [*drafts(3), *tiered, "--max-num-batched-tokens", "100"], hits),
        (
            "k = 3, pool of four",
            [*drafts(3), *cache_checks.POOL_OF_FOUR, *cache_checks.HOST_TIER],
            {"code words": cache_checks.check_code_words},
        ),
    ]
    for k, length in checks.FORCED_LENGTHS:
        flags = [*drafts(k), "--spec-decode-acceptance-length", str(length)]
        servers.append((f"k = {k}, forced", flags, {"length": partial(checks.check_forced, length=length)}))
    return servers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", type=Path, help="the folder with kaon and drive_mtp_logits")
    parser.add_argument("model", type=Path, help="the trained model's folder")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--prefix", type=shlex.split, default=[], help="a command that wraps each program")
    parser.add_argument("--short", action="store_true", help="only a few steps of each kind")
    parser.add_argument("--jobs", type=int, help="programs at once; default: 5 on a GPU and 1 on the CPU")
    return parser.parse_args()


def main() -> int:
    args, started = parse_arguments(), time.monotonic()
    build = args.build.resolve()
    serve = [*args.prefix, str(build / "kaon"), "serve", str(args.model), *SIZES]
    head = partial(
        checks.check_head_logits, [*args.prefix, build / "drive_mtp_logits"], args.model, args.device
    )
    with ThreadPoolExecutor(args.jobs or (5 if args.device == "cuda" else 1)) as pool:
        logits = pool.submit(
            attempt, "head's logits", partial(head, chunk_sizes=[33]) if args.short else head
        )
        servers = [
            pool.submit(check_server, name, [*serve, "--device", args.device, *flags], wanted)
            for name, flags, wanted in plan_servers(args.model, args.short)
        ]
    results = [logits.result(), *(passed for server in servers for passed in server.result())]
    print(f"{sum(results)} of {len(results)} checks passed in {time.monotonic() - started:.1f} s")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
