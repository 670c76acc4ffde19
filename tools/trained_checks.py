"""Checks of a running Kaon against the trained model's expected.json and expected.safetensors.

Each returns what it measured, in words, or raises CheckFailed.
"""

import json
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from safetensors.numpy import load_file

Case = dict[str, Any]


class Tolerance(NamedTuple):
    rms: float
    largest: float


# Twice the errors of transformers 5.17 in BF16 on a CPU, as bf16_errors.py measures them.
HEAD_TOLERANCE = Tolerance(2 * 0.02116, 2 * 0.13026)
LOGPROB_TOLERANCE = Tolerance(2 * 0.00822, 2 * 0.03883)

REFERENCE_LENGTH = 3.36
FORCED_LENGTHS = ((3, 2.52), (2, 2.51), (5, 3.51))  # k, and the length that published recipes force
GREEDY = {"temperature": 0, "return_token_ids": True}


class CheckFailed(AssertionError):
    pass


class Client(Protocol):
    def ask(self, path: str, **body: Any) -> Any: ...

    def get(self, path: str) -> Any: ...


def require(holds: bool, finding: str) -> str:
    if not holds:
        raise CheckFailed(finding)
    return finding


def require_close(errors: ArrayLike, tolerance: Tolerance) -> str:
    rms, largest = float(np.sqrt(np.mean(np.square(errors)))), float(np.max(np.abs(errors)))
    return require(
        rms <= tolerance.rms and largest <= tolerance.largest,
        f"rms error {rms:.3g} (limit {tolerance.rms:.3g}), largest {largest:.3g} ({tolerance.largest:.3g})",
    )


def read_cases(folder: Path, key: str) -> list[Case]:
    """Chats have the key "messages", and code has "prompt"."""
    return [case for case in json.loads((folder / "expected.json").read_bytes()) if key in case]


def complete(server: Client, prompts: Sequence[Any], **fields: Any) -> list[Case]:
    """The prompts arrive together, so they share steps. A new salt makes them run whole."""
    fields = {"cache_salt": uuid.uuid4().hex} | fields
    choices = server.ask("/v1/completions", prompt=prompts, **GREEDY | fields)["choices"]
    return sorted(choices, key=lambda choice: choice["index"])


def require_answers(chats: Sequence[Case], choices: Sequence[Case]) -> str:
    for case, choice in zip(chats, choices, strict=True):
        text = choice["message"]["content"] if "message" in choice else choice["text"]
        require(choice["token_ids"] == case["output_ids"], f"got {text!r:.200}, not {case['text']!r}")
    return f"{len(chats)} answers are exact"


def check_chats_alone(server: Client, chats: Sequence[Case]) -> str:
    choices = []
    for case in chats:
        fields = {key: case[key] for key in ("messages", "tools", "enable_thinking") if key in case}
        choices += server.ask("/v1/chat/completions", max_tokens=200, **GREEDY, **fields)["choices"]
    return require_answers(chats, choices)


def check_chats_batched(server: Client, chats: Sequence[Case]) -> str:
    return require_answers(chats, complete(server, [case["prompt_ids"] for case in chats], max_tokens=200))


def check_scored_code(server: Client, code: Sequence[Case]) -> str:
    """The reference's output as part of the prompt, which takes the prefill kernels."""
    prompts = [case["prompt_ids"] + case["output_ids"] for case in code]
    choices = complete(server, prompts, max_tokens=0, echo=True, logprobs=0)
    errors = [
        np.subtract(choice["logprobs"]["token_logprobs"][len(case["prompt_ids"]) :], case["logprobs"])
        for case, choice in zip(code, choices, strict=True)
    ]
    return require_close(np.concatenate(errors), LOGPROB_TOLERANCE)


def check_decoded_code(server: Client, code: Sequence[Case]) -> str:
    """Scores the reference's tokens through the first that we do not pick, which must be a near tie."""
    fields = {"max_tokens": 64, "logprobs": 5, "return_tokens_as_token_ids": True}
    errors = []
    for case, choice in zip(code, complete(server, [c["prompt_ids"] for c in code], **fields), strict=True):
        for i, wanted in enumerate(case["output_ids"]):
            scores = choice["logprobs"]["top_logprobs"][i]
            found = scores.get(f"token_id:{wanted}", -np.inf)
            errors.append(found - case["logprobs"][i])
            if choice["token_ids"][i] != wanted:
                gap = max(scores.values()) - found
                require(
                    gap <= 2 * LOGPROB_TOLERANCE.largest, f"token {i} of {case['prompt']!r} lost by {gap}"
                )
                break
    return f"{len(errors)} tokens, {require_close(errors, LOGPROB_TOLERANCE)}"


def steps_by_accepted(server: Client) -> list[int]:
    counts = server.get("/debug/mtp_stats").json()["distribution"]
    return [counts[str(accepted)] for accepted in range(len(counts))]


def require_length(server: Client, before: Sequence[int], wanted: float, share: float) -> str:
    steps = np.subtract(steps_by_accepted(server), before)
    length = 1 + float(np.average(np.arange(len(steps)), weights=steps))
    finding = f"{length:.3f} (wanted {wanted} within {share:.0%}); steps by drafts accepted {steps.tolist()}"
    return require(abs(length - wanted) <= share * wanted, finding)


def check_acceptance(server: Client, code: Sequence[Case]) -> str:
    """For a server with k = 3."""
    before = steps_by_accepted(server)
    complete(server, [case["prompt_ids"] for case in code], max_tokens=64)
    return require_length(server, before, REFERENCE_LENGTH, 0.05)


def check_forced(server: Client, length: float) -> str:
    """Over 3,200 steps 1 % is 2.8 standard errors, and the seed fixes the draws on every back end."""
    before = steps_by_accepted(server)
    complete(server, [[1]], n=32, seed=0, max_tokens=round(100 * length), ignore_eos=True)
    return require_length(server, before, length, 0.01)


def check_head_logits(
    command: Sequence[str | Path],
    folder: Path,
    device: str,
    dtype: str = "auto",
    chunk_sizes: Sequence[int] = (1, 7, 33, 100),
    tolerance: Tolerance = HEAD_TOLERANCE,
) -> str:
    """`command` starts drive_mtp_logits, which gives the last row of each chunk."""
    expected = load_file(folder / "expected.safetensors")
    n_rows = len(expected["mtp_logits"])
    rows = [min(start + size, n_rows) - 1 for size in chunk_sizes for start in range(0, n_rows, size)]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "logits"
        words = [str(word) for word in (*command, folder, device, dtype, output, *chunk_sizes)]
        ids = " ".join(map(str, expected["input_ids"]))
        done = subprocess.run(words, input=ids, text=True, capture_output=True, timeout=300)
        require(done.returncode == 0, f"exit status {done.returncode}:\n{done.stdout[:3000]}{done.stderr}")
        found = np.fromfile(output, np.float32).reshape(len(rows), -1)
    return f"{len(rows)} rows, {require_close(found - expected['mtp_logits'][rows], tolerance)}"
