"""Kimi-K3 against the logits of Moonshot's own code."""

import json

import pytest
import torch
from compare_logprobs import complete
from oracle import Oracle, read_tensors
from replaying import replay, run_of
from safetensors.torch import load_file
from serving import serve

# Largest and root mean square. The golden data's README derives them from the reference's own errors.
LIMITS = {"float32": (2e-4, 2e-4), "auto": (0.5, 0.08)}


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "models/golden/kimi-k3-tiny"


@pytest.fixture(scope="module")
def expected(golden):
    return load_file(golden / "expected.safetensors")


def assert_close(found, wanted, dtype):
    assert found.shape == wanted.shape
    largest, rms = (found - wanted).abs().max(), (found - wanted).square().mean().sqrt()
    print(f"largest {largest:.1e}, rms {rms:.1e}")
    assert largest < LIMITS[dtype][0] and rms < LIMITS[dtype][1]


@pytest.mark.parametrize("dtype", LIMITS)
def test_every_logit_and_expert_however_the_text_is_cut(build_dir, golden, expected, dtype):
    tokens = expected["input_ids"].tolist()
    runs = [run_of(tokens), run_of(tokens, chunk=37), run_of(tokens, prompt=1)]
    whole, *others = replay(build_dir, golden, runs, dtype=dtype)
    assert_close(whole.logits, expected["logits"], dtype)
    assert torch.equal(torch.stack(whole.choices), expected["experts"].long())
    assert all(torch.equal(other.logits, whole.logits) for other in others)


def test_an_fp8_cache_is_within_twice_the_references_error(build_dir, golden, expected):
    tokens, wanted = expected["input_ids"].tolist(), expected["logits"]
    (ours,) = replay(build_dir, golden, [run_of(tokens, prompt=180)], kv_cache_dtype="fp8")
    rounded = Oracle(json.loads((golden / "config.json").read_text()), read_tensors(golden), kv_type="fp8")
    error, yardstick = (ours.logits - wanted).std(), (rounded.logits(tokens) - wanted).std()
    print(f"{error:.4f} ({yardstick:.4f})")
    assert error <= 2 * yardstick


def test_served_log_probabilities(build_dir, golden, expected):
    tokens, wanted = expected["input_ids"].tolist(), expected["logits"].log_softmax(-1)
    flags = "--device", "cpu", "--dtype", "float32", "--max-model-len", 256, "--max-num-batched-tokens", 77
    with serve(build_dir, golden, *flags) as server:
        result = complete(server.url, tokens, 1)
    assert result.tokens[-1] == wanted[-1].argmax()
    assert_close(torch.tensor(result.logprobs), wanted[range(len(tokens)), result.tokens[1:]], "float32")


def test_the_oracle_for_other_k3_checkpoints_gives_the_golden_logits(golden, expected):
    oracle = Oracle(json.loads((golden / "config.json").read_text()), read_tensors(golden))
    assert_close(oracle.logits(expected["input_ids"].tolist()), expected["logits"], "float32")
