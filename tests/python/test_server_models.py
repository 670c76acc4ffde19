"""`kaon serve` with real models, through the official client."""

import json

import pytest
import serving
from chatting import join_stream
from scripted import reply_text


@pytest.fixture(scope="module")
def trained(serve_trained):
    with serve_trained() as server, server.client() as client:
        yield client


def test_trained_model_gives_the_reference_chats(trained, trained_folder):
    chats = [
        case for case in json.loads((trained_folder / "expected.json").read_text()) if "messages" in case
    ]
    assert chats
    for case in chats:
        options = {key: case[key] for key in ("tools", "enable_thinking") if key in case}
        options["return_token_ids"] = True
        request = {"model": "m", "messages": case["messages"], "temperature": 0, "extra_body": options}
        request["max_tokens"] = len(case["output_ids"])
        chunks = list(trained.chat.completions.create(**request, stream=True))
        assert chunks[0].prompt_token_ids == case["prompt_ids"]
        assert sum((chunk.choices[0].token_ids for chunk in chunks), []) == case["output_ids"]
        reply = join_stream(chunks)
        written = reply_text(reply.reasoning, reply.content or "", reply.parsed_calls)
        assert written == case["text"].removesuffix("<|im_end|>")


def test_seeded_choices_differ_and_repeat(trained):
    def texts(**options):
        reply = trained.completions.create(model="m", prompt="def ", temperature=1, max_tokens=12, **options)
        return [choice.text for choice in reply.choices]

    three = texts(seed=5, n=3)
    assert len(set(three)) == 3
    assert texts(seed=5, n=3) == three
    assert texts(seed=6) == three[1:2]


def test_scoring_a_greedy_continuation_finds_it_greedy(trained):
    request = {"model": "m", "temperature": 0, "logprobs": 1, "extra_body": {"return_token_ids": True}}
    (made,) = trained.completions.create(**request, prompt="import os\n", max_tokens=12).choices
    whole = made.prompt_token_ids + made.token_ids
    (scored,) = trained.completions.create(**request, prompt=[whole], echo=True, max_tokens=1).choices
    continuation = slice(len(made.prompt_token_ids), -1)
    assert scored.logprobs.token_logprobs[continuation] == made.logprobs.token_logprobs
    assert [
        max(top.values()) for top in scored.logprobs.top_logprobs[continuation]
    ] == made.logprobs.token_logprobs


def test_min_tokens_and_bias_steer_the_model(trained):
    def tokens(**options):
        options |= {"enable_thinking": False, "return_token_ids": True}
        messages = [{"role": "user", "content": "Hello."}]
        reply = trained.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=12, extra_body=options
        )
        return reply.choices[0].token_ids

    *_, end = plain = tokens()
    assert len(plain) < 10
    assert end not in tokens(min_tokens=10)[:10]
    assert tokens(logit_bias={"77": 100}) == [77] * 12


def test_generation_config_gives_a_default_length(build_dir, trained_folder, tmp_path):
    (tmp_path / "config.json").symlink_to(trained_folder / "config.json")
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 20, "do_sample": false}')
    flags = ["--device", "cpu", "--load-dummy", "--tokenizer", trained_folder, "--max-model-len", 96]
    with serving.serve(build_dir, tmp_path, *flags) as server:

        def usage(text="Hi", **options):
            messages = [{"role": "user", "content": text}]
            return server.ask("/v1/chat/completions", messages=messages, ignore_eos=True, **options)["usage"]

        assert usage()["completion_tokens"] == 20
        assert usage(max_tokens=22)["completion_tokens"] == 22
        assert usage(min_tokens=21)["completion_tokens"] == 21
        cramped = usage("1" * 36)
        assert cramped["completion_tokens"] < 20 and cramped["total_tokens"] == 96
        assert "do_sample: false" in server.log


@pytest.mark.full
def test_real_weights_answer_sensibly(build_dir, smollm2):
    flags = [
        "--device",
        "cpu",
        "--served-model-name",
        "m",
        "--max-model-len",
        1024,
        "--kv-cache-tokens",
        4096,
    ]
    with serving.serve(build_dir, smollm2, *flags) as server, server.client() as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=16)
    assert "Paris" in reply.choices[0].message.content
