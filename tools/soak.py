"""Sends a server seeded, mixed and ill-behaved traffic. Checks its answers, its cache's books and its memory.

soak.py build/kaon MODEL --requests 20000 --flags='--device cpu'
soak.py build/kaon MODEL --seconds 300 --flags='--device cuda' --may-differ 0.05
"""

import argparse
import http.client
import itertools
import json
import math
import random
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from cache_checks import settled_stats
from server_process import PATIENCE_SECONDS, HttpClient, running, serving
from soak_requests import Answer, Case, Json, as_stream, draw_cases, read_answer
from trained_checks import require

N_ROUNDS, N_CLIENTS, FLOOD = 10, 8, 16
SIZES = ["--served-model-name", "m", "--max-model-len", "704", "--max-num-seqs", "4"]
TIGHT = ["--kv-cache-tokens", "768", "--max-queued-requests", "8"]
ALONE = ["--no-enable-prefix-caching", "--kv-cache-tokens", "1024"]
HABITS = {"whole": 400, "streamed": 400, "slow": 50, "gone": 100, "malformed": 20, "flood": 3, "reset": 2}


class Move(NamedTuple):
    """The largest change among an answer's log-probabilities."""

    size: float
    place: int  # among the ids
    scores: tuple[float, float]  # in traffic, and alone
    n_like_it: int  # a bad state spoils many tokens, and a bad logit one
    ids: tuple[int, ...]


def largest_move(answer: Answer, scores: Sequence[float]) -> Move:
    sizes = [abs(a - b) for a, b in zip(answer.logprobs, scores, strict=True)]
    size, at = max(zip(sizes, range(len(sizes)), strict=True))
    place, n_like_it = len(answer.ids) - len(sizes) + at, sum(other > size / 4 for other in sizes)
    return Move(size, place, (answer.logprobs[at], scores[at]), n_like_it, answer.ids)


class Traffic:
    """Request i depends on the seed and i alone. What runs beside it does not repeat."""

    def __init__(self, url: str, seed: int, solo: list[tuple[Case, Answer]], is_exact: bool) -> None:
        self.address, self.seed, self.solo = url.removeprefix("http://"), seed, solo
        self.is_exact = is_exact
        self.numbers = itertools.count()
        self.departures: set[Answer] = set()  # those that took other tokens than their solo runs
        self.moves: set[Move] = set()  # of the others

    def send(self, path: str, body: Json) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)
        connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        return connection

    def judge(self, connection: http.client.HTTPConnection, case: Case, wanted: Answer, slow: bool) -> str:
        reply, data = connection.getresponse(), b""
        for _ in range(10 if slow else 0):
            data += reply.read(100)
            time.sleep(0.01)
        data += reply.read()
        if reply.status == 429:
            return "overloaded"
        require(reply.status == 200, f"{case} gave {reply.status}: {data[:500]!r}")
        answer = read_answer(case.path, data)
        if self.is_exact:
            require(answer == wanted, f"{case}\n  gave {answer}\n  alone {wanted}")
        if answer._replace(logprobs=wanted.logprobs) == wanted:
            if answer.ids:
                self.moves.add(largest_move(answer, wanted.logprobs))
            return "equal"
        if answer.ids:
            self.departures.add(answer)
        return "different" if answer.ids else "different, without scores"

    def flood(self, chosen: list[tuple[Case, Answer]]) -> list[str]:
        with ExitStack() as stack:
            sent = [stack.enter_context(closing(self.send(*case))) for case, _ in chosen]
            return [self.judge(each, *pair, slow=False) for each, pair in zip(sent, chosen, strict=True)]

    def expect(self, status: int, path: str, body: Json) -> None:
        with closing(self.send(path, body)) as connection:
            found = connection.getresponse().status
            require(found in (status, 429), f"{path} gave {found} for {body}")

    def play(self, rng: random.Random) -> list[str]:
        (habit,) = rng.choices(list(HABITS), list(HABITS.values()))
        case, wanted = rng.choice(self.solo)
        if habit == "flood":
            return self.flood(rng.choices(self.solo, k=FLOOD))
        if habit == "reset":
            self.expect(200, "/reset_prefix_cache", {"keep_host_tier": rng.random() < 0.8})
            return [habit]
        if habit == "malformed":
            self.expect(400, case.path, case.body | {"temperature": "hot"})
            return [habit]
        body = case.body if habit == "whole" else as_stream(case)
        # A new salt makes new entries, so that neither tier ever settles.
        salt = {"cache_salt": str(rng.random())} if rng.random() < 0.2 else {}
        with closing(self.send(case.path, body | salt)) as connection:
            if habit != "gone":
                return [self.judge(connection, case, wanted, habit == "slow")]
            if n_bytes := rng.choice([0, 1, 1000]):
                with connection.getresponse() as reply:
                    reply.read(n_bytes)
            return [habit]

    def run_round(self, n_requests: float, seconds: float) -> Counter[str]:
        deadline = time.monotonic() + seconds
        # The longest replies at once, so that even a short soak overloads and preempts.
        outcomes = self.flood(sorted(self.solo, key=lambda pair: -pair[1].n_tokens)[:FLOOD])

        def run_client(_: int) -> None:
            while len(outcomes) < n_requests and time.monotonic() < deadline:
                outcomes.extend(self.play(random.Random(f"{self.seed} {next(self.numbers)}")))

        with ThreadPoolExecutor(N_CLIENTS) as pool:
            list(pool.map(run_client, range(N_CLIENTS)))
        return Counter(outcomes)


def metric(server: HttpClient, name: str) -> float:
    return float(re.findall(rf"^vllm:{name}{{.*}} (\S+)$", server.get("/metrics").text, re.MULTILINE)[0])


def find_leaks(server: HttpClient) -> Iterator[str]:
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        if value := metric(server, name):
            yield f"{name} is {value}"
    stats = settled_stats(server)
    for name in ("device", "host"):
        tier = stats[name]
        known = tier["free_pages"] + tier["pages"] + tier["checkpoints"] * stats["checkpoint_pages"]
        if known != tier["capacity_pages"]:
            yield f"the {name} tier has lost {tier['capacity_pages'] - known} pages"


def require_no_leak(server: HttpClient) -> None:
    """The server may not yet have seen the last clients leave."""
    deadline = time.monotonic() + PATIENCE_SECONDS / 10
    while leaks := list(find_leaks(server)):
        require(time.monotonic() < deadline, f"when idle, {'; '.join(leaks)}")
        time.sleep(0.02)


def own_mib(pid: int) -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def count_hard_cases(server: HttpClient, outcomes: Counter[str]) -> dict[str, int]:
    stats, drafts = settled_stats(server), server.get("/debug/mtp_stats").json()
    counts = {
        "overloads": outcomes["overloaded"],
        "preemptions": int(metric(server, "num_preemptions_total")),
        "tokens from the device's cache": stats["device"]["cached_tokens"],
        "tokens from the host tier": stats["host"]["cached_tokens"],
    }
    if drafts["enabled"]:
        counts["accepted drafts"] = drafts["total_accepted_tokens"]
        counts["rejected drafts"] = drafts["total_draft_tokens"] - drafts["total_accepted_tokens"]
    return counts


def answer_alone(command: list[str], cases: list[Case]) -> list[tuple[Case, Answer]]:
    with serving([*command, *ALONE]) as url:
        server = HttpClient(url)
        replies = [json.dumps(server.ask(case.path, **case.body)).encode() for case in cases]
    return [(case, read_answer(case.path, reply)) for case, reply in zip(cases, replies, strict=True)]


def rescore_alone(command: list[str], answers: set[Answer]) -> Iterator[Move]:
    """A rounding may flip a token, but each score must still be that of the tokens before it."""
    with serving([*command, *ALONE]) as url:
        server = HttpClient(url)
        for answer in answers:
            reply = server.ask("/v1/completions", prompt=answer.ids, echo=True, logprobs=0, max_tokens=0)
            scores = reply["choices"][0]["logprobs"]["token_logprobs"]
            yield largest_move(answer, scores[-answer.n_tokens :])


def require_small(moves: dict[str, set[Move]], limit: float) -> None:
    """Roundings give a smooth tail, and a fault a few outliers. The ids let a reference score the worst."""
    findings = []
    for kind, some in moves.items():
        largest = [f"{move.size:.3f}" for move in sorted(some, reverse=True)[:8]]
        findings.append(f"log-probabilities of {kind} answers moved by {', '.join(largest)} and less")
    worst = max(itertools.chain(*moves.values()))
    report = "; ".join(findings)
    require(worst.size <= limit, f"{report}; too far: {worst}")
    print(report)


def require_few_different(outcomes: Counter[str], limit: float) -> None:
    n_different = outcomes["different"] + outcomes["different, without scores"]
    share = n_different / (outcomes["equal"] + n_different)
    require(share <= limit, f"{share:.1%} of the answers differ, and the limit is {limit:.1%}")


def soak(args: argparse.Namespace, traffic: Traffic, server: HttpClient, pid: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    memory = []
    for _ in range(N_ROUNDS):
        outcomes += traffic.run_round(args.requests / N_ROUNDS, args.seconds / N_ROUNDS)
        require_no_leak(server)
        memory.append(own_mib(pid))
        print(f"{outcomes.total()} requests, {memory[-1]:.2f} MiB: {dict(outcomes)}", flush=True)
    hard_cases, growth = count_hard_cases(server, outcomes), memory[-1] - memory[N_ROUNDS // 2 - 1]
    print(f"{hard_cases}\nmemory grew by {growth:.2f} MiB in the second half")
    require(growth <= args.may_grow, "memory grows")
    require(all(hard_cases.values()), "some hard case never came up")
    return outcomes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kaon", help="the program")
    parser.add_argument("model", help="a folder or hub id, with a chat template")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--requests", type=int, default=math.inf)
    length.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--flags", type=shlex.split, default=[], help="for both servers")
    drafts = "--method mtp --num-speculative-tokens 3"
    parser.add_argument("--drafts", type=shlex.split, default=drafts, help="default: %(default)s")
    parser.add_argument("--host-gib", default="0.5", help="the host tier; default: %(default)s")
    parser.add_argument("--step-rows", default="128", help="704 fits any prompt; default: %(default)s")
    parser.add_argument("--cases", type=int, default=300, help="different requests; default: %(default)s")
    parser.add_argument("--may-differ", type=float, default=0, help="a share of the texts, for a GPU")
    parser.add_argument(
        "--may-move", type=float, default=0.5, help="a score's limit then; default: %(default)s"
    )
    parser.add_argument("--may-grow", type=float, default=4, help="MiB; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    plain = [args.kaon, "serve", args.model, *SIZES, *args.flags]
    solo = answer_alone(plain, draw_cases(args.seed, args.cases))
    sizes = ["--max-num-batched-tokens", args.step_rows, "--kv-offloading-size", args.host_gib]
    with running([*plain, *TIGHT, *sizes, *args.drafts]) as (url, pid):
        traffic = Traffic(url, args.seed, solo, is_exact=not args.may_differ)
        outcomes = soak(args, traffic, HttpClient(url), pid)
    if args.may_differ:
        require_small(
            {"equal": traffic.moves, "other": set(rescore_alone(plain, traffic.departures))}, args.may_move
        )
        # Last, since only the scores tell whether many differences come from a fault.
        require_few_different(outcomes, args.may_differ)
    print("passed")


if __name__ == "__main__":
    main()
