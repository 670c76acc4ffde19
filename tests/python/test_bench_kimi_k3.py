"""The benchmark's commands on Kimi-K3's files, which have no tokenizer.json and no template."""

import json
import subprocess

import evaluating
import pytest
import serving
import weka
import yaml
from caching import CPU
from kimi_vocabulary import seeded_tokens, write_folder
from mock_server import Mock
from rendering import TEXTS, render_all, said
from test_bench_load import whole_stream
from test_tokenizer import Pair

MAX_EFFORT = "`thinking_effort=max`"


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "models/golden/kimi-k3-tiny"


@pytest.fixture(scope="module")
def server(build_dir, golden):
    with serving.serve(build_dir, golden, *CPU, "--max-model-len", 2048, "--served-model-name", "m") as made:
        yield made


@pytest.fixture
def bench(build_dir, tmp_path):
    def run(*words, status=0):
        command = [str(word) for word in (build_dir / "kaon", "bench", *words)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=serving.PATIENCE_SECONDS
        )
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


@pytest.fixture
def load(bench, tmp_path):
    """Gives the prompts that were sent, and the log. Some of its tokens span the format's pieces."""
    spanning = ['message role="user"', 'role="system" type="thinking-effort"', '="assistant"'] * 9
    folder = write_folder(tmp_path, seeded_tokens(TEXTS + spanning, 1500))

    def run(kwargs, status=0):
        with Mock(lambda request: request.stream(whole_stream(request.body))) as mock:
            flags = "--url", mock.url, "--random-input-len", 400, "--chat-template-kwargs", json.dumps(kwargs)
            log = bench("load", "--model", "m", "--tokenizer", folder, *flags, status=status)
            return [post.body["prompt"] for post in mock.posts], log

    return run


@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": False}])
def test_a_loads_texts_have_the_ids_of_their_chats(build_dir, load, tmp_path, kwargs):
    prompts, _ = load(kwargs)
    assert [MAX_EFFORT in prompt for prompt in prompts] == [not kwargs] * 12
    questions = [prompt.split('role="user"<|sep|>')[1].split("<|close|>")[0] for prompt in prompts]
    usual = {"folder": tmp_path, "tokenize": True, "add_generation_prompt": True, "kwargs": kwargs}
    chats = render_all(build_dir, [usual | {"messages": [said("user", text)]} for text in questions])
    texts = Pair(build_dir, tmp_path).ask({"text": prompt, "add_special": True} for prompt in prompts)
    assert [text["ids"] for text in texts] == [chat["ids"] for chat in chats]


def test_a_load_whose_texts_would_not_is_refused(load):
    prompts, log = load({"response_format": "json_schema", "response_schema": {"const": "[EOS]"}}, status=1)
    assert not prompts and "other tokens than the chat" in log


def test_acceptance_switches_thinking_under_both_names(bench, golden, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi")
    flags = "--method", "dspark", "--draft-model", golden / "draft", "--draft-lengths", 2, "--max-tokens", 3
    flags += "--default-chat-template-kwargs", '{"thinking": true}', "--thinking", "off"
    # The message about the effort would not fit.
    flags += "--max-model-len", 64, "--prompts", "prompts.txt", "--output", "out.yaml"
    bench("acceptance", golden, *CPU, *flags)
    assert list(yaml.safe_load((tmp_path / "out.yaml").read_text())["kimi-k3-tiny"]["thinking_off"]) == [2]


@pytest.mark.full
def test_agent_traces_replay_and_hit_the_cache(bench, golden, server, tmp_path):
    turns = [weka.turn(i, range(2 + 2 * i), out=4) for i in range(3)]
    flags = "--input-file", weka.write(tmp_path / "t.jsonl", weka.trace(turns)), "--once", "--time-scale", 0
    flags += "--output-artifact-dir", tmp_path, "--url", server.url
    bench("agentx", "--model", "m", "--tokenizer", golden, *flags)
    records = list(map(json.loads, (tmp_path / "requests_agentx.jsonl").read_text().splitlines()))
    assert [record["output_tokens"] for record in records] == [4] * 3
    assert json.loads((tmp_path / "agg_agentx.json").read_text())["kaon"]["cache_hit_rate"] > 0.5


@pytest.mark.full
def test_an_eval_runs(build_dir, server, tmp_path):
    evaluating.write_problems(tmp_path / "two.jsonl", range(2))
    flags = "--model", "m", "--data", "two.jsonl", "--num-fewshot", 0, "--max-tokens", 4
    done = evaluating.evaluate(build_dir, tmp_path, server.url, *flags)
    assert len(done.records) == 2, done.stderr
