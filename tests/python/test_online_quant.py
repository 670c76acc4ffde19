"""--online_quant_config on whole models, and the bytes of quantised checkpoints."""

import json
import math
import re
import subprocess

import pytest
import torch
from compare_logprobs import complete_together, random_prompts
from evaluating import evaluate
from oracle import Oracle
from published_tensors import tensor_shapes
from quantising import INPUTS, WEIGHTS, online, quantised_tensors
from serving import PATIENCE_SECONDS, serve
from stored_formats import QUANTISED, QUARK_CONFIG
from tiny_models import CONFIGS, EXPERT_CONFIGS, VOCAB, write_tiny

SMALL = ("--device", "cpu", "--threads", 1, "--max-model-len", 256, "--kv-cache-tokens", 2048)
FP8_FORMATS = ["ptpc_fp8", "per_block_fp8"]
SMALL_BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}

K3_RECIPE = {
    "global_quant_config": "ptpc_fp8",
    "exclude_layer": [
        "lm_head",
        "model.embed_tokens",
        "*self_attn.[qkv]_conv1d*",
        "*block_sparse_moe.experts*",
        "*block_sparse_moe.routed_expert_*",
        "*vision_tower*",
        "*mm_projector*",
    ],
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def logged(log):
    """For each format: its matrices, their bytes before and after, and their kinds."""
    lines = re.findall(r"quantising to (\w+) at load: (\d+) matri\w+, from (\d+) to (\d+) bytes: (.*)", log)
    return {name: (*map(int, numbers), set(kinds.split(", "))) for name, *numbers, kinds in lines}


def quantised_oracle(config, tensors, name, inputs, kv_type):
    """`inputs` works only for dense models, whose modules transformers names as the checkpoint does."""
    oracle = Oracle(config, quantised_tensors(tensors, name)[0], kv_type=kv_type)
    for module_name, module in oracle.model.named_modules():
        if inputs and QUANTISED.search(module_name + ".weight"):
            module.register_forward_pre_hook(lambda _, given: INPUTS[name](given[0]))
    return oracle


def errors_of(build_dir, folder, flags, prompts, *oracles):
    with serve(build_dir, folder, *SMALL, *flags) as server:
        results = complete_together(server.url, prompts, 1)
    ours = torch.tensor([value for result in results for value in result.logprobs])
    return [(torch.cat([oracle.score(r.tokens)[0] for r in results]) - ours).abs() for oracle in oracles]


@pytest.mark.parametrize(
    ("family", "stored", "name"),
    [
        ("qwen3_5", "bf16", "ptpc_fp8"),
        ("llama", "fp8", "mxfp4"),
        full("qwen3_5", "bf16", "per_block_fp8"),
        full("qwen3_5", "bf16", "mxfp4"),
        full("qwen3", "fp8", "ptpc_fp8"),
        *(full(family, "bf16", name) for family in EXPERT_CONFIGS for name in WEIGHTS),
    ],
)
def test_float32_quantises_only_the_weights(build_dir, tmp_path, family, stored, name):
    model = write_tiny(tmp_path, family, stored)
    oracles = quantised_oracle(*model, name, inputs=False, kv_type=None), Oracle(*model)
    right, unquantised = errors_of(
        build_dir, tmp_path, (*online(name), "--dtype", "float32"), random_prompts([40], VOCAB), *oracles
    )
    assert right.mean() < 1e-4 and unquantised.mean() > 0.02


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5", "ptpc_fp8"),
        ("llama", "per_block_fp8"),
        full("llama", "ptpc_fp8"),
        full("qwen3_5", "per_block_fp8"),
    ],
)
def test_fp8_quantises_the_inputs_too(build_dir, tmp_path, family, name):
    model = write_tiny(tmp_path, family)
    oracles = [quantised_oracle(*model, name, inputs, kv_type="bf16") for inputs in (True, False)]
    # The order of a sum can tip a value over to the next E4M3, which moves the rest of its sequence. So the
    # sequences are short, and those that nothing tipped must agree as closely as in FP32.
    prompts = [[token, VOCAB // 2 + token] for token in range(10)]
    right, weights_only = errors_of(build_dir, tmp_path, online(name), prompts, *oracles)
    print(right.quantile(0.25), right.mean(), weights_only.quantile(0.25), weights_only.mean())
    assert right.quantile(0.25) < 1e-4 and weights_only.quantile(0.25) > 0.01
    assert right.mean() < weights_only.mean() / 2


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5", "per_block_fp8"),
        ("kimi_k3", "ptpc_fp8"),
        *(full(family, name) for family in ("qwen3_5_moe", "kimi_linear", "glm_moe_dsa") for name in WEIGHTS),
    ],
)
def test_results_do_not_depend_on_batches_chunks_or_threads(build_dir, tmp_path, family, name):
    write_tiny(tmp_path, family)
    prompts = random_prompts([7, 30, 66], VOCAB)
    runs = []
    for flags in [("--max-num-seqs", 1), ("--max-num-batched-tokens", 19, "--threads", 3)]:
        with serve(build_dir, tmp_path, *SMALL, *online(name), *flags) as server:
            runs.append(complete_together(server.url, prompts, 8))
    assert runs[0] == runs[1]


@pytest.mark.full
@pytest.mark.parametrize("family", EXPERT_CONFIGS)
@pytest.mark.parametrize("name", FP8_FORMATS)
def test_every_product_gets_its_form(build_dir, tmp_path, family, name):
    """A stale form would be far off, while rounded inputs cost about what rounded weights do."""
    write_tiny(tmp_path, family)
    runs = []
    for flags in [(), (*online(name), "--dtype", "float32"), online(name)]:
        with serve(build_dir, tmp_path, *SMALL, *flags) as server:
            runs.append(
                torch.tensor(complete_together(server.url, random_prompts([200], VOCAB), 1)[0].logprobs[:-1])
            )
    by_weights, by_inputs = (runs[1] - runs[0]).abs().median(), (runs[2] - runs[1]).abs().median()
    print(by_weights, by_inputs)
    assert 0 < by_inputs < 1.5 * by_weights


def test_a_drafter_is_quantised_and_changes_no_token(serve_trained):
    replies, records = [], []
    for n_drafts in (0, 3):
        with serve_trained(*online("ptpc_fp8"), n_drafts=n_drafts) as server:
            replies.append(complete_together(server.url, random_prompts([9], 4000), 12))
            records.append(logged(server.log)["ptpc_fp8"])
    assert replies[0] == replies[1]
    assert [record[0] for record in records] == [6 * 6 + 2 * 7, 6 * 6 + 3 * 7]


@pytest.mark.full
@pytest.mark.parametrize("name", FP8_FORMATS)
def test_the_trained_models_sums(build_dir, serve_trained, trained_folder, tmp_path, name):
    flags = ["--data", trained_folder / "sums.jsonl", "--num-fewshot", 0, "--max-tokens", 96]
    flags += ["--chat-template-kwargs", '{"enable_thinking": false}', "--concurrency", 4]
    with serve_trained(*online(name)) as server:
        result = evaluate(build_dir, tmp_path, server.url, *flags).result
    print(result["em_strict"])
    # Unquantised it gets 164, by the model's README.
    assert result["n_eff"] == 200 and abs(round(200 * result["em_strict"]) - 164) <= 4


@pytest.fixture
def kaon(build_dir, tmp_path):
    def run(command, config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        words = [build_dir / "kaon", command, tmp_path, *map(str, flags)]
        return subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    return run


def planned_gib(done):
    return float(re.search(r"^weights +([\d.]+) GiB", done.stdout, re.MULTILINE)[1])


@pytest.fixture
def real_config(shared):
    return lambda name: json.loads((shared / f"models/configs/{name}.json").read_text())


def test_the_k3_recipe(kaon, real_config):
    config = real_config("Kimi-K3")
    plain, quantised = (
        kaon("plan", config),
        kaon("plan", config, "--online_quant_config", json.dumps(K3_RECIPE)),
    )
    chosen = re.compile(
        r"layers\.\d+\.((self_attn|mlp|block_sparse_moe\.shared_experts)\.\w+_proj\w*)\.weight"
    )
    shapes = {name: shape for name, shape in tensor_shapes(config).items() if chosen.search(name)}
    n_values, n_rows = sum(map(math.prod, shapes.values())), sum(rows for rows, _ in shapes.values())
    kinds = {chosen.search(name)[1] for name in shapes}
    assert logged(quantised.stderr) == {"ptpc_fp8": (len(shapes), 2 * n_values, n_values + 4 * n_rows, kinds)}
    # A GPU holds FP8 in whole bands of rows, and kv_b_proj widened again.
    held = [shape for name, shape in shapes.items() if "kv_b_proj" not in name]
    saved = sum(2 * rows * cols - math.ceil(rows / 128) * 128 * (cols + 4) for rows, cols in held) / 2**30
    assert planned_gib(plain) - planned_gib(quantised) == pytest.approx(saved, abs=0.011)


def test_dummies_follow_expert_dtype(kaon, real_config):
    config = real_config("glm-5.2")
    sizes = [
        planned_gib(kaon("plan", config | {"quantization_config": SMALL_BLOCKS | {"expert_dtype": experts}}))
        for experts in ("fp8", "fp4")
    ]
    n_values = 75 * 256 * 3 * 2048 * 6144
    # A GPU holds experts in small blocks as BF16.
    assert sizes[0] - sizes[1] == pytest.approx(n_values * (2 - 17 / 32) / 2**30, abs=0.011)


def test_dummies_follow_quark(kaon, real_config):
    config = real_config("glm-5.2")
    sizes = [
        planned_gib(kaon("plan", config | more, "--method", "mtp"))
        for more in ({}, {"quantization_config": QUARK_CONFIG})
    ]
    # 256 routed experts and a shared one in 75 layers, but not in the MTP layer.
    n_values = 75 * 257 * 3 * 2048 * 6144
    assert sizes[0] - sizes[1] == pytest.approx(n_values * (2 - 17 / 32) / 2**30, abs=0.011)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'modelopt' with NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "format 'pack-quantized'"),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}},
            "weights of 'int4'",
        ),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"group_size": 16}}},
            "group_size of 16",
        ),
        (SMALL_BLOCKS | {"weight_block_size": [32, 128]}, "weight_block_size of [128, 128] or [32, 32]"),
        (SMALL_BLOCKS | {"scale_fmt": None}, "needs a scale_fmt of 'ue8m0'"),
        (SMALL_BLOCKS | {"activation_scheme": "static"}, "of 'dynamic', not 'static'"),
        (SMALL_BLOCKS | {"expert_dtype": "nvfp4"}, "expert_dtype is 'nvfp4'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_methods_are_refused_by_name(kaon, settings, complaint):
    done = kaon("plan", CONFIGS["llama"] | {"quantization_config": settings})
    assert done.returncode == 1 and complaint in done.stderr


@pytest.mark.parametrize(
    ("stored", "flags", "complaint"),
    [
        ("fp8", online("per_block_fp8"), "would quantise nothing"),
        ("bf16", online("ptpc_fp8", exclude_layer="model.layers"), "would quantise nothing"),
        (
            "bf16",
            online(None, layer_quant_config={"lm_head": "mxfp4"}),
            "'lm_head' in layer_quant_config decides no",
        ),
        ("bf16", online("ptpc_fp8", exclude_layer="*k_proj"), "model.layers.0.self_attn.k_proj in BF16"),
        ("bf16", ("--online-quant-config", "{"), "--online_quant_config: its value is not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_start_that_cannot_do_as_asked_fails(kaon, tmp_path, stored, flags, complaint):
    write_tiny(tmp_path, "llama", stored)
    done = kaon("serve", json.loads((tmp_path / "config.json").read_text()), "--port", 0, *flags)
    assert done.returncode == 1 and complaint in done.stderr
