"""Served log-probabilities against transformers in FP32, and checkpoints that must not start."""

import json
import subprocess

import compare_logprobs
import pytest
import torch
from compare_logprobs import complete_together, measure, random_prompts
from make_checkpoint import FORMATS, random_tensors, write_checkpoint
from oracle import Oracle, read_tensors
from serving import PATIENCE_SECONDS, serve
from tiny_models import CONFIGS, DENSE_CONFIGS, VOCAB, write_tiny
from tokenizers import Tokenizer

SMALL_SERVER = ["--device", "cpu", "--max-model-len", 512, "--kv-cache-tokens", 2048, "--max-num-seqs", 4]

# The promised mean error. With float32, only the order of FP32 sums differs from the reference.
LIMITS = {"auto": 0.02, "float32": 1e-4}

TEXTS = [
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in his log: "
    "wind from the north-west, rain by morning, two ships sighted and one of them low in the water.",
    'def median(values):\n    """The middle value."""\n    ordered = sorted(values)\n'
    "    return ordered[len(ordered) // 2]\n\n\nfor n in range(1, 10):\n    print(n, median(range(n)))\n",
    "Le café est fermé le lundi. Das Wetter ist heute schön. 今天天气很好。 12 + 30 = 42",
]

QUICK = [
    ("qwen3_5", "bf16"),
    ("qwen3_5-untied", "fp8"),
    ("qwen3_5-text", "f16"),
    ("qwen3", "fp8"),
    ("qwen3-yarn", "bf16"),
    ("llama", "f32"),
    ("llama-llama3", "bf16"),
    ("llama-yarn", "f16"),
]
EVERY_PAIR = [
    pytest.param(name, stored, marks=[] if (name, stored) in QUICK else [pytest.mark.full])
    for name in DENSE_CONFIGS
    for stored in FORMATS
]


def assert_agrees(build_dir, folder, oracle, prompts, n_new):
    for dtype, limit in LIMITS.items():
        with serve(
            build_dir, folder, *SMALL_SERVER, "--max-num-batched-tokens", 100, "--dtype", dtype
        ) as server:
            results = complete_together(server.url, prompts, n_new)
        (errors,) = measure(oracle, results)
        print(dtype, errors)
        assert errors.prompt < limit and errors.decode < limit and errors.choice < limit


def assert_agrees_on_text(build_dir, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracle = Oracle(json.loads((folder / "config.json").read_text()), read_tensors(folder))
    assert_agrees(build_dir, folder, oracle, [tokenizer.encode(text).ids for text in TEXTS], 8)


@pytest.mark.parametrize(("name", "stored"), EVERY_PAIR)
def test_tiny_checkpoints_agree(build_dir, tmp_path, name, stored):
    oracle = Oracle(*write_tiny(tmp_path, name, stored))
    assert_agrees(build_dir, tmp_path, oracle, random_prompts([1, 61, 150], VOCAB), 6)


@pytest.mark.parametrize("name", [pytest.param("qwen3_5-untied", marks=pytest.mark.full), "qwen3", "llama"])
def test_every_tensor_of_a_tiny_checkpoint_matters(name):
    """The comparison catches a miswired block only if that block moves the result by more than the limit."""
    oracle = Oracle(CONFIGS[name], random_tensors(CONFIGS[name], torch.float32))
    (tokens,) = random_prompts([64], VOCAB)
    whole, _ = oracle.score(tokens)
    for tensor_name, weight in oracle.model.named_parameters():
        original, weight.data = weight.data, weight.data.flip(0)
        assert (oracle.score(tokens)[0] - whole).abs().mean() > LIMITS["auto"], tensor_name
        weight.data = original


def test_real_weights_agree(build_dir, smollm2):
    assert_agrees_on_text(build_dir, smollm2)


@pytest.fixture
def trained(shared):
    return shared / "models/golden/qwen3.5-tiny"


def test_the_trained_model_agrees(build_dir, trained):
    assert_agrees_on_text(build_dir, trained)


@pytest.mark.parametrize("kv_type", ["auto", "fp8"])
def test_the_trained_model_gives_its_expected_chats(build_dir, trained, kv_type):
    chats = [case for case in json.loads((trained / "expected.json").read_text()) if "messages" in case]
    assert chats
    with serve(build_dir, trained, "--device", "cpu", "--kv-cache-dtype", kv_type) as server:
        for case in chats:
            reply = server.ask(
                "/v1/chat/completions",
                **{key: case[key] for key in ("messages", "tools") if key in case},
                chat_template_kwargs={"enable_thinking": case.get("enable_thinking", True)},
                temperature=0,
                max_tokens=len(case["output_ids"]),
                return_token_ids=True,
            )
            assert reply["prompt_token_ids"] == case["prompt_ids"]
            assert reply["choices"][0]["token_ids"] == case["output_ids"]


@pytest.mark.full
def test_the_default_models_whole_config_agrees(build_dir, shared, tmp_path):
    config = json.loads((shared / "models/configs/Qwen3.5-0.8B.reconstructed.json").read_text())
    tensors = random_tensors(config, torch.bfloat16)
    assert any(name.startswith("model.visual.") for name in tensors)
    write_checkpoint(tmp_path, config, tensors)
    prompts = random_prompts([20, 110], config["text_config"]["vocab_size"])
    assert_agrees(build_dir, tmp_path, Oracle(config, tensors), prompts, 4)


def test_the_comparison_tool_passes_a_right_model_and_fails_a_wrong_one(build_dir, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_5"]))
    words = [
        tmp_path / "config.json",
        "--kaon",
        build_dir / "kaon",
        "--layers",
        2,
        "--lengths",
        70,
        "--new-tokens",
        4,
    ]
    assert compare_logprobs.main([*map(str, words), "--", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == 6
    wrong = [
        "--formats",
        "bf16",
        "--",
        "--device",
        "cpu",
        "--hf-overrides",
        '{"text_config": {"rms_norm_eps": 0.1}}',
    ]
    assert compare_logprobs.main([*map(str, words), *wrong]) == 1


UP = "model.language_model.layers.2.mlp.up_proj.weight"
EXTRA = "model.language_model.layers.1.self_attn.q_proj.bias"
FAULTS = {
    "missing": (lambda config, tensors: tensors.pop(UP), ["no tensor", UP]),
    "misshapen": (
        lambda config, tensors: tensors.update({UP: tensors[UP][1:]}),
        [UP, "[327, 192]", "[328, 192]"],
    ),
    "unused": (lambda config, tensors: tensors.update({EXTRA: torch.zeros(2048)}), [EXTRA]),
    "unscaled": (
        lambda config, tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}),
        [UP + "_scale_inv"],
    ),
    "foreign": (lambda config, tensors: config.update(model_type="mamba"), ["model_type", "mamba"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_stops_the_start_with_its_cause(build_dir, tmp_path, fault):
    config, tensors = dict(CONFIGS["qwen3_5"]), random_tensors(CONFIGS["qwen3_5"], torch.bfloat16)
    spoil, named = FAULTS[fault]
    spoil(config, tensors)
    write_checkpoint(tmp_path, config, tensors)
    command = [build_dir / "kaon", "serve", tmp_path, "--port", "0", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert result.returncode == 1
    for words in named:
        assert words in result.stderr
