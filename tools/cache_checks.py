"""Checks of a running Kaon's prefix cache with the trained model, in the manner of trained_checks.py."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from server_process import PATIENCE_SECONDS
from trained_checks import GREEDY, LOGPROB_TOLERANCE, Case, Client, require, require_close

N_CONVERSATIONS = 32
# Each conversation takes three pages.
POOL_OF_FOUR = ("--max-num-seqs", "4", "--max-model-len", "176", "--kv-cache-tokens", "768")
HOST_TIER = ("--kv-offloading-size", "0.5")


def settled_stats(server: Client) -> Any:
    """The cache's statistics, once no copy is in flight."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (stats := server.get("/debug/cache_stats").json())["transfers_in_flight"]:
        require(time.monotonic() < deadline, f"copies never ended: {stats}")
        time.sleep(0.005)
    return stats


def reset(server: Client, keep_host_tier: bool = False) -> None:
    settled_stats(server)
    server.ask("/reset_prefix_cache", keep_host_tier=keep_host_tier)


def cached_tokens(reply: Case) -> int:
    return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])


def from_host(server: Client) -> int:
    return int(settled_stats(server)["host"]["cached_tokens"])


def joined_code(code: Sequence[Case]) -> list[int]:
    return [token for case in code for token in case["prompt_ids"] + case["output_ids"]]


def continue_code(server: Client, prompt: Sequence[int], **fields: Any) -> Any:
    scores = {"logprobs": 5, "return_tokens_as_token_ids": True, "max_tokens": 24, "ignore_eos": True}
    return server.ask("/v1/completions", prompt=prompt, **GREEDY | scores | fields)


def differences(cold: Case, warm: Case) -> list[float]:
    """Of the cold reply's tokens, through the first at which the two part, which must be a near tie."""
    errors = []
    wanted, found = cold["choices"][0], warm["choices"][0]
    for i, token in enumerate(wanted["token_ids"]):
        scores = found["logprobs"]["top_logprobs"][i]
        score = scores.get(f"token_id:{token}", -np.inf)
        errors.append(score - wanted["logprobs"]["token_logprobs"][i])
        if found["token_ids"][i] != token:
            gap = max(scores.values()) - score
            require(gap <= 2 * LOGPROB_TOLERANCE.largest, f"after a hit, token {i} lost by {gap}")
            break
    return errors


def check_hits(server: Client, code: Sequence[Case], n_cases: int = 4) -> str:
    """Resumes from an interval of 128, from a prompt's end and from a reply's end, in either tier.

    A restore leaves the same bytes and then runs the same steps as a hit, so those two must be identical.
    """
    text, errors = joined_code(code), []
    for n_first, n_shared in ((150, None), (215, None), (300, 131), (300, 300))[:n_cases]:
        first = text[:n_first]
        replies = []
        for restores in (False, True):
            reset(server)
            said = first + continue_code(server, first)["choices"][0]["token_ids"]
            prompt = said[:n_shared] + text[400:405]
            if restores:
                reset(server, keep_host_tier=True)
            before = from_host(server)
            replies.append(continue_code(server, prompt))
            hit, restored = cached_tokens(replies[-1]), from_host(server) - before
            wanted = n_shared // 128 * 128 if n_shared else len(said) - 1
            require(hit >= wanted, f"{hit} tokens were reused, not {wanted}")
            require(restored == hit * restores, f"{restored} of {hit} tokens came from the host tier")
        require(
            replies[0]["choices"] == replies[1]["choices"], f"a restore of {hit} tokens differs from a hit"
        )
        reset(server)
        cold = continue_code(server, prompt)
        require(cached_tokens(cold) == 0, "a reset left a hit")
        errors += differences(cold, replies[0])
    return (
        f"restores equal hits; against cold, {len(errors)} tokens, {require_close(errors, LOGPROB_TOLERANCE)}"
    )


def check_code_words(server: Client) -> str:
    """For a server with POOL_OF_FOUR and HOST_TIER. All conversations speak at once."""
    words = [f"{stem}-{17 + 29 * i}" for i, stem in enumerate(["amber", "river", "stone", "maple"] * 8)]
    filler = "The value of the first item is read from the file and returned to the caller.\n" * 5
    notes = [[{"role": "user", "content": f"The code word is {word}.\n{filler}"}] for word in words]

    def say(messages: Sequence[Case]) -> Any:
        return server.ask(
            "/v1/chat/completions", messages=messages, enable_thinking=False, max_tokens=24, **GREEDY
        )

    def recall(note: list[Case], noted: Case) -> Any:
        answer = {"role": "assistant", "content": noted["choices"][0]["message"]["content"]}
        return say([*note, answer, {"role": "user", "content": "What is the code word?"}])

    with ThreadPoolExecutor(N_CONVERSATIONS) as pool:
        told = list(pool.map(say, notes))
        before = from_host(server)
        recalled = list(pool.map(recall, notes, told))
    for word, first, second in zip(words, told, recalled, strict=True):
        text, hit = second["choices"][0]["message"]["content"], cached_tokens(second)
        require(text == f"The code word is {word}.", f"the code word was {word}, and the answer {text!r}")
        require(second["usage"]["total_tokens"] > 128, "more than four conversations fit the pool")
        require(hit >= first["usage"]["prompt_tokens"] - 8, f"{word} reused {hit} tokens of {first['usage']}")
    stats, restored = settled_stats(server), from_host(server) - before
    total = sum(map(cached_tokens, recalled))
    finding = f"{len(words)} words recalled; {restored} of {total} reused tokens came from the host tier"
    return require(restored >= total / 2 and not stats["transfers_failed"], finding)
