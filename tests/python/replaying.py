"""Runs drive_replay and drive_dspark_block, and reads what they wrote."""

import json
import random
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from compare_logprobs import random_prompts
from safetensors.numpy import load_file
from serving import PATIENCE_SECONDS
from tiny_models import VOCAB

LOGITS, DRAFT_LOGITS = 0, 1
HEADER_WORDS = 6
N_DRAFTS = 3
# The positions and lengths of the golden draft's blocks.
BLOCKS = [(4, 7), (76, 2), (187, 7)]


@dataclass
class Replay:
    steps: list = field(default_factory=list)  # (position, logits of its rows)
    drafts: dict = field(default_factory=dict)  # logits by (last committed position, index of the draft)
    choice_rows: dict = field(default_factory=lambda: defaultdict(list))

    @property
    def logits(self):
        """A row for each position. A step's rows stand up to where the next step starts."""
        rows = {}
        for position, logits in self.steps:
            rows |= dict(enumerate(logits, position))
        return torch.stack(list(rows.values()))

    @property
    def choices(self):
        """For each router and indexer in the order of running, what it chose at each position."""
        return [torch.cat(rows).long() for rows in self.choice_rows.values()]


def run_of(tokens, prompt=None, chunk=None, **more):
    n = len(tokens)
    return {"tokens": tokens, "length": n, "prompt": prompt or n, "chunk": chunk or n, **more}


def replay(build_dir, folder, runs, **options):
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "tables"
        done = subprocess.run(
            [build_dir / "drive_replay", folder, output],
            input=json.dumps({"runs": runs, "device": "cpu", **options}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stderr
        assert all(own.read_bytes() == output.read_bytes() for own in Path(scratch).glob("tables.*"))
        words = torch.from_numpy(np.fromfile(output, np.int32))
    replays = [Replay() for _ in runs]
    while len(words):
        run, kind, index, position, n_rows, width = words[:HEADER_WORDS].tolist()
        end = HEADER_WORDS + n_rows * width
        table, words = words[HEADER_WORDS:end].view(n_rows, width), words[end:]
        if kind == LOGITS:
            replays[run].steps.append((position, table.view(torch.float32)))
        elif kind == DRAFT_LOGITS:
            replays[run].drafts[position, index] = table.view(torch.float32)[0]
        else:
            replays[run].choice_rows[index].append(table)
    return replays


def guessed_run(n_prompt, n_decoded, chunk):
    """A text, and drafts of which a seeded third are wrong. Both reach past the last step's rows."""
    (text,) = random_prompts([n_prompt + n_decoded + 3 * N_DRAFTS], VOCAB)
    spoil = random.Random(n_prompt)
    guesses = [(token + (spoil.random() < 1 / 3)) % VOCAB for token in text]
    return run_of(text, n_prompt, chunk, guesses=guesses, length=n_prompt + n_decoded)


def draft_logits(oracle, run, found):
    """The oracle's logits for each of `found.drafts`."""
    text, hidden, wanted = run["tokens"], oracle.target.hidden(run["tokens"]), {}
    for last in {position for position, _ in found.drafts}:
        keys = [(last, index) for index in range(N_DRAFTS) if (last, index) in found.drafts]
        drafts = run["guesses"][last + 2 :][: len(keys)]
        wanted |= zip(keys, oracle.draft_logits(hidden[: last + 1], text[1 : last + 2], drafts), strict=True)
    return torch.stack([wanted[key] for key in found.drafts])


def draft_errors(oracle, run, found):
    return torch.stack(list(found.drafts.values())) - draft_logits(oracle, run, found)


def drafted_block(build_dir, folder, draft_folder, device, tokens, length, dtype, chunk):
    """The block after the tokens, of which the last is newly picked."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "block"
        words = [folder, draft_folder, dtype, length, chunk, output, device, *tokens]
        subprocess.run([build_dir / "drive_dspark_block", *map(str, words)], check=True)
        logits, rest = np.split(np.fromfile(output, np.float32), [-2 * length])
    parts = [*logits.reshape(2, length, -1), *rest.reshape(2, length)]
    return dict(zip(["logits", "base_logits", "tokens", "confidence"], parts, strict=True))


def block_errors(build_dir, golden, device, position, length, dtype, chunk):
    """How far a DSpark block is from the golden data."""
    ids = load_file(golden / "expected.safetensors")["input_ids"]
    wanted = load_file(golden / "draft/expected.safetensors")
    block = drafted_block(
        build_dir, golden, golden / "draft", device, ids[: position + 1], length, dtype, chunk
    )
    return {name: np.abs(part - wanted[f"P{position}_T{length}.{name}"]) for name, part in block.items()}
