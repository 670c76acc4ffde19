"""Speculation through `kaon serve` on the CPU: it changes no bit of a reply, and its drafts are right."""

import json
import subprocess

import check_device
import pytest
import torch
import trained_checks as checks
from make_checkpoint import quantise, random_tensors, write_checkpoint
from mock_hub import MockHub
from safetensors.torch import load_file
from serving import PATIENCE_SECONDS, serve
from tiny_models import CONFIGS, write_tiny

CPU = ("--device", "cpu", "--threads", "1")
CONTEXT = 80
SAMPLED = {"temperature": 0.8, "seed": 11}
PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
# The FP32 reference sums in another order, which moves logits of up to 25 by a few units in the last place.
FP32_TOLERANCE = checks.Tolerance(rms=2e-5, largest=2e-4)


def every_k(*quick):
    ks = [pytest.param(k, marks=() if k in quick else pytest.mark.full) for k in range(1, 8)]
    return pytest.mark.parametrize("k", ks)


def mtp(k):
    return "--method", "mtp", "--num-speculative-tokens", k


def as_json(**config):
    return "--speculative-config", json.dumps({"method": "mtp"} | config)


def answers(server, prompts, **fields):
    choices = checks.complete(server, prompts, logprobs=2, **fields)
    return [{key: value for key, value in choice.items() if key != "index"} for choice in choices]


def tokens_by_step(server, prompt, **fields):
    body = {"prompt": prompt, "stream": True} | checks.GREEDY | fields
    events = [line.removeprefix(b"data: ") for line in server.post("/v1/completions", body).iter_lines()]
    return [json.loads(event)["choices"][0]["token_ids"] for event in events if event.startswith(b"{")]


@pytest.fixture(scope="module")
def trained(shared):
    return shared / "models/golden/qwen3.5-tiny"


@pytest.fixture(scope="module")
def code(trained):
    return checks.read_cases(trained, "prompt")


@pytest.fixture(scope="module")
def counting(trained):
    """A chat that has said "7, ". From there the reference accepts every draft: 8, 9, 10 and so on."""
    case = checks.read_cases(trained, "messages")[1]
    assert case["accepted_k3"][:5] == [2, 3, 3, 3, 3]
    return {"prompt_ids": case["prompt_ids"] + case["output_ids"][:3], "output_ids": case["output_ids"][3:]}


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    """Random weights that choose among four tokens, so that drafts often stand by chance."""
    folder, config = tmp_path_factory.mktemp("guessable"), CONFIGS["qwen3_5-untied"]
    tensors = random_tensors(config, torch.bfloat16)
    head = tensors["lm_head.weight"]
    head[2:4], head[4:] = -head[:2], 0
    write_checkpoint(folder, config, tensors)
    return folder


@pytest.fixture(scope="module")
def requests_by_name(code, counting):
    prompts, count = [case["prompt_ids"] for case in code], [counting["prompt_ids"]]
    comma, nine = counting["output_ids"][1], counting["output_ids"][3]
    return {
        "greedy": {"prompts": prompts[:3], "max_tokens": 16},
        "seeded": {"prompts": prompts[5:], "max_tokens": 16, **SAMPLED},
        "greedy penalties": {"prompts": [prompts[4], *count], "max_tokens": 24, **PENALTIES},
        "seeded penalties": {
            "prompts": prompts[6:7],
            "max_tokens": 24,
            "min_p": 0.05,
            **SAMPLED,
            **PENALTIES,
        },
        "bias against a draft": {"prompts": count, "max_tokens": 12, "logit_bias": {nine: -100}},
        "stop token": {"prompts": count, "stop_token_ids": [nine]},
        "stop string": {"prompts": count, "stop": [", 10"]},
        "min_tokens": {"prompts": count, "stop_token_ids": [comma], "min_tokens": 3},
        "max_tokens": {"prompts": count, "max_tokens": 4},
        "scored prompt": {"prompts": prompts[1:2], "max_tokens": 5, "echo": True},
        "end of context": {"prompts": [(count[0] + counting["output_ids"])[: CONTEXT - 6]], "max_tokens": 6},
    }


@pytest.fixture(scope="module")
def plain_answers(build_dir, trained, requests_by_name):
    with serve(build_dir, trained, *CPU, "--max-model-len", CONTEXT) as server:
        plain = {name: answers(server, **request) for name, request in requests_by_name.items()}
        assert server.get("/debug/mtp_stats").json()["enabled"] is False
    assert plain["stop token"][0]["text"] == "8, " and plain["stop string"][0]["text"] == "8, 9"
    assert "9" not in plain["bias against a draft"][0]["text"][:4]
    return plain


@every_k(1, 3, 7)
def test_replies_are_those_of_plain_decoding(build_dir, trained, requests_by_name, plain_answers, k):
    with serve(build_dir, trained, *CPU, *mtp(k), "--max-model-len", CONTEXT) as server:
        for name, request in requests_by_name.items():
            assert answers(server, **request) == plain_answers[name], name
        for name in ("greedy", "seeded"):
            request = requests_by_name[name]
            alone = answers(server, **request | {"prompts": request["prompts"][:1]})
            assert alone == plain_answers[name][:1], name
        steps = checks.steps_by_accepted(server)
        assert steps[0] and steps[k], "drafts must both stand and fall"


@every_k(2)
def test_chunked_prefill_and_small_steps_change_nothing(
    build_dir, trained, requests_by_name, plain_answers, k
):
    flags = "--max-num-batched-tokens", 2 * k + 3, "--max-model-len", CONTEXT
    with serve(build_dir, trained, *CPU, *mtp(k), *flags) as server:
        for name, request in requests_by_name.items():
            assert answers(server, **request) == plain_answers[name], name


@every_k(3)
def test_preemption_changes_nothing(build_dir, trained, code, k):
    """Five pages admit both prompts, and each grows to three."""
    prompts = [(case["prompt_ids"] + case["output_ids"])[:50] for case in code[6:]]
    request = {"prompts": prompts, "max_tokens": 136, "ignore_eos": True, **SAMPLED, **PENALTIES}
    with serve(build_dir, trained, *CPU) as server:
        plain = answers(server, **request)
    with serve(build_dir, trained, *CPU, *mtp(k), "--kv-cache-tokens", 320) as server:
        assert answers(server, **request) == plain
        assert server.metrics()["num_preemptions_total"] > 0


@pytest.mark.parametrize("flags", [(), ("--kv-cache-dtype", "fp8")], ids=["bf16", "fp8"])
def test_random_weights_reply_as_without_speculation(build_dir, guessable, flags):
    prompts = [list(range(5, 5 + n)) for n in (50, 45, 1)]
    request = {"prompts": prompts, "max_tokens": 110, "top_k": 2, "repetition_penalty": 1.1, **SAMPLED}
    with serve(build_dir, guessable, *CPU, *flags) as server:
        plain = answers(server, **request)
    tight = "--kv-cache-tokens", 320, "--max-num-batched-tokens", 16
    with serve(build_dir, guessable, *CPU, *flags, *mtp(2), *tight) as server:
        assert answers(server, **request) == plain
        assert all(checks.steps_by_accepted(server)) and server.metrics()["num_preemptions_total"] > 0


@pytest.mark.parametrize("dtype, tolerance", [("float32", FP32_TOLERANCE), ("auto", checks.HEAD_TOLERANCE)])
def test_the_heads_logits_are_the_references(build_dir, trained, dtype, tolerance):
    print(
        checks.check_head_logits([build_dir / "drive_mtp_logits"], trained, "cpu", dtype, (1, 33), tolerance)
    )


@pytest.mark.parametrize("flags", [(), ("--long-prefill-token-threshold", 3)], ids=["whole", "chunked"])
def test_acceptance_length_is_the_references(build_dir, trained, code, flags):
    with serve(build_dir, trained, *CPU, *mtp(3), *flags) as server:
        checks.check_acceptance(server, code)


def test_each_step_accepts_what_the_reference_does_and_is_counted(build_dir, trained, code):
    """Five per cent would hide a small fault in the later drafts, or after a rejection."""
    accepted = []
    with serve(build_dir, trained, *CPU, *mtp(3), "--dtype", "float32") as server:
        for case in (code[0], code[5]):
            wanted = case["accepted_k3"]
            steps = tokens_by_step(server, case["prompt_ids"], max_tokens=1 + len(wanted) + sum(wanted))
            assert [len(tokens) - 1 for tokens in steps[1:]] == wanted
            accepted += wanted
        stats, metrics = server.get("/debug/mtp_stats").json(), server.metrics()
        info = server.get("/server_info").json()
        assert info["num_speculative_tokens"] == 3 and "warning" not in info and "FORCED" not in server.log
    n_steps, n_accepted = len(accepted), sum(accepted)
    assert stats == {
        "enabled": True,
        "total_draft_tokens": 3 * n_steps,
        "total_accepted_tokens": n_accepted,
        "acceptance_rate": pytest.approx(n_accepted / (3 * n_steps)),
        "average_tokens_per_forward": pytest.approx(1 + n_accepted / n_steps),
        "distribution": {str(n): accepted.count(n) for n in range(4)},
        "distribution_percent": {str(n): pytest.approx(100 * accepted.count(n) / n_steps) for n in range(4)},
    }
    names = "drafts", "draft_tokens", "accepted_tokens"
    assert [metrics[f"spec_decode_num_{name}_total"] for name in names] == [n_steps, 3 * n_steps, n_accepted]


@pytest.fixture(scope="module")
def featherweight(tmp_path_factory):
    """Forced acceptance ignores the model, and takes thousands of steps to measure."""
    folder = tmp_path_factory.mktemp("featherweight")
    sizes = {
        "vocab_size": 300,
        "eos_token_id": 299,
        "hidden_size": 32,
        "intermediate_size": 32,
        "head_dim": 64,
    }
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 2}
    config = CONFIGS["qwen3_5-text"] | sizes | layers
    write_checkpoint(folder, config, random_tensors(config, torch.bfloat16))
    return folder


SPELLINGS = {
    "length": lambda k, length: (*mtp(k), "--spec-decode-acceptance-length", length),
    "rate": lambda k, length: (*mtp(k), "--spec-decode-acceptance-rate", (length - 1) / k),
    "json": lambda k, length: as_json(
        num_speculative_tokens=k, rejection_sample_method="synthetic", synthetic_acceptance_length=length
    ),
}
RATES_BY_POSITION = {2.52: "[1, 0.52, 0]", 2.51: "[1, 0.51]", 3.51: "[1, 1, 0.51, 0, 0]"}


@pytest.mark.parametrize(
    "spelling, k, length",
    [
        pytest.param(spelling, *forced, marks=() if i == j else pytest.mark.full)
        for i, spelling in enumerate(SPELLINGS)
        for j, forced in enumerate(checks.FORCED_LENGTHS)
    ],
)
def test_forced_lengths_are_realised_and_announced(build_dir, featherweight, spelling, k, length):
    with serve(build_dir, featherweight, *CPU, *SPELLINGS[spelling](k, length)) as server:
        checks.check_forced(server, length)
        kept = [1 + accepted for accepted, n in enumerate(checks.steps_by_accepted(server)) if n]
        assert kept == [int(length), int(length) + 1]
        info = server.get("/server_info").json()
        assert info["forced_acceptance_length"] == length and "MEANINGLESS" in info["warning"]
        assert "TEXT IS MEANINGLESS" in server.log and RATES_BY_POSITION[length] in server.log


@pytest.mark.parametrize("rate, step_tokens", [(0, 1), (1, 4)])
def test_forced_rates_at_the_ends_of_their_range(build_dir, guessable, rate, step_tokens):
    with serve(build_dir, guessable, *CPU, *mtp(3), "--spec-decode-acceptance-rate", rate) as server:
        steps = tokens_by_step(server, [1, 2], max_tokens=13, ignore_eos=True)
        assert {len(tokens) for tokens in steps[1:]} == {step_tokens}
        assert "MEANINGLESS" in server.get("/server_info").json()["warning"]


@pytest.fixture(scope="module")
def trained_parts(trained):
    """The trained model's config, its trunk and its head."""
    tensors = {name: t for shard in trained.glob("model-*") for name, t in load_file(shard).items()}
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    return json.loads((trained / "config.json").read_text()), tensors, head


def spoiled(head):
    return head | {"mtp.fc.weight": head["mtp.fc.weight"].flip(0)}


def accepts_every_draft(build_dir, folder, trained, counting, *flags, env=None):
    with serve(build_dir, folder, *CPU, "--tokenizer", trained, *flags, env=env) as server:
        steps = tokens_by_step(server, counting["prompt_ids"], max_tokens=13)
    assert sum(steps, []) == counting["output_ids"][:13]
    return [len(tokens) for tokens in steps] == [1, 4, 4, 4]


def test_an_fp8_trunk_takes_a_head_of_either_precision(build_dir, trained, trained_parts, counting, tmp_path):
    config, trunk, head = trained_parts
    for own_head in (head, quantise(head)):
        write_checkpoint(tmp_path, config, quantise(trunk) | own_head)
        assert accepts_every_draft(build_dir, tmp_path, trained, counting, *mtp(3))


def test_the_head_comes_from_a_second_folder(build_dir, trained, trained_parts, counting, tmp_path):
    config, trunk, head = trained_parts
    write_checkpoint(tmp_path, config, quantise(trunk | spoiled(head)))
    assert not accepts_every_draft(build_dir, tmp_path, trained, counting, *mtp(3))
    assert accepts_every_draft(build_dir, tmp_path, trained, counting, *mtp(3), "--draft-model", trained)


@pytest.mark.parametrize("spelling", ["flags", "json"])
def test_the_head_alone_comes_from_a_hub_at_its_revision(
    build_dir, trained, trained_parts, counting, tmp_path, spelling
):
    config, trunk, head = trained_parts
    write_checkpoint(tmp_path / "headless", config, trunk)
    with MockHub(tmp_path) as hub:
        commits = []
        for tensors in (head, spoiled(head)):
            write_checkpoint(tmp_path / "repo", config, trunk | tensors)
            commits.append(
                hub.publish("acme/head", {f.name: f.read_bytes() for f in (tmp_path / "repo").iterdir()})
            )
        flags = {
            "flags": (*mtp(3), "--draft-model", "acme/head", "--draft-revision", commits[0]),
            "json": as_json(
                num_speculative_tokens=3, model="acme/head", revision=commits[0], kv_cache_dtype="fp8"
            ),
        }[spelling]
        assert accepts_every_draft(
            build_dir, tmp_path / "headless", trained, counting, *flags, env=hub.environment()
        )
        fetched = {name for name in hub.repos["acme/head"].commits[commits[0]] if hub.downloads(name)}
    assert fetched == {"config.json", "model.safetensors.index.json", "mtp.safetensors"}


def refusal(build_dir, folder, *flags):
    command = [str(word) for word in (build_dir / "kaon", "serve", folder, "--port", 0, *CPU, *flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode in (1, 2), done.stderr
    return done.stderr


LENGTH, RATE = "--spec-decode-acceptance-length", "--spec-decode-acceptance-rate"


@pytest.mark.parametrize(
    "flags, reason",
    [
        (mtp(0), "from 1 to 7"),
        (mtp(8), "from 1 to 7"),
        (as_json(num_speculative_tokens=0), "num_speculative_tokens"),
        (as_json(num_speculative_tokens=8), "num_speculative_tokens"),
        (("--method", "eagle3"), "only mtp and dspark are supported"),
        (("--num-speculative-tokens", 3), "--num-speculative-tokens needs a method"),
        (("--draft-model", "."), "--draft-model needs a method"),
        ((LENGTH, 2), f"{LENGTH} needs a method"),
        ((RATE, 0), f"{RATE} needs a method"),
        ((*mtp(3), "--draft-revision", "v1"), "needs --draft-model"),
        ((*mtp(3), LENGTH, 2, RATE, 0.5), "not both"),
        ((*as_json(synthetic_acceptance_length=2), RATE, 0.5), "not both"),
        ((*mtp(3), LENGTH, 4.01), "from 1 to 4"),
        ((*mtp(3), LENGTH, 0.5), LENGTH),
        ((*mtp(3), RATE, 1.5), RATE),
        (as_json(num_speculative_tokens=2, synthetic_acceptance_length=3.5), "from 1 to 3"),
        ((*mtp(3), *as_json(num_speculative_tokens=2)), "--num-speculative-tokens contradicts"),
        ((*mtp(3), *as_json(method="dspark")), "--method contradicts"),
        (("--draft-model", "./a", *as_json(model="./b")), "--draft-model contradicts"),
        ((LENGTH, 1.5, *as_json(synthetic_acceptance_length=2)), f"{LENGTH} contradicts"),
        ((LENGTH, 1.5, *as_json(rejection_sample_method="standard")), "rejection_sample_method"),
        ((RATE, 0.5, *as_json(rejection_sample_method="standard")), "rejection_sample_method"),
        (as_json(rejection_sample_method="synthetic"), "rejection_sample_method"),
        (as_json(rejection_sample_method="block"), "rejection_sample_method"),
        (as_json(draft_sample_method="probabilistic"), "draft_sample_method"),
        (as_json(confidence_schedule=True), "'confidence_schedule' is not supported"),
        (as_json(kv_cache_dtype="int4"), "int4"),
        (as_json(method=None), "names no method"),
        (("--speculative-config", "[3]"), "must be a JSON object"),
        (("--speculative-config", "{method: mtp}"), "--speculative-config"),
        ((*mtp(3), "--max-num-batched-tokens", 3), "verifies 4 rows"),
    ],
)
def test_bad_flags_stop_the_start(build_dir, guessable, flags, reason):
    assert reason in refusal(build_dir, guessable, *flags)


def test_flags_and_json_may_share_the_settings(build_dir, guessable):
    config = as_json(method="qwen3_5_mtp", rejection_sample_method="synthetic", draft_sample_method="greedy")
    with serve(build_dir, guessable, *CPU, *mtp(2), *config, RATE, 0.755) as server:
        assert server.get("/server_info").json()["forced_acceptance_length"] == 2.51


def test_a_missing_or_foreign_head_stops_the_start(build_dir, guessable, featherweight, tmp_path):
    config = CONFIGS["qwen3_5-text"]
    tensors = random_tensors(config, torch.bfloat16)
    trunk = {name: t for name, t in tensors.items() if not name.startswith("mtp.")}
    renamed = {name.replace("mtp.norm.", "mtp.final_norm."): t for name, t in tensors.items()}
    for name, own_config, stored, reason in [
        ("renamed", config, renamed, "mtp.norm.weight"),
        ("extra", config, tensors | {"mtp.bias": torch.zeros(4)}, "mtp.bias"),
        ("stripped", config, trunk, "the MTP head"),
        ("undeclared", config | {"mtp_num_hidden_layers": 0}, trunk, "0 MTP layers"),
    ]:
        write_checkpoint(tmp_path / name, own_config, stored)
        assert reason in refusal(build_dir, tmp_path / name, *mtp(3))
    assert "mtp." in refusal(build_dir, guessable, *mtp(3), "--draft-model", tmp_path / "stripped")
    assert "mtp.fc.weight" in refusal(build_dir, guessable, *mtp(3), "--draft-model", featherweight)
    write_tiny(tmp_path / "llama", "llama")
    assert "llama models have no MTP head" in refusal(build_dir, tmp_path / "llama", *mtp(3))


def check_cpu(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["check_device.py", *map(str, arguments), "--device", "cpu"])
    return check_device.main()


@pytest.mark.full
def test_the_device_check_passes_on_the_cpu(build_dir, trained, monkeypatch):
    assert check_cpu(monkeypatch, build_dir, trained) == 0


@pytest.mark.full
def test_the_device_check_finds_a_wrong_head_and_goes_on(
    build_dir, trained, trained_parts, tmp_path, monkeypatch, capsys
):
    config, trunk, head = trained_parts
    write_checkpoint(tmp_path, config, trunk | spoiled(head))
    for name in ("expected.json", "expected.safetensors", "tokenizer.json", "generation_config.json"):
        (tmp_path / name).write_bytes((trained / name).read_bytes())
    (tmp_path / "tokenizer_config.json").unlink()
    assert check_cpu(monkeypatch, build_dir, tmp_path, "--short", "--prefix", "env -u UNSET") == 1
    report = capsys.readouterr().out
    assert "FAIL head's logits: rms error" in report and "6 of 7 checks passed" in report
