"""DeepSeek-V4.1 against the outputs of DeepSeek's own code. The golden data's README derives the limits."""

import json

import pytest
import torch
from compare_logprobs import complete, random_prompts
from deepseek_blocks import GOLDEN_BLOCKS, golden_block_error, run_blocks
from make_checkpoint import read_token_classes
from matrices import quick_and_full
from oracle import read_tensors
from oracle_deepseek import DeepseekOracle
from replaying import drafted_block, replay, run_of
from safetensors.torch import load_file
from serving import serve
from tiny_models import VOCAB, write_tiny

LIMIT = 1e-4
# The order in which a step chooses: each indexer comes before its layer's router, and candidates last.
CHOICES = [0, 1, "selected", 2, 3, "selected", 4, "selected", "candidates", 5, "selected", 6, 7]


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "models/golden/deepseek-v4.1-tiny"


@pytest.fixture(scope="module")
def expected(golden):
    return load_file(golden / "expected.safetensors")


@pytest.fixture(scope="module")
def tokens(expected):
    return expected["ids"].tolist()


def assert_close(found, wanted):
    assert found.shape == wanted.shape
    largest = (found - wanted).abs().max()
    print(f"largest error {largest:.1e}")
    assert largest < LIMIT


def cuts_of(tokens):
    return [
        run_of(tokens),
        run_of(tokens, chunk=37),
        run_of(tokens, chunk=3, prompt=101),
        run_of(tokens, prompt=1),
    ]


def test_every_logit_and_choice_however_the_text_is_cut(build_dir, golden, expected, tokens):
    selected = iter(expected["a.selected"])
    named = {"selected": lambda: next(selected), "candidates": lambda: expected["a.candidate_blocks"]}
    choices = [named[entry]() if entry in named else expected["a.experts"][entry] for entry in CHOICES]
    replays = replay(build_dir, golden, cuts_of(tokens), dtype="float32")
    assert_close(replays[0].logits, expected["a.logits"])
    for found in replays:
        assert torch.equal(found.logits, replays[0].logits)
        for ours, theirs in zip(found.choices, choices, strict=True):
            assert torch.equal(ours, theirs.long())


def test_with_its_roundings_the_logits_are_near_and_do_not_depend_on_the_cut(
    build_dir, golden, expected, tokens
):
    whole, *others = replay(build_dir, golden, cuts_of(tokens))
    error = (whole.logits - expected["b.logits"]).square().mean().sqrt()
    print(f"rms {error:.2f}")
    assert error < 0.6
    assert all(torch.equal(other.logits, whole.logits) for other in others)


def test_each_blocks_result_and_the_streams(build_dir, golden, expected, tokens, tmp_path):
    results, streams = run_blocks(build_dir, golden, tmp_path, tokens, "float32")
    positions = expected["a.positions"].long()
    assert_close(results[0::2, positions], expected["a.attn_out"])
    assert_close(results[1::2, positions], expected["a.ffn_out"])
    assert_close(streams[1::2, positions], expected["a.streams"])


@pytest.mark.parametrize(("name", "block", "limit"), GOLDEN_BLOCKS)
def test_one_block_rounds_as_the_reference(build_dir, golden, expected, tmp_path, name, block, limit):
    rounded, unrounded = (
        golden_block_error(build_dir, golden, tmp_path, expected, name, block, dtype)
        for dtype in ("auto", "float32")
    )
    print(f"{rounded:.4f}, and {unrounded:.4f} without rounding")
    assert rounded <= limit < unrounded


# Both 203 tokens and 102 are longer than the exact tail.
@pytest.mark.parametrize("chunk", [1, 37, 512])
def test_the_drafts(build_dir, golden, expected, tokens, chunk):
    for index, last in enumerate(expected["a.draft.positions"].tolist()):
        first, *drafts = expected["a.draft.tokens"][index].tolist()
        block = drafted_block(build_dir, golden, "", "cpu", [*tokens[: last + 1], first], 5, "float32", chunk)
        assert block["tokens"].tolist() == drafts
        assert_close(torch.from_numpy(block["logits"]), expected["a.draft.logits"][index])
        assert_close(
            torch.from_numpy(block["confidence"]), expected["a.draft.confidence_logit"][index].sigmoid()
        )


def test_served_log_probabilities_and_the_greedy_reply(build_dir, golden, expected, tokens):
    wanted = expected["a.logits"].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    flags = "--device", "cpu", "--dtype", "float32", "--max-model-len", 256, "--max-num-batched-tokens", 77
    with serve(build_dir, golden, *flags, "--method", "dspark", "--num-speculative-tokens", 5) as server:
        result = complete(server.url, tokens[:-12], 12)
    assert result.tokens == tokens
    assert_close(torch.tensor(result.logprobs), wanted)


def oracle_of(folder):
    config = json.loads((folder / "config.json").read_text())
    return DeepseekOracle(config, read_tensors(folder), read_token_classes(folder))


@pytest.mark.full
def test_the_oracle_for_other_checkpoints_gives_the_golden_logits_and_drafts(golden, expected, tokens):
    oracle = oracle_of(golden)
    assert_close(oracle.logits(tokens), expected["a.logits"])
    for index, last in enumerate(expected["a.draft.positions"].tolist()):
        logits, confidences = oracle.block(
            [*tokens[: last + 1], int(expected["a.draft.tokens"][index, 0])], 5
        )
        assert_close(logits, expected["a.draft.logits"][index])
        assert_close(confidences, expected["a.draft.confidence_logit"][index].sigmoid())


@pytest.mark.parametrize("stored", quick_and_full(["fp8"], ["bf16"]))
def test_a_seeded_checkpoint_of_other_sizes_agrees_with_the_oracle(build_dir, tmp_path, stored):
    write_tiny(tmp_path, "deepseek_v41", stored)
    oracle, (tokens,) = oracle_of(tmp_path), random_prompts([102], VOCAB)
    (found,) = replay(build_dir, tmp_path, [run_of(tokens, prompt=81, chunk=37)], dtype="float32")
    assert_close(found.logits, oracle.logits(tokens))
    for length in (2, 5):
        block = drafted_block(build_dir, tmp_path, "", "cpu", tokens, length, "float32", 59)
        logits, confidences = oracle.block(tokens, length)
        assert_close(torch.from_numpy(block["logits"]), logits)
        assert_close(torch.from_numpy(block["confidence"]), confidences)
