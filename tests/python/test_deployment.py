"""What a model is given of a machine: `kaon plan`, `kaon bench step`, dummy weights, limits and memory."""

import json
import re
import runpy
import subprocess
import sys

import pytest
from caching import OFF
from compare_logprobs import complete, complete_together, random_prompts
from make_checkpoint import write_tokenizer
from serving import PATIENCE_SECONDS, serve
from tiny_models import CONFIGS, VOCAB, write_tiny

CPU = ("--device", "cpu", "--threads", 1)
DUMMY = (*CPU, "--load-format", "dummy")
MTP3 = ("--method", "mtp", "--num-speculative-tokens", 3)


def overrides(**values):
    return "--hf-overrides", json.dumps(values)


@pytest.fixture
def kaon(build_dir):
    def run(*words, status=0):
        """Gives the output, or the complaint of a command that must fail."""
        command = [build_dir / "kaon", *map(str, words)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    (folder / "config.json").write_text(json.dumps(CONFIGS["qwen3_5"]))
    write_tokenizer(folder, VOCAB)
    return folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_tiny(folder, "qwen3_5")
    return folder


@pytest.fixture
def large(shared, tmp_path):
    (tmp_path / "config.json").symlink_to(shared / "models/configs/Qwen3.8-27B-FP8.reconstructed.json")
    return tmp_path


# The reference counts a BF16 head, which the published checkpoint does not have.
HEAD = [f"mtp.layers.0.self_attn.{x}_proj" for x in "qkvo"]
HEAD += [f"mtp.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")]
BF16_MTP3 = (*MTP3, *overrides(quantization_config={"modules_to_not_convert": HEAD}))


@pytest.mark.parametrize(
    ("gpu", "drafts", "context"), [("h100", 0, 1536), ("h100", 3, 1536), ("h200", 0, 8192)]
)
def test_the_plans_floors_are_the_references(kaon, shared, large, monkeypatch, gpu, drafts, context):
    monkeypatch.setattr(sys, "argv", ["floor.py", gpu])
    reference = runpy.run_path(shared / "perf/floor.py")
    flags = BF16_MTP3 if drafts else ()
    plan = kaon("plan", large, "--gpu", gpu, "--context", context, *flags)
    floors = {int(n): float(ms) for n, ms in re.findall(r"^ +(\d+) +([\d.]+) +\d+$", plan, re.MULTILINE)}
    # It leaves out the Gated DeltaNet gates, which are 0.2 % of the bytes.
    wanted = {n: reference["decode"](n, context, drafts) * 1e3 for n in (1, 4, 16, 64)}
    assert floors == pytest.approx(wanted, rel=0.005)
    assert f"at least {reference['prefill'](8192) * 1e3:.0f} ms" in plan


@pytest.mark.parametrize(
    ("column", "input_len", "drafts"), [(0, 922, False), (1, 922, True), (2, 7373, False), (3, 7373, True)]
)
def test_the_floors_of_loads_are_the_references(kaon, shared, large, column, input_len, drafts):
    pattern = r"^\| (\d+) \| [\d.]+ \| [\d.]+ \| (\d+) \| (\d+) \| (\d+) \| (\d+) \|$"
    table = re.findall(pattern, (shared / "perf/README.md").read_text(), re.MULTILINE)
    flags = (*BF16_MTP3, "--spec-decode-acceptance-length", 2.52) if drafts else ()
    plan = kaon("plan", large, "--input-len", input_len, "--output-len", 922, "--max-num-seqs", 128, *flags)
    floors = dict(re.findall(r"^ +(\d+) +([\d.]+) +\d+\.\d$", plan, re.MULTILINE))
    assert len(table) == 8
    # Half a token for the table's rounding, and 0.5 % for the gates, as above.
    for clients, *rates in table:
        assert abs(float(floors[clients]) - int(rates[column])) <= 0.5 + 0.005 * int(rates[column])


def test_the_floor_of_a_load_with_drafts_needs_their_acceptance(kaon, large):
    complaint = kaon("plan", large, "--input-len", 8, "--output-len", 8, *MTP3, status=1)
    assert "needs --spec-decode-acceptance-length" in complaint


@pytest.mark.parametrize(("flags", "kib"), [((), 64), (MTP3, 68), (("--kv-cache-dtype", "fp8"), 32)], ids=str)
def test_the_plans_bytes_for_each_token(kaon, large, flags, kib):
    assert re.search(rf"KV for each token +{kib}\.00 KiB", kaon("plan", large, *flags))


def test_a_plan_whose_weights_do_not_fit_says_by_how_much(kaon, large):
    complaint = kaon("plan", large, "--gpu-memory-utilization", 0.25, status=1)
    taken, short = map(float, re.findall(r"([\d.]+) GiB", complaint))
    # Beside the driver's context and one sequence's state, which are under 1 GiB.
    assert 0 < short - (taken - 79.2 / 4) < 1
    assert "--gpu-memory-utilization" in complaint and "--max-model-len" not in complaint


def test_bench_step_times_each_case_by_kernel(kaon, hybrid):
    cases = "--decode", "1x1", "3x70", "--prefill", 130, "--steps", 3
    report = kaon("bench", "step", hybrid, *CPU, *MTP3, "--max-num-batched-tokens", 50, *cases)
    head, *tables = report.split("\n\n")
    assert "stored weights, 3 drafts" in head
    assert [table.split(":")[0] for table in tables] == [
        "decode, 1 x 1 tokens",
        "decode, 3 x 70 tokens",
        "prefill, 130 tokens",
    ]
    assert "floor on this CPU" in tables[1]
    # Two layers of each kind. The head attends once for each draft, and a prefill takes three steps.
    calls = [dict(re.findall(r"^  (\w+) +(\d+) calls", table, re.MULTILINE)) for table in tables]
    assert [(c["delta_net"], c["attention"]) for c in calls] == [("2", "5"), ("2", "5"), ("6", "11")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--decode", "4"), "such as 16x1536, not '4'"),
        (("--prefill", "0"), "token counts, not '0'"),
        (("--decode", "1x1020"), "--max-model-len is 1024"),
        (("--decode", "65x8"), "--max-num-seqs is 64"),
        (("--decode", "4x900", "--kv-cache-tokens", 1024, "--max-num-seqs", 4, *OFF), "do not fit the cache"),
    ],
)
def test_bench_step_refuses_what_it_cannot_run(kaon, weightless, flags, cause):
    assert cause in kaon("bench", "step", weightless, *DUMMY, *flags, status=1)


@pytest.mark.parametrize(
    ("values", "has_state"),
    [
        ({"num_hidden_layers": 1}, True),
        ({"layer_types": ["full_attention"] * 4}, False),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, True),
    ],
    ids=["no attention", "no state", "fp8"],
)
def test_dummy_weights_follow_the_overrides(build_dir, weightless, values, has_state):
    prompts = random_prompts([1, 70], VOCAB)
    with serve(build_dir, weightless, *DUMMY) as server:
        unchanged = complete_together(server.url, prompts, 8)
    with serve(build_dir, weightless, *DUMMY, *overrides(**values)) as server:
        plain = complete_together(server.url, prompts, 8)
        assert (" 0.0 MiB of state" not in server.log) == has_state
    with serve(build_dir, weightless, *DUMMY, *overrides(**values), *MTP3) as server:
        assert complete_together(server.url, prompts, 8) == plain != unchanged


@pytest.fixture(scope="module")
def roomy(build_dir, hybrid):
    """Each answer from a server of its own, whose slots have never been used."""
    answers = []
    for prompt in random_prompts([44, 1, 2], VOCAB):
        with serve(build_dir, hybrid, *CPU) as server:
            answers.append(complete(server.url, prompt, 8))
    return answers


@pytest.mark.parametrize(
    "flags",
    [
        ("--max-num-seqs", 1),
        ("--max-num-seqs", 1, *MTP3),
        ("--max-num-seqs", 4096, "--kv-cache-tokens", 256),
        ("--max-num-batched-tokens", 1),
        ("--max-num-batched-tokens", 4, *MTP3),
        ("--kv-cache-tokens", 1, *MTP3),
    ],
    ids=str,
)
def test_extreme_limits_and_recycled_slots_change_nothing(build_dir, hybrid, roomy, flags):
    prompts = [answer.tokens[: answer.n_prompt] for answer in roomy]
    with serve(build_dir, hybrid, *CPU, *flags) as server:
        assert [complete(server.url, prompt, 8) for prompt in prompts] == roomy
        assert complete_together(server.url, prompts, 8) == roomy


def test_a_context_of_two_tokens(build_dir, hybrid, roomy):
    with serve(build_dir, hybrid, *CPU, *MTP3, "--max-model-len", 2) as server:
        assert complete(server.url, roomy[1].tokens[:1], 1).tokens == roomy[1].tokens[:2]
        assert server.post("/v1/completions", {"prompt": [1], "max_tokens": 2}).status_code == 400


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            overrides(hidden_size=20480, intermediate_size=1 << 18, num_hidden_layers=512, layer_types=None),
            r"the weights take 15\d\d\d\.\d\d GiB and activations [\d.]+ GiB, but CPU .* has [\d.]+ GiB free",
        ),
        (
            ("--kv-cache-tokens", 1 << 30),
            r"1073741824 tokens need 4096\.00 GiB and the state of 64 sequences",
        ),
        (
            ("--kv-cache-tokens", 64, "--max-model-len", 1000, *OFF),
            r"1000 tokens needs a cache of 0\.005 GiB",
        ),
    ],
)
def test_too_little_memory_stops_the_start_with_the_sizes(kaon, weightless, flags, cause):
    complaint = kaon("serve", weightless, "--port", 0, *DUMMY, *flags, status=1)
    assert re.search("too little memory: .*" + cause, complaint)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"vocab_size": 1 << 31}, "vocab_size must be from 1 to"),
        ({"hidden_size": -1}, "hidden_size must be from 1 to"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers must be from 1 to"),
        ({"num_hidden_layers": 5}, "layer_types must list all 5 layers"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"head_dim": 2}, "0 rotary dimensions"),
        ({"linear_key_head_dim": 64}, "only 128 is supported"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_scaling": {}, "rope_parameters": {"rope_type": "yarn"}}, "yarn needs a factor"),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling: it has a factor, and no rope_type"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "of its own for 'full_attention'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"quantization_config": "fp8"}, "quantization_config must be an object, not a string"),
    ],
    ids=str,
)
def test_an_absurd_config_is_refused(kaon, weightless, values, cause):
    assert cause in kaon("plan", weightless, *overrides(**values), status=1)
