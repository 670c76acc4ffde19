"""On the GPU, no way of running a request moves its log-probabilities further than BF16 moves transformers'.

Kernels and their order of sums depend on a step's rows, so only runs of the same steps are equal to the bit.
For DeepSeek-V4.1, which transformers lacks, the measure is how far our CPU's roundings move the oracle's.
"""

import json
from contextlib import contextmanager

import pytest
import torch
from cache_checks import HOST_TIER, cached_tokens, from_host, reset
from compare_logprobs import Scored, random_prompts
from drafting import COIN, SCHEDULED, write_drafting, write_dspark
from evaluating import evaluate
from make_checkpoint import read_token_classes
from model_configs import is_deepseek
from oracle import Oracle, read_tensors
from oracle_deepseek import DeepseekOracle
from quantising import online
from replaying import replay, run_of
from serving import serve
from tiny_models import FAMILIES_WITH_EXPERTS, VOCAB
from trained_checks import steps_by_accepted

# Under a page, and either side of one and two. Five also leave padding in a graph.
PROMPTS = random_prompts([50, 63, 65, 127, 170], VOCAB)
REQUEST = {"max_tokens": 70, "ignore_eos": True, "logprobs": 0, "return_token_ids": True, "seed": 7} | COIN
SIZES = ["--max-model-len", 320, "--max-num-seqs", 8]
SIZES += ["--kv-cache-tokens", 4096, "--max-num-batched-tokens", 512]
# The published draft's heads.
GPU_DRAFT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def scores_of(logits, tokens):
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


class Family:
    def __init__(self, build_dir, folder, device, name, drafter=None):
        """With the flags of its `drafter`, which may be none, the model is in the folder already."""
        self.name, self._command = name, (build_dir, folder, "--device", device, *SIZES)
        self.drafter = write_drafting(folder, name, "mxfp4", **GPU_DRAFT) if drafter is None else drafter
        config = json.loads((folder / "config.json").read_text())
        # Among fewer choices, one that a rounding flips would move a row as far as a wrong cache does.
        if "index_topk" in config:
            config["index_topk"] = 160
        if is_deepseek(config):
            config["text_config"] |= {
                "index_topk": 160,
                "candidate_topk_blocks": 30,
                "num_experts_per_tok": 8,
            }
        (folder / "config.json").write_text(json.dumps(config))
        model = config, read_tensors(folder)
        if is_deepseek(config):
            oracle = DeepseekOracle(*model, read_token_classes(folder))
            self._scorers = (
                lambda tokens: scores_of(oracle.logits(tokens), tokens),
                lambda tokens: scores_of(replay(build_dir, folder, [run_of(tokens)])[0].logits, tokens),
            )
        else:
            oracles = Oracle(*model), Oracle(*model, torch.bfloat16, "bf16", "fp8")
            self._scorers = [lambda tokens, oracle=oracle: oracle.score(tokens)[0] for oracle in oracles]

    @contextmanager
    def serve(self, *flags):
        with serve(*self._command, *flags) as server:
            yield server

    def judge(self, label, results):
        ours = torch.tensor([value for result in results for value in result.logprobs])
        exact, rounded = (
            torch.cat([score(result.tokens)[result.n_prompt - 1 :] for result in results])
            for score in self._scorers
        )
        # A few flipped choices would decide the mean.
        error, yardstick = ((values - exact).abs().quantile(0.8) for values in (ours, rounded))
        print(f"{label} {error:.4f} ({yardstick:.4f})")
        assert error <= 2 * yardstick
        return yardstick


@pytest.fixture(params=[*FAMILIES_WITH_EXPERTS, "deepseek_v41-gpu"])
def family(request, build_dir, tmp_path, gpu):
    return Family(build_dir, tmp_path, gpu, request.param)


def ask(server, prompts, **options):
    """The replies, and how many tokens of the prompts were cached."""
    reply = server.ask("/v1/completions", prompt=prompts, **REQUEST | options)
    return [
        Scored(len(prompt), prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"])
        for prompt, choice in zip(prompts, reply["choices"], strict=True)
    ], cached_tokens(reply)


def test_batched_in_chunks_and_preempted(family):
    with family.serve("--max-num-batched-tokens", 100, "--kv-cache-tokens", 448) as server:
        results, _ = ask(server, PROMPTS)
        assert server.metrics()["num_preemptions_total"] > 0
    family.judge("crowded", results)


@pytest.mark.parametrize("k", [2, 7])
def test_with_drafts(family, k):
    schedule = SCHEDULED if k == 7 and "dspark" in family.drafter else ()
    k = min(k, 5) if family.name.startswith("deepseek") else k
    with family.serve(*family.drafter, "--num-speculative-tokens", k, *schedule) as server:
        results, _ = ask(server, PROMPTS)
        assert all(steps_by_accepted(server)[:3]), "drafts must both stand and fall"
    family.judge("drafts", results)


def test_in_a_crowd_with_drafts(family):
    """A step has 780 decode rows, and so needs wide products and two waves of the indexer."""
    crowd = [[i % VOCAB, i // VOCAB] for i in range(255)]
    sizes = "--max-num-seqs", 260, "--max-num-batched-tokens", 1024, "--kv-cache-tokens", 36000
    with family.serve(*family.drafter, "--num-speculative-tokens", 2, *sizes) as server:
        results, _ = ask(server, crowd + PROMPTS, max_tokens=24)
        assert server.metrics()["num_preemptions_total"] == 0
    family.judge("crowd", results[:2] + results[len(crowd) :])


def test_attention_and_gated_delta_net_verify_drafts_of_unequal_lengths(build_dir, tmp_path, gpu):
    family = Family(build_dir, tmp_path, gpu, "qwen3_5_moe")
    config = json.loads((tmp_path / "config.json").read_text())
    write_dspark(tmp_path / "draft", config, **GPU_DRAFT)
    drafter = "--method", "dspark", "--draft-model", tmp_path / "draft", "--num-speculative-tokens", 7
    with family.serve(*drafter, *SCHEDULED) as server:
        results, _ = ask(server, PROMPTS)
        steps = steps_by_accepted(server)
        n_verified = server.get("/debug/mtp_stats").json()["total_draft_tokens"]
    print("drafts a step", n_verified / sum(steps))
    assert all(steps[:3]) and n_verified < 7 * sum(steps)
    family.judge("unequal drafts", results)


def test_after_hits_in_either_tier(family):
    """A restore leaves the same bytes and then runs the same steps as a hit, so those two are equal."""
    drafts = *family.drafter, "--num-speculative-tokens", 2
    with family.serve(*drafts, *HOST_TIER, "--state-checkpoint-interval-tokens", 128) as server:
        hits = []
        for restores in (False, True):
            hits.append([])
            # None recomputes a cached page: a hit would then switch to the cached copy, and a restore not.
            for n_shared, n_new in (131, 72), (185, 2), (240, 2):
                reset(server)
                (first,), _ = ask(server, [PROMPTS[-1]])
                if restores:
                    reset(server, keep_host_tier=True)
                (second,), n_cached = ask(server, [first.tokens[:n_shared] + [5] * n_new])
                assert n_cached >= 128
                hits[-1].append(second)
        assert from_host(server) >= 3 * 128
    assert hits[0] == hits[1]
    family.judge("hits", hits[0])


@pytest.mark.parametrize("name", ["ptpc_fp8", "per_block_fp8"])
def test_the_trained_models_sums(build_dir, serve_trained, trained_folder, tmp_path, gpu, name):
    flags = ["--data", trained_folder / "sums.jsonl", "--num-fewshot", 0, "--max-tokens", 96]
    flags += ["--chat-template-kwargs", '{"enable_thinking": false}', "--concurrency", 32]
    with serve_trained(*online(name), "--device", gpu, "--max-num-seqs", 32) as server:
        result = evaluate(build_dir, tmp_path, server.url, *flags).result
    print("sums", result["em_strict"])
    # Unquantised it gets 164, by the model's README.
    assert result["n_eff"] == 200 and abs(round(200 * result["em_strict"]) - 164) <= 4
