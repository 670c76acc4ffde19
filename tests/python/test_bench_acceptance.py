"""`kaon bench acceptance`: its figures, its golden file as PyYAML reads it, and its refusals."""

import json
import subprocess

import pytest
import trained_checks as checks
import yaml
from expanding import fixed, row
from serving import PATIENCE_SECONDS
from tiny_models import write_tiny

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}think{% endif %}"
BRIEF = ("--chat-template", TEMPLATE, "--max-tokens", 6)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "Tiny Model"
    write_tiny(folder, "qwen3_5-text")
    return folder


@pytest.fixture
def bench(build_dir, tmp_path):
    def run(model, content, *flags, name="prompts.txt", status=0):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        words = build_dir / "kaon", "bench", "acceptance", model, "--prompts", name, "--device", "cpu", *flags
        command = [*map(str, words), "--threads", "1"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=PATIENCE_SECONDS)
        log = done.stderr.decode(errors="replace")
        assert done.returncode == status, log
        if status:
            assert not list(tmp_path.glob("*.yaml"))
            return log
        [path] = tmp_path.glob("*.yaml")
        table = [line.split() for line in done.stdout.decode().splitlines()[1:]]
        return path.name, yaml.safe_load(path.read_bytes()), table

    return run


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("key", ["tiny", 'Odd__: "é" #1'])
def test_a_recipe_reads_the_golden_file_back(bench, tiny, expander, key):
    (expander.folder / "runners.yaml").unlink()
    _, golden, _ = bench(tiny, "hello\n", *BRIEF, "--draft-lengths", 2, "--model-key", key)
    speculation = {"k": 2, "thinking": False, "acceptance": "forced", "golden": "."}
    [point] = expander.points(fixed(row(spec_decoding="mtp"), model=key, kaon={"speculation": speculation}))
    assert point["kaon"]["speculation"]["acceptance-length"] == golden[key]["thinking_off"][2]


def test_the_figures_are_the_references(bench, shared):
    trained = shared / "models/golden/qwen3.5-tiny"
    case = checks.read_cases(trained, "prompt")[0]
    steps = case["accepted_k3"]
    n_tokens = 1 + len(steps) + sum(steps)
    flags = "--skip-chat-template", "--temperature", 0, "--dtype", "float32", "--max-tokens", n_tokens
    name, golden, table = bench(trained, json_lines(case), *flags, "--num-speculative-tokens", 3)
    length = f"{1 + sum(steps) / len(steps):.2f}"
    by_position = [f"{sum(n > i for n in steps) / len(steps):.2f}" for i in range(3)]
    assert table == [["thinking_off", "3", length, str(len(steps)), str(n_tokens), *by_position]]
    assert name == "qwen3.5-tiny__mtp__native__default-default.yaml"
    assert golden["qwen3.5-tiny"] == {"thinking_off": {3: float(length)}}
    assert golden["collection"]["renderer"] == "none"


def test_each_mode_is_rendered_and_sampled_as_the_model_says(bench, shared):
    trained = shared / "models/golden/qwen3.5-tiny"
    case = checks.read_cases(trained, "messages")[4]
    _, golden, (thinking, direct) = bench(trained, json_lines(case), "--draft-lengths", 2, "--min-p", 0.1)
    assert int(thinking[4]) == len(case["output_ids"]) > int(direct[4])
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1}
    sampling |= {"presence_penalty": 0, "frequency_penalty": 0}
    assert golden["collection"]["modes"] == {
        mode: {"chat_template_kwargs": {"enable_thinking": thinks}, "sampling": sampling}
        for mode, thinks in (("thinking_on", True), ("thinking_off", False))
    }


def test_the_default_is_every_k_in_both_modes(bench, tiny):
    name, golden, _ = bench(f"{tiny}/", "one\n", *BRIEF)
    assert name == "tiny-model__mtp__native__default-default.yaml"
    assert list(golden) == ["source_run", "tiny-model", "collection"]
    assert {mode: list(by_k) for mode, by_k in golden["tiny-model"].items()} == {
        mode: [1, 2, 3, 4, 5, 6, 7] for mode in ("thinking_on", "thinking_off")
    }


@pytest.mark.parametrize(
    "content",
    [
        "café\nand\u2028two",
        "\ufeffcafé\r\n\r\n  \r\nand\u2028two\r\n",
        "café\rand\u2028two\r",
        json_lines({"prompt": "café", "id": 1}, {"turns": ["and\u2028two", "later"]}),
        "\n "
        + json_lines(*({"messages": [{"role": "user", "content": t}]} for t in ("café", "and\u2028two"))),
    ],
)
def test_every_form_of_file_gives_the_same_prompts(bench, tiny, content):
    strict = (
        "{% if messages[0].content not in ['café', 'and\u2028two'] %}{{ raise_exception('no') }}{% endif %}x"
    )
    _, golden, _ = bench(tiny, content, "--chat-template", strict, "--max-tokens", 2, "--draft-lengths", 1)
    assert golden["collection"]["num_prompts"] == 2


@pytest.mark.parametrize("text", ['a: "b" #c\\\n- d\t\x7f\x85\u2028\ufffe🦩', "no", "3.0", "*a"])
def test_users_text_stays_text_in_the_file(bench, tiny, text):
    variables = {text: [text, 1e-7, 1e30, -3, None, [], {}, [{"on": [True]}]]}
    flags = "--model-key", text, "--source-run", text, "--default-chat-template-kwargs", json.dumps(variables)
    _, golden, _ = bench(tiny, "one", *BRIEF, *flags, "--draft-lengths", 1, "--thinking", "on", name=text)
    assert list(golden) == ["source_run", text, "collection"] and list(golden[text]) == ["thinking_on"]
    assert golden["source_run"] == golden["collection"]["prompts"] == text
    written = golden["collection"]["modes"]["thinking_on"]["chat_template_kwargs"]
    assert written == variables | {"enable_thinking": True}


@pytest.mark.parametrize(
    "content, reason",
    [
        (" \n", "holds no prompt"),
        (b"one\n\xe9t\xe9\n", "line 2: it is not valid UTF-8"),
        ("one".encode("utf-16"), "line 1: it holds a NUL"),
        ('{"prompt": "a"}\n\n{"prompt": \n', "line 3: it is not one JSON object"),
        ('{"prompt": "a"}\n["b"]\n', "line 2: each line must be a JSON object"),
        ('[{"prompt": "a"}]', "line 1: each line must be a JSON object"),
        ('{"question": "a"}', "line 1: the object must have exactly one of"),
        ('{"prompt": "a", "turns": ["b"]}', "line 1: the object must have exactly one of"),
        ('{"prompt": 7}', 'line 1: "prompt" must be a string'),
        ('{"turns": []}', 'line 1: "turns" must be an array'),
        ('{"prompt": "a"}\r\n{"messages": [{"role": "king", "content": "a"}]}', "line 2: messages[0]"),
        ("one\n" + "long " * 400, "line 2: This model's maximum context length"),
    ],
)
def test_a_bad_file_is_refused_by_line(bench, tiny, content, reason):
    assert reason in bench(tiny, content, *BRIEF, status=1)


@pytest.mark.parametrize(
    "flags, reason",
    [
        (("--spec-decode-acceptance-length", 2.5), "cannot be forced"),
        (("--spec-decode-acceptance-rate", 0), "cannot be forced"),
        (("--speculative-config", '{"method": "mtp", "synthetic_acceptance_length": 2}'), "cannot be forced"),
        (("--load-format", "dummy"), "dummy weights"),
        (("--draft-lengths", 1, 8), "not '8'"),
        (("--draft-lengths", "1,2"), "not '1,2'"),
        (("--draft-lengths", 1, "--num-speculative-tokens", 2), "not both"),
        (("--skip-chat-template", "--thinking", "on"), "needs the template"),
        (("--model-key", "collection"), "--model-key"),
        (("--output", "absent/golden.yaml"), "cannot write absent/golden.yaml"),
        (("--output", "."), "must be a plain file"),
        (("--output", "./prompts.txt"), "is the file of prompts"),
        (("--top-p", 0), "error: top_p"),
    ],
)
def test_bad_flags_are_refused(bench, tiny, flags, reason):
    assert reason in bench(tiny, "one", *BRIEF, *flags, status=1)
