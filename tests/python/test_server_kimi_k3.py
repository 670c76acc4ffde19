"""Kimi-K3's vocabulary and prompt format through the server's three protocols and the prefix cache."""

import json

import pytest
import serving
from cache_checks import cached_tokens
from caching import CPU, answers_of
from kimi_vocabulary import Reference, seeded_tokens, write_folder
from rendering import TEXTS, said, tool
from scripted import CHAT, COMPLETIONS
from test_protocols_agree import SPELLINGS, Author

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = [said("user", "Hi")]
TOKENS = seeded_tokens(TEXTS, 512)
END_OF_MESSAGE = len(TOKENS) + 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = write_folder(tmp_path_factory.mktemp("k3"), TOKENS)
    (made / "generation_config.json").write_text(json.dumps({"eos_token_id": END_OF_MESSAGE}))
    return made


@pytest.fixture(scope="module")
def server(build_dir, folder):
    options = {"token_log": str(folder / "tokens.jsonl"), "max_model_len": 16384}
    with serving.start([build_dir / "drive_scripted_server", folder, json.dumps(options)]) as started:
        yield started


@pytest.fixture(scope="module")
def prompt_of(server, folder):
    def ask(path, **body):
        (folder / "tokens.jsonl").write_text("")
        server.ask(path, **body)
        return json.loads((folder / "tokens.jsonl").read_text())

    return ask


@pytest.fixture(scope="module")
def decode(folder):
    return Reference(folder).model.decode


def test_the_protocols_and_their_counts_agree(server, prompt_of, decode):
    for seed in range(20):
        author = Author(f"kimi {seed}")
        conversation = author.conversation()
        bodies = {path: spell(author.random, conversation) for path, spell in SPELLINGS.items()}
        chat, messages, responses = (prompt_of(path, **body) for path, body in bodies.items())
        text = decode(chat)
        assert decode(messages) == decode(responses) == text, seed
        assert messages == responses == chat == server.ask("/tokenize", **bodies[CHAT])["tokens"], seed
        assert server.ask(MESSAGES + "/count_tokens", **bodies[MESSAGES])["input_tokens"] == len(chat)

        unshown = "".join(turn.reasoning for turn in conversation.turns) * (conversation.effort == "none")
        assert all(f"#{n + 1}#" in text + unshown for n in range(author.n_texts)), seed


SCHEMA = {"type": "object", "properties": {"y": {"type": "number"}, "X": {"type": "number"}}}
CHAT_TOOLS = {"tools": [tool(parameters=SCHEMA)]}
MESSAGES_TOOLS = {"tools": [{"name": "f", "input_schema": SCHEMA}]}
RESPONSES_TOOLS = {"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
BY_SCHEMA = {"type": "json_schema", "name": "point", "schema": SCHEMA}
# What Kimi's own code would be given, and how each protocol says it.
DEMANDS = [
    (
        CHAT_TOOLS | {"chat_template_kwargs": {"tool_choice": "none"}},
        CHAT_TOOLS | {"tool_choice": "none"},
        MESSAGES_TOOLS | {"tool_choice": {"type": "none"}},
        RESPONSES_TOOLS | {"tool_choice": "none"},
    ),
    (
        CHAT_TOOLS | {"chat_template_kwargs": {"tool_choice": "required"}},
        CHAT_TOOLS | {"tool_choice": "required"},
        MESSAGES_TOOLS | {"tool_choice": {"type": "tool", "name": "f"}},
        RESPONSES_TOOLS | {"tool_choice": "required"},
    ),
    (
        {"chat_template_kwargs": {"response_format": {"type": "json_schema", "json_schema": BY_SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": BY_SCHEMA}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"text": {"format": BY_SCHEMA}},
    ),
    (
        {"chat_template_kwargs": {"response_format": {"type": "json_object"}}},
        {"response_format": {"type": "json_object"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
        {"text": {"format": {"type": "json_object"}}},
    ),
]


@pytest.mark.parametrize(("native", "chat", "messages", "responses"), DEMANDS)
def test_the_model_is_told_what_is_demanded(server, prompt_of, decode, native, chat, messages, responses):
    chat_so_far = [said("user", "[[Hm]]")]
    wanted = server.ask("/tokenize", messages=chat_so_far, **native)["tokens"]
    assert "The system is invoked with `" in decode(wanted)
    assert prompt_of(CHAT, messages=chat_so_far, max_tokens=1, **chat) == wanted
    assert prompt_of(MESSAGES, messages=chat_so_far, max_tokens=1, **messages) == wanted
    assert prompt_of(RESPONSES, input=chat_so_far, max_output_tokens=1, **responses) == wanted


def test_kwargs_outrank_the_requests_schema_unless_they_are_null(server, decode):
    def shown(variable):
        body = DEMANDS[2][1] | {"chat_template_kwargs": {"response_format": variable}}
        return decode(server.ask("/tokenize", messages=HI, **body)["tokens"])

    assert '"X":' in shown(None)
    other = shown({"type": "json_schema", "json_schema": {"schema": {"title": "other"}}})
    assert '{"title":"other"}' in other and '"X":' not in other


def test_a_prefill_is_continued(server):
    chat = [said("user", "[[ is blue.]]"), said("assistant", "The sky")]
    assert server.ask(MESSAGES, messages=chat, max_tokens=50)["content"] == [
        {"type": "text", "text": " is blue."}
    ]
    message = server.ask(CHAT, messages=chat, continue_final_message=True)["choices"][0]["message"]
    assert message["content"] == " is blue."


def test_late_tools_are_declared_in_place_and_can_be_called(server, prompt_of):
    call = '<|open|>call tool="g" index="1"<|sep|><|close|>call<|sep|>'
    ask = said("user", f"[[<|close|>response<|sep|><|open|>tools<|sep|>{call}<|close|>tools<|sep|>]]")
    late = said("system", None, tools=[tool(name="g")])
    reply = server.ask(CHAT, messages=[*HI, late, ask], reasoning_effort="none")["choices"][0]["message"]
    assert [made["function"]["name"] for made in reply["tool_calls"]] == ["g"]

    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "g"}]}
    assert prompt_of(RESPONSES, input=[*HI, added, *HI], max_output_tokens=1, **RESPONSES_TOOLS) == prompt_of(
        CHAT, messages=[*HI, late, *HI], max_tokens=1, **CHAT_TOOLS
    )


@pytest.mark.parametrize("stop", ["<|end_of_msg|>", "[EOS]"])
def test_both_stop_tokens_end_a_reply(server, stop):
    choice = server.ask(COMPLETIONS, prompt=f"[[Yes{stop}No]]")["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("Yes", "stop")


def test_clients_are_offered_no_template(server):
    assert server.get("/tokenizer_info").json()["chat_template"] is None


def test_a_refusal_names_the_place_in_the_protocol(server):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "7"}
    reply = server.post(MESSAGES, {"system": "Rules", "messages": [said("user", [result])], "max_tokens": 1})
    assert reply.status_code == 400 and "messages[0]" in reply.json()["error"]["message"]


@pytest.fixture(scope="module")
def golden(build_dir, shared, tmp_path_factory):
    """The golden model, with files that name no stop token."""
    source, model = shared / "models/golden/kimi-k3-tiny", tmp_path_factory.mktemp("golden")
    for name in ("model.safetensors", "tiktoken.model"):
        (model / name).symlink_to(source / name)
    for name in ("config.json", "tokenizer_config.json"):
        (model / name).write_text((source / name).read_text().replace('"eos_token', '"unused_token'))
    with serving.serve(build_dir, model, *CPU, "--max-model-len", 2048) as started:
        yield started


@pytest.mark.parametrize("stop", ["<|end_of_msg|>", "[EOS]"])
def test_the_family_stops_at_both_tokens(golden, stop):
    [token] = golden.ask("/tokenize", prompt=stop)["tokens"]
    reply = golden.ask(COMPLETIONS, prompt="Hi", logit_bias={token: 100}, max_tokens=5, temperature=0)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_a_chat_resumes_at_the_header_and_after_the_system_prompt(golden):
    rules = said("system", "Keep the lamp lit.")
    first = [rules, said("user", "Where is the key? " * 3)]
    second = [*first, said("assistant", "Here."), said("user", "Which door?")]
    third = [*second, said("assistant", "{}"), *HI]
    settings = {"max_tokens": 3, "temperature": 0, "logprobs": True, "return_token_ids": True}

    def n_tokens(messages):
        return golden.ask("/tokenize", messages=messages, add_generation_prompt=False)["count"]

    def ask(messages, **more):
        return golden.ask(CHAT, messages=messages, **settings, **more)

    assert cached_tokens(ask(first)) == 0
    assert cached_tokens(ask(second, response_format={"type": "json_object"})) == n_tokens(first)
    warm, cold = ask(third), ask(third, cache_salt="cold")
    assert (cached_tokens(warm), cached_tokens(cold)) == (n_tokens(second), 0)
    assert answers_of(warm) == answers_of(cold)
    assert cached_tokens(ask([rules, said("user", "Another chat")])) == n_tokens([rules])
