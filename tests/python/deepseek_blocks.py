"""Runs the drivers that look between DeepSeek-V4.1's blocks, and reads what they wrote."""

import subprocess
from collections import defaultdict

import numpy as np
import torch

# Of the golden model.
HIDDEN, N_STREAMS, N_LAYERS = 256, 4, 8
# Layer 2's blocks, and the median relative error that the golden data's README allows them.
GOLDEN_BLOCKS = [("attn", 4, 0.03), ("ffn", 5, 0.02)]
KINDS = "result", "streams", "weights", "input", "with_engram", "logits", "draft_logits"


def run_blocks(build_dir, golden, scratch, tokens, dtype, block=-1, inputs=None, device="cpu"):
    """For each block, its results and the streams after it."""
    if inputs is not None:
        inputs.float().numpy().tofile(scratch / "in")
    words = [golden, device, dtype, scratch / "out", block, scratch / "in", *tokens]
    subprocess.run([build_dir / "drive_sublayers", *map(str, words)], check=True)
    blocks = torch.from_numpy(np.fromfile(scratch / "out", np.float32)).view(2 * N_LAYERS, -1)
    results, streams = blocks.split([len(tokens) * HIDDEN, len(tokens) * N_STREAMS * HIDDEN], 1)
    return results.view(-1, len(tokens), HIDDEN), streams.view(-1, len(tokens), N_STREAMS, HIDDEN)


def row_errors(found, wanted):
    return (found - wanted).norm(dim=1) / wanted.norm(dim=1)


def golden_block_error(build_dir, golden, scratch, expected, name, block, dtype="auto", device="cpu"):
    inputs, wanted = expected[f"b.layer2.{name}_in"], expected[f"b.layer2.{name}_out"].float()
    tokens = expected["ids"][: len(inputs)].tolist()
    results, _ = run_blocks(build_dir, golden, scratch, tokens, dtype, block, inputs, device)
    return row_errors(results[block], wanted).median()


def guided_tables(build_dir, folder, device, tokens, n_prompt, chunk, output, guide=""):
    """The rows of all steps, by their kind and number."""
    words = [folder, device, n_prompt, chunk, output, guide, *tokens]
    subprocess.run([build_dir / "drive_guided_blocks", *map(str, words)], check=True)
    words, tables = torch.from_numpy(np.fromfile(output, np.int32)), defaultdict(list)
    while len(words):
        kind, number, n_rows, width = words[:4].tolist()
        table, words = words[4 : 4 + n_rows * width], words[4 + n_rows * width :]
        tables[KINDS[kind], number].append(table.view(torch.float32).view(n_rows, width))
    return {key: torch.cat(rows) for key, rows in tables.items()}
