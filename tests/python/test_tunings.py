"""The flags that change only a GPU's speed. tests/unit/engine/test_tunings.c checks their bits on one."""

import json
import re
import subprocess

import pytest
from serving import PATIENCE_SECONDS
from tiny_models import CONFIGS

FLAGS = ("--fused-norms", "--expert-streams", "--one-launch-layers", "--one-launch-indexer")
FLAGS += ("--one-launch-collectives",)
ONLINE_FP8 = ("--online-quant-config", '{"global_quant_config": "ptpc_fp8"}')
ON_THE_CPU = " on the CPU"


@pytest.fixture
def step(build_dir, tmp_path):
    def run(family, *flags):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family]))
        words = [build_dir / "kaon", "bench", "step", tmp_path, "--device", "cpu", "--load-dummy"]
        words += ["--decode", "1x4", "--steps", "1", "--no-profile", "--kv-cache-tokens", "64"]
        words += ["--max-num-seqs", "1", "--max-model-len", "32", "--threads", "1", *flags]
        return subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    return run


def all_set_to(value):
    return [word for flag in FLAGS for word in (flag, value)]


def reasons(done):
    assert done.returncode == 0, done.stderr
    return dict(re.findall(r"(--[\w-]+) on has no effect(.*)", done.stderr))


@pytest.mark.parametrize(
    ("family", "options", "lacks"),
    [
        ("llama", (), ("FP8 products", "shared experts", "attention residuals", "sparse indexer")),
        ("kimi_k3", ONLINE_FP8, (None, None, None, "sparse indexer")),
        ("glm_moe_dsa", (), ("FP8 products", None, "attention residuals", None)),
    ],
)
def test_on_says_why_it_has_no_effect(step, family, options, lacks):
    said = reasons(step(family, *options, *all_set_to("on")))
    lacks += ("one-launch kernel that spans ranks",)
    wanted = [f": this {family} model has no {what}" if what else ON_THE_CPU for what in lacks]
    assert said == dict(zip(FLAGS, wanted, strict=True))


@pytest.mark.parametrize("value", ["auto", "off"])
def test_the_other_values_pass_in_silence(step, value):
    assert reasons(step("llama", *all_set_to(value))) == {}


@pytest.mark.parametrize("flag", FLAGS)
def test_another_value_is_refused(step, flag):
    done = step("llama", flag, "yes")
    assert done.returncode != 0
    assert flag in done.stderr
    assert "yes" in done.stderr
