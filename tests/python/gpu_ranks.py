"""Two ranks on the GPU against one rank, and against transformers. On one card they exchange through MPI.

Ranks round their partial sums, so the limit is twice the error that transformers itself has in BF16.
"""

import re
import signal

import pytest
import torch
from cache_checks import HOST_TIER, from_host, reset
from compare_logprobs import random_prompts
from drafting import rig_drafter
from gpu_engine import GPU_DRAFT, PROMPTS, SIZES, Family, ask
from judging import assert_within_twice
from make_checkpoint import in_format, random_tensors, write_checkpoint
from oracle import Oracle
from ranking import break_rank, descendants, last_event, open_stream, run
from replaying import replay, run_of
from serving import start
from sharding import N_EXPERTS, WHOLE_EXPERTS, Case, changed, divisible
from stored_formats import FP8_BLOCK, MX_BLOCK
from tiny_models import DEEPSEEK_FOR_GPU, VOCAB, in_whole_bands
from trained_checks import steps_by_accepted

QWEN, LINEAR, K3, GLM, DEEPSEEK = "qwen3_5_moe", "kimi_linear", "kimi_k3", "glm_moe_dsa", "deepseek_v41"
# With the number of context ranks.
SERVED = [
    (Case("llama", "bf16", 2), 1),
    (Case("qwen3", "fp8", 2), 1),
    (Case("qwen3_5-text", "fp8", 2), 1),
    (Case(QWEN, "bf16", 2), 1),
    (Case(QWEN, "fp8", 2, True), 1),
    (Case(LINEAR, "bf16", 2), 1),
    (Case(LINEAR, "bf16", 2, True), 2),
    (Case(K3, "mxfp4", 2, True), 1),
    (Case(K3, "mxfp4", 2), 2),
    (Case(GLM, "fp8", 2), 1),
    (Case(GLM, "bf16", 2, True), 2),
    (Case(DEEPSEEK, "fp8", 2), 1),
    (Case(DEEPSEEK, "fp8", 2, True), 1),
]
REPLAYED = [
    Case(QWEN, "fp8", 2),
    Case(QWEN, "bf16", 4, True),
    Case(LINEAR, "mxfp4", 2, True),
    Case(K3, "mxfp4", 2),
    Case(GLM, "fp8", 2, True),
]
N_NEW = 24


def write(folder, case):
    """The config and tensors, in shapes that CUDA admits."""
    if case.name == DEEPSEEK:
        config = changed(DEEPSEEK_FOR_GPU, {"dspark_n_routed_experts": N_EXPERTS})
    else:
        config = divisible(case.name, case.n_ranks, FP8_BLOCK if case.stored == "fp8" else MX_BLOCK)
        config = in_whole_bands(config) if case.stored == "fp8" else config
    config |= {"head_dim": 64} if case.name == "llama" else {}
    tensors = in_format(random_tensors(config, torch.bfloat16), config, case.stored)
    write_checkpoint(folder, config, tensors)
    return config, tensors


def write_family(build_dir, folder, device, case):
    """Its `drafter` has all the flags that the case needs."""
    model, flags = write(folder, case), [WHOLE_EXPERTS] * case.whole_experts
    if case.drafts:
        flags += (
            *rig_drafter(folder, *model, intermediate_size=80, **GPU_DRAFT),
            "--num-speculative-tokens",
            2,
        )
    return Family(build_dir, folder, device, case.name, flags)


@pytest.mark.parametrize("case", REPLAYED, ids=str)
def test_logits(build_dir, tmp_path, gpu, case):
    model, (tokens,), n_prompt = write(tmp_path, case), random_prompts([160], VOCAB), 140
    oracles = Oracle(*model), Oracle(*model, torch.bfloat16, "bf16", "fp8")
    runs = [run_of(tokens, n_prompt), run_of(tokens, n_prompt, chunk=37)]
    sharing = {"ranks": case.n_ranks, "whole_experts": case.whole_experts}
    for ours in replay(build_dir, tmp_path, runs, device=gpu, **sharing):
        assert_within_twice(ours, tokens, n_prompt, *oracles)


def scores_of_replies(server, results):
    """What the server makes of the same texts as prompts."""
    reply = server.ask(
        "/v1/completions", prompt=[result.tokens for result in results], echo=True, logprobs=0, max_tokens=1
    )
    rows = (choice["logprobs"]["token_logprobs"] for choice in reply["choices"])
    return torch.cat([torch.tensor(row[r.n_prompt : -1]) for row, r in zip(rows, results, strict=True)])


def assert_a_restore_equals_a_hit(server):
    replies = []
    for restores in (False, True):
        reset(server)
        ask(server, PROMPTS[-1:], max_tokens=1)
        if restores:
            reset(server, keep_host_tier=True)
        replies.append(ask(server, [PROMPTS[-1][:131] + [5] * 9], max_tokens=4))
    assert replies[0] == replies[1] and replies[0][1] == from_host(server) == 128


@pytest.mark.parametrize(("case", "n_context_ranks"), SERVED, ids=str)
def test_two_ranks_serve_as_one(build_dir, tmp_path, gpu, case, n_context_ranks):
    family = write_family(build_dir, tmp_path, gpu, case)
    caching = *HOST_TIER, "--state-checkpoint-interval-tokens", 128
    with family.serve("-tp", 2, "-dcp", n_context_ranks, *family.drafter, *caching) as group:
        results, _ = ask(group, PROMPTS, max_tokens=N_NEW)
        assert not case.drafts or all(steps_by_accepted(group)[:2]), "drafts must both stand and fall"
        assert_a_restore_equals_a_hit(group)
    with family.serve() as alone:
        wanted = scores_of_replies(alone, results)
    ours = torch.tensor([value for result in results for value in result.logprobs])
    distance = (ours - wanted).abs().quantile(0.8)
    print(f"from one rank {distance:.4f}")
    assert distance <= 2 * family.judge("from the oracle", results)


@pytest.mark.parametrize(
    ("case", "n_context_ranks"), [(Case(K3, "mxfp4", 2), 1), (Case(GLM, "bf16", 2), 2)], ids=str
)
def test_collectives_inside_a_launch_change_no_bit(build_dir, tmp_path, gpu, case, n_context_ranks):
    """Here the ranks map each other's memory as processes, and on one card take turns on it."""
    family = write_family(build_dir, tmp_path, gpu, case)
    flags = *family.drafter, "-tp", 2, "-dcp", n_context_ranks, "--one-launch-layers", "on"
    replies = []
    for choice in ("off", "on"):
        with family.serve(*flags, "--one-launch-collectives", choice) as group:
            replies.append(ask(group, PROMPTS[-1:], max_tokens=8))
            assert "is split at" not in group.log
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("sent", "cause"), [(signal.SIGKILL, "was ended by signal 9"), (signal.SIGSTOP, "has stalled or died")]
)
def test_a_lost_rank_ends_the_group(build_dir, tmp_path, gpu, sent, cause):
    """Rank 0's kernel may be waiting for it."""
    write(tmp_path, Case(K3, "mxfp4", 2))
    command = build_dir / "kaon", "serve", tmp_path, "--port", 0, "-tp", 2, "--device", gpu, *SIZES
    inside = "--one-launch-layers", "on", "--one-launch-collectives", "on"
    with start([*command, "--max-model-len", 1024, *inside], exit_status=1) as server:
        stream = open_stream(server)
        break_rank(server, descendants(server.process.pid), 1, sent)
        assert f"rank 1 {cause}" in last_event(stream)["error"]["message"]


def test_ranks_that_share_a_card_share_its_memory(build_dir, tmp_path, gpu):
    write(tmp_path, Case("llama", "bf16", 2))
    command = (
        build_dir / "kaon",
        "bench",
        "step",
        tmp_path,
        "--device",
        gpu,
        "--decode",
        "1x8",
        "--no-profile",
    )
    alone, group = (run(*command, "--gpu-memory-utilization", 0.5, "-tp", n).stderr for n in (1, 2))
    whole, share = (float(re.search(r"cache: ([\d.]+) GiB", log)[1]) for log in (alone, group))
    print(f"{whole} GiB alone, {share} GiB for each of two")
    assert 0.9 * whole < share * (2 if "share a GPU" in group else 1) <= whole
