"""DeepSeek-V4.1 on the GPU, against the golden data and, block by block, against our CPU.

Its roundings flip so often that two right implementations' logits are far apart, so those are a smoke test.
"""

import json

import pytest
import torch
from compare_logprobs import random_prompts
from deepseek_blocks import GOLDEN_BLOCKS, golden_block_error, guided_tables, row_errors
from replaying import replay, run_of
from safetensors.torch import load_file
from tiny_models import VOCAB, write_tiny

# For the median row, and for nine in ten. One flipped rounding to FP8 moves a block's result by about 2 %.
ROUNDINGS = 2**-8, 2**-7
LIMITS = {"result": (2**-8, 0.04), "weights": (1e-3, 2e-3)}


@pytest.fixture
def golden(shared):
    return shared / "models/golden/deepseek-v4.1-tiny"


@pytest.fixture
def expected(golden):
    return load_file(golden / "expected.safetensors")


def test_the_golden_logits_are_near(build_dir, golden, expected, gpu):
    tokens = expected["ids"].tolist()
    runs = [run_of(tokens), run_of(tokens, chunk=37), run_of(tokens, prompt=1)]
    for found in replay(build_dir, golden, runs, device=gpu):
        error = (found.logits - expected["b.logits"]).square().mean().sqrt()
        print(f"rms {error:.2f}")
        assert error < 0.6


@pytest.mark.parametrize(("name", "block", "limit"), GOLDEN_BLOCKS)
def test_one_block_rounds_as_the_reference(build_dir, golden, expected, tmp_path, gpu, name, block, limit):
    error = golden_block_error(build_dir, golden, tmp_path, expected, name, block, device=gpu)
    print(f"{name} {error:.4f}")
    assert error <= limit


def assert_blocks_agree(build_dir, folder, scratch, gpu, tokens, n_prompt, chunk):
    """A flipped choice of experts or rows moves a row far, so a tenth of the rows have no limit."""
    run = tokens, n_prompt, chunk
    wanted = guided_tables(build_dir, folder, "cpu", *run, scratch / "cpu")
    found = guided_tables(build_dir, folder, gpu, *run, scratch / "gpu", scratch / "cpu")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    n_blocks = 2 * (text["num_hidden_layers"] + text["num_nextn_predict_layers"])
    assert sum(kind == "result" for kind, _ in found) == n_blocks and ("draft_logits", 4) in found
    failures, worst = [], {}
    for (kind, number), rows in found.items():
        median, most = row_errors(rows, wanted[kind, number]).quantile(torch.tensor([0.5, 0.9])).tolist()
        worst[kind] = [max(pair) for pair in zip(worst.get(kind, (0, 0)), (median, most), strict=True)]
        median_limit, most_limit = LIMITS.get(kind, ROUNDINGS)
        if not (rows.isfinite().all() and median <= median_limit and most <= most_limit):
            failures.append((kind, number, median, most))
    print(*(f"{kind} {median:.1e} {most:.1e};" for kind, (median, most) in worst.items()))
    assert not failures


# Kernels change at 64 rows. Both whole prompts are longer than the exact tail.
@pytest.mark.parametrize(("n_prompt", "chunk"), [(180, 180), (171, 37), (1, 1)])
def test_each_golden_block_agrees_with_the_cpu(build_dir, golden, expected, tmp_path, gpu, n_prompt, chunk):
    tokens = expected["ids"].tolist()[: max(n_prompt + 23, 70)]
    assert_blocks_agree(build_dir, golden, tmp_path, gpu, tokens, n_prompt, chunk)


@pytest.mark.parametrize("stored", ["fp8", "bf16"])
def test_each_block_of_a_seeded_checkpoint_agrees_with_the_cpu(build_dir, tmp_path, gpu, stored):
    write_tiny(tmp_path / "model", "deepseek_v41-gpu", stored)
    (tokens,) = random_prompts([220], VOCAB)
    assert_blocks_agree(build_dir, tmp_path / "model", tmp_path, gpu, tokens, 201, 130)
