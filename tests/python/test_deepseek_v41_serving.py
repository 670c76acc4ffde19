"""DeepSeek-V4.1 as a user starts it: wrong options, slices with dummy weights, and a chat."""

import json
import math
import shutil

import pytest
from caching import CPU, REQUEST
from chatting import ask, ask_both_ways, tool, user
from make_checkpoint import write_tokenizer
from quantising import online
from ranking import run
from serving import serve
from tiny_models import VOCAB, write_tiny
from trained_checks import steps_by_accepted

DSPARK = "--method", "dspark", "--num-speculative-tokens", 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("deepseek")
    write_tiny(made, "deepseek_v41", "fp8")
    return made


@pytest.fixture
def complaint(build_dir, folder):
    def start(*flags):
        done = run(build_dir / "kaon", "serve", folder, "--port", 0, *flags)
        assert done.returncode in (1, 2), done.stderr
        return done.stderr

    return start


def overrides(**settings):
    return "--hf-overrides", json.dumps(settings)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            ("--method", "mtp"),
            "--method mtp: the draft of deepseek_v41 models is a block; use --method dspark",
        ),
        (("--method", "dspark", "--num-speculative-tokens", 6), "makes at most 5 tokens a step, not 6"),
        ((*DSPARK, *overrides(num_nextn_predict_layers=0)), "has no draft: num_nextn_predict_layers is 0"),
        ((*DSPARK, *overrides(dspark_target_layer_ids=[5, 6, 8])), "it reads layer 8, and the model has 8"),
        (("--device", "cuda", *online("mxfp4")), "does not run online quantisation"),
        (("--prefill-tail", "long"), "--prefill-tail"),
        (("--dtype", "float32", "--kv-cache-dtype", "fp8"), "keeps every cache in FP32"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(complaint, flags, words):
    assert words in complaint(*flags)


def test_another_draft_is_refused(complaint, folder):
    wanted = "--draft-model: deepseek_v41 models take only the draft in their own checkpoint"
    assert wanted in complaint(*DSPARK, "--draft-model", folder)


def test_a_tokenizer_with_other_classes_is_refused(complaint, tmp_path):
    write_tokenizer(tmp_path, VOCAB - 1)
    assert "fall into 874 classes, and engram_compressed_vocab_size is 875" in complaint(
        "--tokenizer", tmp_path
    )


def test_cache_formats_change_nothing_and_the_log_says_so(build_dir, folder):
    replies = []
    for flags in (
        (),
        ("--kv_cache_dtype", "fp8", "--index-cache-dtype", "bf16"),
        ("--index-cache-dtype", "fp4"),
        ("--speculative-config", '{"method": "dspark", "kv_cache_dtype": "fp8"}'),
    ):
        with serve(build_dir, folder, *CPU, *flags) as server:
            assert ("--index-cache-dtype have no effect" in server.log) == bool(flags)
            replies.append(server.ask("/v1/completions", prompt=list(range(40)), **REQUEST)["choices"])
    assert all(reply == replies[0] for reply in replies)


@pytest.mark.full
def test_a_dummy_slice_of_the_published_config_drafts(build_dir, shared, tmp_path):
    """Its attention and Engram have their real sizes. Layer 3 runs on a tail."""
    shutil.copy(shared / "models/configs/deepseek-v4.1-flash.json", tmp_path / "config.json")
    write_tokenizer(tmp_path, 129280)
    cut = overrides(num_hidden_layers=4, hidden_size=256, n_routed_experts=6, dspark_n_routed_experts=3)
    flags = *CPU, "--load-dummy", *cut, "--max-model-len", 256, "--max-num-seqs", 1, *DSPARK
    with serve(build_dir, tmp_path, *flags, "--spec-decode-acceptance-length", 3.51) as server:
        choice = server.ask("/v1/completions", prompt=list(range(141)), **REQUEST)["choices"][0]
        steps = steps_by_accepted(server)
    assert len(choice["token_ids"]) == REQUEST["max_tokens"]
    assert all(map(math.isfinite, choice["logprobs"]["token_logprobs"]))
    assert sum(steps) == steps[2] + steps[3] == 2


@pytest.mark.full
def test_a_chat_thinks_calls_a_tool_and_goes_on_from_the_cache(build_dir, shared):
    """The weights are random, so a budget ends the thinking and the call is forced."""
    golden = shared / "models/golden/deepseek-v4.1-tiny"
    tools = [tool("lamp", state={"enum": ["on", "off"]})]
    usual = {"model": "m", "tools": tools, "thinking_token_budget": 6, "temperature": 0, "max_tokens": 150}
    forced = usual | {"tool_choice": {"type": "function", "function": {"name": "lamp"}}}
    messages = [user("It has been dark in here for some hours now. Please do something about that.")]
    with (
        serve(build_dir, golden, *CPU, *DSPARK, "--served-model-name", "m") as server,
        server.client() as client,
    ):
        first = ask_both_ways(client, messages, **forced)
        messages += [first.message, *first.results("done")]
        second = ask(client, messages, **usual | {"max_tokens": 12})
    assert first.reasoning and first.content is None
    assert first.parsed_calls in ([("lamp", {"state": "on"})], [("lamp", {"state": "off"})])
    assert second.reasoning and second.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 2
