"""The MTP heads of the families with experts against heads made of transformers' modules."""

import random

import pytest
import torch
from compare_logprobs import random_prompts
from oracle_mtp import MtpOracle
from replaying import replay, run_of
from tiny_models import VOCAB, write_tiny

N_DRAFTS = 3
FLOAT32_LIMIT = 0.001

QUICK = [("qwen3_5_moe", "bf16"), ("glm_moe_dsa", "mxfp4")]
EVERY_PAIR = [
    pytest.param(name, stored, marks=[] if (name, stored) in QUICK else [pytest.mark.full])
    for name in ("qwen3_5_moe", "qwen3_5_moe-text", "glm_moe_dsa")
    for stored in ("bf16", "fp8", "mxfp4")
]


def guessed_run(n_prompt, n_decoded, chunk):
    """A text, and drafts of which a seeded third are wrong. Both reach past the last step's rows."""
    (text,) = random_prompts([n_prompt + n_decoded + 3 * N_DRAFTS], VOCAB)
    spoil = random.Random(n_prompt)
    guesses = [(token + (spoil.random() < 1 / 3)) % VOCAB for token in text]
    return run_of(text, n_prompt, chunk, guesses=guesses, length=n_prompt + n_decoded)


def largest_error(oracle, run, found):
    text, hidden = run["tokens"], oracle.target.hidden(run["tokens"])
    errors = []
    for last in {position for position, _ in found.drafts}:
        logits = [found.drafts[last, index] for index in range(N_DRAFTS) if (last, index) in found.drafts]
        drafts = run["guesses"][last + 2 :][: len(logits)]
        wanted = oracle.draft_logits(hidden[: last + 1], text[1 : last + 2], drafts)
        errors.append((torch.stack(logits) - wanted).abs().max())
    return torch.stack(errors).max()


@pytest.mark.parametrize(("name", "stored"), EVERY_PAIR)
def test_every_drafts_logits_after_chunks_acceptances_and_rejections(build_dir, tmp_path, name, stored):
    """One text passes GLM's index_topk as it decodes. The other is well past it, and crosses a page's end."""
    oracle = MtpOracle(*write_tiny(tmp_path, name, stored))
    runs = [guessed_run(19, 10, 19), guessed_run(59, 12, 25)]
    advances = set()
    for run, found in zip(
        runs, replay(build_dir, tmp_path, runs, dtype="float32", drafts=N_DRAFTS), strict=True
    ):
        error = largest_error(oracle, run, found)
        print(f"largest {error:.1e}")
        assert error < FLOAT32_LIMIT
        n_rows = run["length"]
        assert (
            found.logits[:n_rows] - oracle.target.logits(run["tokens"][:n_rows])
        ).abs().max() < FLOAT32_LIMIT
        ends = [position for position, index in found.drafts if index == N_DRAFTS - 1]
        advances |= {after - before for before, after in zip(ends, ends[1:], strict=False)}
    assert {1, 1 + N_DRAFTS} < advances


@pytest.mark.full
def test_glm_drafts_differ_where_each_chooses_its_own_keys(tmp_path):
    """Otherwise the comparison could not tell whether the first draft's selection is reused."""
    config, tensors = write_tiny(tmp_path, "glm_moe_dsa")
    (text,) = random_prompts([60], VOCAB)
    shared, own = (
        oracle.draft_logits(oracle.target.hidden(text[:-1]), text[1:], [1, 2])
        for oracle in (
            MtpOracle(config | {"index_share_for_mtp_iteration": on}, tensors) for on in (True, False)
        )
    )
    assert torch.equal(shared[0], own[0]) and (shared[1] - own[1]).abs().max() > 50 * FLOAT32_LIMIT
