"""A shared expert that runs as the last routed one, and the experts that a timed step touches."""

import json
import re
import subprocess

import pytest
from compare_logprobs import complete_together, random_prompts
from make_checkpoint import in_format, random_tensors, write_checkpoint
from serving import PATIENCE_SECONDS, serve
from tiny_models import CONFIGS, EXPERT_FORMATS, VOCAB

SMALL = ["--device", "cpu", "--threads", 1, "--max-model-len", 64, "--kv-cache-tokens", 512]
SMALL += ["--max-num-seqs", 8]
TEXT = CONFIGS["qwen3_5_moe-text"]
QWEN = TEXT | {"shared_expert_intermediate_size": TEXT["moe_intermediate_size"]}
ONLY_ROUTED_FP8 = json.dumps({"global_quant_config": "ptpc_fp8", "exclude_layer": "*shared_expert*"})


@pytest.mark.parametrize(
    ("config", "stored", "flags"),
    [
        (QWEN, "bf16", ()),
        (QWEN, "bf16", ("--online-quant-config", ONLY_ROUTED_FP8)),
        pytest.param(CONFIGS["glm_moe_dsa"], "fp8", (), marks=pytest.mark.full),
        pytest.param(CONFIGS["deepseek_v41"], "bf16", (), marks=pytest.mark.full),
    ],
    ids=["gated", "in another format", "ungated", "rounded as trained"],
)
def test_the_bits_are_those_of_a_shared_expert_apart(build_dir, tmp_path, config, stored, flags):
    tensors = random_tensors(config, EXPERT_FORMATS[stored])
    write_checkpoint(tmp_path, config, in_format(tensors, config, stored))
    results = []
    for streams in ("auto", "off"):
        with serve(build_dir, tmp_path, *SMALL, *flags, "--expert-streams", streams) as server:
            results.append(complete_together(server.url, random_prompts([3, 20], VOCAB), 4))
    assert results[0] == results[1]


def test_a_timed_step_says_which_share_of_the_experts_it_touched(build_dir, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    words = [build_dir / "kaon", "bench", "step", tmp_path, "--load-dummy", *SMALL]
    words += ["--decode", "1x4", "8x4", "--steps", 2, "--no-profile"]
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=True
    )
    alone, together = (
        [float(share) for share in pair] for pair in re.findall(r"touched (\S+) %.* (\S+) %", done.stdout)
    )
    one_row = QWEN["num_experts_per_tok"] / QWEN["num_experts"]
    assert alone == pytest.approx([100 * one_row] * 2, abs=0.01)
    assert alone[0] < together[0] <= 100
    assert together[1] == pytest.approx(100 * (1 - (1 - one_row) ** 8), abs=0.01)
