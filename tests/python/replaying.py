"""Runs drive_replay, and reads what it wrote."""

import json
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from serving import PATIENCE_SECONDS

LOGITS, DRAFT_LOGITS = 0, 1
HEADER_WORDS = 6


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
            input=json.dumps({"runs": runs, **options}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stderr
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
