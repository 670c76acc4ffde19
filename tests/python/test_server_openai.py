"""What the two completion routes answer, mostly through the official client."""

import json

import numpy as np
import pytest
import scripted
from scripted import BEGIN, CHAT, COMPLETIONS, END, TOKENIZER, chunks_of, ids_of, say, strict_json

AWKWARD = 'hello "𠮷🦩" \\ \t\x00\x1f\r\n\ndata: é \u2028\u2029\x85 end'


@pytest.fixture(scope="module", params=[0, 3], ids=["plain", "drafts"])
def server(build_dir, request):
    with scripted.serve(build_dir, n_drafts=request.param) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as opened:
        yield opened


def scripted_logprob(token):
    return -np.float32(token) / np.float32(7)


def chat_both_ways(client, text, **options):
    """The unstreamed choice, once the stream has been seen to give the same."""
    request = {"model": "scripted", "messages": say(text), "extra_body": options}
    whole = client.chat.completions.create(**request).choices[0]
    parts = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(part.delta.content for part in parts) == whole.message.content
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [whole.finish_reason]
    return whole


def test_chat_reply(client):
    reply = client.chat.completions.create(model="scripted", messages=say("hello"))
    assert (reply.object, reply.model) == ("chat.completion", "scripted")
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "hello",
        "stop",
    )
    n_prompt = len(ids_of("<|turn|>user\n[[hello]]<|end|><|turn|>assistant\n"))
    assert reply.usage.to_dict() == {
        "prompt_tokens": n_prompt,
        "completion_tokens": 3,
        "total_tokens": n_prompt + 3,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert client.chat.completions.create(model="scripted", messages=say("hello")).id != reply.id


def test_split_characters_and_escapes_survive(server, client):
    assert chat_both_ways(client, AWKWARD).message.content == AWKWARD
    stream = server.post(CHAT, {"messages": say(AWKWARD), "stream": True})
    assert len(stream.text.splitlines()) == 2 * (len(chunks_of(stream)) + 1)


def test_stream_shape(server):
    request = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    *chunks, last = chunks_of(server.post(CHAT, {"messages": say("🦩🦩"), **request}))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(last["id"], "chat.completion.chunk")}
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}, "a token without text has a chunk"
    assert not any("role" in choice["delta"] for choice in choices[1:])
    assert all(choice["token_ids"] for choice in choices)
    assert sum((choice["token_ids"] for choice in choices), []) == [*ids_of("🦩🦩"), END]
    assert ["prompt_token_ids" in chunk for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert not any("usage" in chunk for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == 9
    assert last["usage"]["prompt_tokens"] == len(chunks[0]["prompt_token_ids"])


def test_running_usage(server):
    request = {"stream": True, "stream_options": {"continuous_usage_stats": True}, "return_token_ids": True}
    chunks = chunks_of(server.post(COMPLETIONS, {"prompt": "[[abcdefg]]", **request}))
    so_far = np.cumsum([len(chunk["choices"][0]["token_ids"]) for chunk in chunks])
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(so_far)


@pytest.mark.parametrize(
    ("text", "options", "content", "reason"),
    [
        ("Top Tot Total: 5", {"stop": "Total"}, "Top Tot ", "stop"),
        (
            "Top Total: 5",
            {"stop": ["", "zzz", "Total"], "include_stop_str_in_output": True},
            "Top Total",
            "stop",
        ),
        ("a hello", {"stop": ["el"]}, "a h", "stop"),
        ("a𠮷🦩b", {"stop": "🦩"}, "a𠮷", "stop"),
        ("ends in Tot", {"stop": "Total"}, "ends in Tot", "stop"),
        ("x.y.z", {"stop": ".", "min_tokens": 3}, "x.y", "stop"),
        ("xyz", {"stop_token_ids": ids_of("y")}, "x", "stop"),
        ("xyz", {"max_tokens": 2}, "xy", "length"),
        ("xyz", {"max_tokens": 1, "max_completion_tokens": 2}, "xy", "length"),
        ("x🦩", {"max_tokens": 3}, "x\ufffd", "length"),
        ("xy", {"ignore_eos": True, "max_tokens": 7}, "xyxyx", "length"),
        ("x<|turn|>y", {}, "xy", "stop"),
        ("x<|turn|>y", {"skip_special_tokens": False}, "x<|turn|>y", "stop"),
        ("", {"stop": None, "seed": None, "tools": None, "never_heard_of": {"a": 1}}, "", "stop"),
    ],
)
def test_endings(client, text, options, content, reason):
    choice = chat_both_ways(client, text, **options)
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_stop_string_is_reported(server):
    reply = server.ask(COMPLETIONS, prompt="[[abcdef]]", stop=["x", "cd"])
    assert reply["choices"][0]["stop_reason"] == "cd"
    assert reply["usage"]["completion_tokens"] == 4


def test_default_lengths(server):
    assert server.ask(COMPLETIONS, prompt="[[x]]", ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert server.ask(CHAT, messages=say("x"), ignore_eos=True)["usage"]["total_tokens"] == 4096


def settings_seen(server, **options):
    reply = server.ask(CHAT, messages=say("!sampling"), **options)
    return [json.loads(choice["message"]["content"]) for choice in reply["choices"]]


def test_sampling_settings_reach_the_runner(server):
    settings = {"seed": 7, "temperature": 0.5, "top_p": 0.25, "min_p": 0.125, "top_k": 3}
    settings |= {"presence_penalty": -1.5, "frequency_penalty": 0.75, "repetition_penalty": 1.25}
    settings["logit_bias"] = {"5": -100, "9": 2.5}
    assert settings_seen(server, **settings) == [settings]
    assert settings_seen(server)[0]["top_k"] == 20, "from generation_config.json"
    assert settings_seen(server, top_k=-1)[0]["top_k"] == 0


def test_each_choice_has_its_own_seed(server):
    assert [seen["seed"] for seen in settings_seen(server, seed=40, n=3, best_of=3)] == [40, 41, 42]
    unseeded = settings_seen(server, n=2) + settings_seen(server, seed=-1) + settings_seen(server, seed=-1)
    assert len({seen["seed"] for seen in unseeded}) == 4


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("[[one]]", ["one"]),
        (["[[one]]", "[[three]]"], ["one", "three"]),
        (ids_of("[[one]]"), ["one"]),
        ([ids_of("[[one]]"), ids_of("[[three]]")], ["one", "three"]),
    ],
)
def test_prompt_forms(client, prompt, texts):
    wanted = [text for text in texts for _ in range(2)]
    request = {"model": "scripted", "prompt": prompt, "n": 2, "extra_body": {"add_special_tokens": False}}
    reply = client.completions.create(**request)
    assert reply.object == "text_completion"
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(wanted))
    assert reply.usage.prompt_tokens == sum(len(ids_of(f"[[{text}]]")) for text in texts)
    assert reply.usage.completion_tokens == sum(len(ids_of(text)) + 1 for text in wanted)
    streamed = [""] * len(wanted)
    for chunk in client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_as_lm_eval_reads_it(client, max_tokens):
    """The long prompt takes several steps. Its broken characters would share a name if they were decoded."""
    prompts = [ids_of("é🦩𠮷 hello " * 100 + "[[x]]"), ids_of("[[x]]"), ids_of("x")]
    reply = client.completions.create(
        model="scripted", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for choice, prompt, said in zip(reply.choices, prompts, ["x", "x", ""], strict=True):
        tokens = prompt + (ids_of(said) + [END])[:max_tokens]
        scores = choice.logprobs
        assert choice.text == TOKENIZER.decode(prompt) + said[:max_tokens]
        assert len(scores.tokens) == len(scores.text_offset) == len(tokens)
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        rows = zip(tokens, scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        for token, name, logprob, top in list(rows)[1:]:
            assert np.float32(logprob) == scripted_logprob(token)
            assert top[name] == logprob
            assert (logprob == max(top.values())) == (token % 2 == 0)


def test_echo_offsets_and_streaming(server):
    request = {"prompt": "hello é [[a<|turn|>b]]", "echo": True, "logprobs": 0, "return_token_ids": True}
    (whole,) = server.ask(COMPLETIONS, **request)["choices"]
    assert whole["text"] == request["prompt"] + "ab"
    assert whole["prompt_token_ids"] == [BEGIN, *ids_of(request["prompt"])]
    assert whole["token_ids"] == ids_of("a<|turn|>b<|end|>")
    scores = whole["logprobs"]
    assert scores["tokens"][:6] == ["<|begin|>", "hell", "o", " ", "bytes:\\xc3", "bytes:\\xa9"]
    for name, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert name.startswith(("<|", "bytes:")) or whole["text"][offset:].startswith(name)

    parts = [chunk["choices"][0] for chunk in chunks_of(server.post(COMPLETIONS, request | {"stream": True}))]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert {key: sum((part["logprobs"][key] for part in parts), []) for key in scores} == scores


def test_echo_without_logprobs(server):
    (choice,) = server.ask(COMPLETIONS, prompt="[[x]]", echo=True, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"], choice["finish_reason"]) == ("[[x]]", None, "length")


def test_tokens_without_text_are_named_by_id(server):
    request = {"prompt": [1, END + 1], "echo": True, "logprobs": 0, "max_tokens": 0}
    assert server.ask(COMPLETIONS, **request)["choices"][0]["logprobs"]["tokens"] == [
        '"',
        f"token_id:{END + 1}",
    ]
    reply = server.ask(COMPLETIONS, **request, return_tokens_as_token_ids=True)
    assert reply["choices"][0]["logprobs"]["tokens"][0] == "token_id:1"


def test_chat_logprobs(server, client):
    request = {"model": "scripted", "messages": say("hell🦩"), "logprobs": True, "top_logprobs": 20}
    content = client.chat.completions.create(**request).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == "hell🦩<|end|>"
    for entry, token in zip(content, ids_of("hell🦩<|end|>"), strict=True):
        assert np.float32(entry.logprob) == scripted_logprob(token)
        assert entry.top_logprobs[token % 2].token == entry.token
        assert [top.logprob == -9999 for top in entry.top_logprobs] == [False] * 19 + [True]
    stream = client.chat.completions.create(**request, stream=True)
    assert sum((chunk.choices[0].logprobs.content for chunk in stream), []) == content
    assert strict_json(server.post(CHAT, request).content)["choices"][0]["logprobs"]


TOOLS = [{"type": "function", "function": {"name": "f"}}]
TURN = "<|turn|>user\n[[x]]"
PLAIN = TURN + "<|end|><|turn|>assistant\n"


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"tools": TOOLS, "tool_choice": "auto"}, f"tools: {json.dumps(TOOLS)}\n{PLAIN}"),
        ({"tools": TOOLS, "tool_choice": "none"}, PLAIN),
        ({"chat_template_kwargs": {"mood": "calm"}}, "mood: calm\n" + PLAIN),
        ({"enable_thinking": False}, "thinking: False\n" + PLAIN),
        ({"reasoning_effort": "low"}, "effort: low\n" + PLAIN),
        ({"reasoning_effort": "none"}, "thinking: False\n" + PLAIN),
        ({"thinking": {"type": "enabled", "effort": "max"}}, "thinking: True\neffort: max\n" + PLAIN),
        (
            {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}},
            "thinking: True\n" + PLAIN,
        ),
        ({"thinking": {"type": "disabled"}}, "thinking: False\n" + PLAIN),
        ({"chat_template_kwargs": {"thinking": False}}, "thinking: False\n" + PLAIN),
        ({"reasoning": {"enabled": True, "effort": "low"}}, "thinking: True\neffort: low\n" + PLAIN),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}, "thinking: False\n" + PLAIN),
        ({"reasoning": {"effort": "none"}}, "thinking: False\n" + PLAIN),
        ({"add_special_tokens": True}, "<|begin|>" + PLAIN),
        ({"add_generation_prompt": False}, TURN + "<|end|>"),
        ({"continue_final_message": True}, TURN),
    ],
)
def test_prompt_options(server, options, prompt):
    reply = server.ask(CHAT, messages=say("x"), return_token_ids=True, **options)
    assert reply["prompt_token_ids"] == ids_of(prompt)
    assert server.ask("/tokenize", messages=say("x"), **options)["tokens"] == ids_of(prompt)


def test_tokenizer_info(server):
    assert server.get("/tokenizer_info").json() == {
        "eos_token": "<|end|>",
        "chat_template": scripted.TEMPLATE,
        "model_max_length": 4096,
    }


def test_tokenize_and_back(server):
    tokens = TOKENIZER.encode(AWKWARD).ids
    assert server.ask("/tokenize", prompt=AWKWARD) == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": 4096,
    }
    assert server.ask("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert server.ask("/detokenize", tokens=tokens) == {"prompt": "<|begin|>" + AWKWARD}
    assert server.ask("/detokenize", tokens=[]) == {"prompt": ""}
