"""Schemas, forced calls and thinking budgets on OpenAI's routes. Only a real model obeys masks."""

import json

import jsonschema
import openai
import pydantic
import pytest
import scripted
from chatting import ask, ask_both_ways, tool, user
from matrices import quick_and_full
from scripted import CHAT, COMPLETIONS, reply_text, say

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "note": {"type": "string", "maxLength": 8}},
    "required": ["colour", "note"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": SCHEMA}}
UNENFORCEABLE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
TOOLS = [tool("paint", colour={"enum": ["red", "blue"]}), tool("flip", up="boolean")]
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 300}


@pytest.fixture(scope="module", params=quick_and_full([3], [0]), ids=["drafts", "plain"])
def trained(serve_trained, request):
    with serve_trained(n_drafts=request.param) as server:
        yield server


@pytest.fixture(scope="module")
def client(trained):
    with trained.client() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(build_dir):
    with scripted.serve(build_dir, layout="xml", n_drafts=3) as running:
        yield running


SPELLINGS = {
    "json_schema": {"response_format": FORMAT},
    "llama.cpp": {"response_format": {"type": "json_object", "schema": SCHEMA}},
    "guided_json": {"guided_json": SCHEMA},
    "as text": {"guided_json": json.dumps(SCHEMA)},
    "structured_outputs": {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_fallback": False}},
}


def test_each_spelling_of_a_schema_starts_the_same_answer(trained):
    def start(**options):
        return trained.ask(COMPLETIONS, prompt="x = ", **GREEDY | {"max_tokens": 4}, **options)["choices"][0][
            "text"
        ]

    (text,) = {start(**options) for options in SPELLINGS.values()}
    assert text.startswith("{") and not start().startswith("{")


@pytest.mark.parametrize("spelling", quick_and_full([*SPELLINGS][:1], [*SPELLINGS][1:]))
def test_each_spelling_of_a_schema_holds_on_both_routes(trained, client, spelling):
    options = SPELLINGS[spelling]
    reply = ask(client, [user("Hello.")], **GREEDY, **options)
    assert reply.reasoning and reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.content), SCHEMA)
    (choice,) = trained.ask(COMPLETIONS, prompt="x = ", **GREEDY, **options)["choices"]
    jsonschema.validate(json.loads(choice["text"]), SCHEMA)


def test_json_object_leaves_legal_text_alone_and_forbids_other(client):
    text = '{"a": "b", "c": 12}'
    for options in [
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"json_object": True}},
    ]:
        assert ask_both_ways(client, [user(f"Repeat this:\n{text}")], **GREEDY, **options).content == text
        short = GREEDY | {"max_tokens": 8, "enable_thinking": False}
        assert ask(client, [user("Hello.")], **short, **options).content.lstrip().startswith("{")


def test_the_client_parses_every_sample_into_its_class(client):
    class Inner(pydantic.BaseModel):
        up: bool

    class Answer(pydantic.BaseModel):
        inner: Inner
        other: Inner | None

    options = GREEDY | {"temperature": 1, "seed": 1, "n": 3}
    reply = client.chat.completions.parse(messages=[user("Hello.")], response_format=Answer, **options)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Answer] * 3


def check_arguments(reply):
    schemas = {entry["function"]["name"]: entry["function"]["parameters"] for entry in TOOLS}
    for name, arguments in reply.parsed_calls:
        jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize("thinks", [False, True], ids=["direct", "thinking"])
def test_tool_choice_forces_a_call_that_fits_its_schema(client, thinks):
    options = GREEDY | {"tools": TOOLS, "enable_thinking": thinks}
    assert ask(client, [user("Hello.")], **options).calls == []
    required = ask_both_ways(client, [user("Hello.")], **options, tool_choice="required")
    assert required.calls and required.finish_reason == "tool_calls"
    check_arguments(required)
    choice = {"type": "function", "function": {"name": "flip"}}
    named = ask(client, [user("Call paint with colour=[[red]]")], **options, tool_choice=choice)
    assert {name for name, _ in named.calls} == {"flip"}
    check_arguments(named)


def ask_with_paint(server, path, words, schema=TOOLS[0]["function"]["parameters"], **strict):
    function = {"name": "paint", **strict}
    if path == "/v1/responses":
        tools = [{"type": "function", "parameters": schema} | function]
        body = {"input": words, "max_output_tokens": 300}
    else:
        wrapped = {"type": "function", "function": function | {"parameters": schema}}
        tools = [wrapped if path == CHAT else function | {"input_schema": schema}]
        body = {"messages": [user(words)], "max_tokens": 300}
    return server.post(path, body | {"tools": tools, "temperature": 0})


ARGUMENTS_IN = {
    CHAT: lambda r: [
        json.loads(c["function"]["arguments"]) for c in r["choices"][0]["message"].get("tool_calls") or []
    ],
    "/v1/messages": lambda r: [block["input"] for block in r["content"] if "input" in block],
    "/v1/responses": lambda r: [json.loads(item["arguments"]) for item in r["output"] if "arguments" in item],
}


@pytest.mark.parametrize("path", ARGUMENTS_IN)
def test_a_strict_tool_holds_a_call_that_the_model_chooses(trained, path):
    def calls(words, **strict):
        return ARGUMENTS_IN[path](ask_with_paint(trained, path, words, **strict).json())

    order = "Call paint with colour=[[green]]"
    assert calls(order) == [{"colour": "green"}]
    assert calls(order, strict=True) in ([{"colour": "red"}], [{"colour": "blue"}])
    assert calls("Hello.", strict=True) == []


@pytest.mark.parametrize("path", ARGUMENTS_IN)
def test_only_an_explicit_strict_refuses_a_keyword(server, path):
    def answer(**strict):
        schema = {"type": "object", "properties": {"numbers": UNENFORCEABLE}}
        return ask_with_paint(server, path, "[[Hm.</think>Hi]]", schema, **strict)

    assert [answer(**s).status_code for s in ({}, {"strict": False}, {"strict": None})] == [200] * 3
    for strict, words in [(True, "uniqueItems"), ("yes", "strict")]:
        reply = answer(strict=strict)
        assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_strict_tool_leaves_valid_replies_alone(client):
    strict = [{"type": "function", "function": entry["function"] | {"strict": True}} for entry in TOOLS]
    for words, more in [
        ("Call paint with colour=[[red]]\nCall paint with colour=[[blue]]", {}),
        ("Call paint with colour=[[red]]\nCall paint with colour=[[blue]]", {"parallel_tool_calls": False}),
        ("Repeat this:\nGood morning.", {}),
    ]:
        free, bound = (ask(client, [user(words)], **GREEDY, tools=t, **more) for t in (TOOLS, strict))
        assert (bound.reasoning, bound.content, bound.calls) == (free.reasoning, free.content, free.calls)
    endless = ask(client, [user("Hello.")], **GREEDY | {"max_tokens": 60}, tools=strict, ignore_eos=True)
    assert endless.usage.completion_tokens == 60


def test_parallel_tool_calls_false_ends_the_reply_after_one(client):
    messages = [user("Call paint with colour=[[red]]\nCall paint with colour=[[blue]]")]
    both = ask(client, messages, **GREEDY, tools=TOOLS)
    one = ask_both_ways(client, messages, **GREEDY, tools=TOOLS, parallel_tool_calls=False)
    assert len(both.calls) == 2
    assert (one.calls, one.finish_reason) == (both.calls[:1], "tool_calls")


def test_a_reply_limited_to_one_call_leaves_its_checkpoint(client):
    options = GREEDY | {"tools": TOOLS, "parallel_tool_calls": False, "cache_salt": "one call"}
    messages = [user("Call paint with colour=[[blue]]")]
    calling = ask(client, messages, **options)
    answer = ask(client, [*messages, calling.message, *calling.results("done")], **options)
    assert answer.usage.prompt_tokens_details.cached_tokens == calling.usage.total_tokens - 1


def test_a_thinking_budget_ends_the_reasoning_in_each_spelling(client):
    messages = [user("Repeat this:\nGood morning.")]
    free = ask(client, messages, **GREEDY)
    assert free.usage.completion_tokens_details.reasoning_tokens > 6
    for options in [
        {"thinking_token_budget": 3},
        {"thinking_budget": 3},
        {"thinking_budget_tokens": 3},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"reasoning": {"max_tokens": 3}},
    ]:
        reply = ask(client, messages, **GREEDY | {"max_tokens": 20}, **options)
        assert reply.reasoning and free.reasoning.startswith(reply.reasoning) and reply.content
        assert reply.usage.completion_tokens_details.reasoning_tokens <= 3 + len(["\n", "</think>"])
    assert ask(client, messages, **GREEDY, thinking_token_budget=200) == free


def test_a_keyword_is_refused_only_when_it_must_be_enforced(server):
    tools = [tool("pick", numbers=UNENFORCEABLE), tool("ls")]
    strict = [{"type": "function", "function": tools[0]["function"] | {"strict": True}}]
    messages = say(reply_text("", "", [("ls", {})]))
    with server.client() as client:
        for choice in ["auto", {"type": "function", "function": {"name": "ls"}}]:
            assert ask(client, messages, tools=tools, tool_choice=choice).parsed_calls == [("ls", {})]
        for param, options in [
            ("tools", {"tools": tools, "tool_choice": "required"}),
            ("tools", {"tools": strict}),
            ("guided_json", {"guided_json": UNENFORCEABLE}),
            (
                "response_format",
                {"response_format": {"type": "json_schema", "json_schema": {"schema": UNENFORCEABLE}}},
            ),
        ]:
            with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
                ask(client, messages, **options)
            assert caught.value.param == param


def test_calls_may_take_the_place_of_a_structured_answer(server):
    answer, call = '{"colour": "red", "note": ""}', ("flip", {"up": True})
    with server.client() as client:
        options = {"tools": TOOLS, "response_format": FORMAT}
        assert ask_both_ways(client, say(reply_text("Hm.", answer)), **options).content == answer
        assert ask_both_ways(client, say(reply_text("Hm.", "", [call])), **options).parsed_calls == [call]


def refusal(server, path=CHAT, **options):
    reply = server.post(path, {"messages": say("x"), "prompt": "x", **options})
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def test_a_budget_goes_with_ignore_eos_but_not_with_plain_completions(server):
    options = {"thinking_token_budget": 100, "ignore_eos": True, "max_tokens": 9}
    assert server.ask(CHAT, messages=say("x"), **options)["usage"]["completion_tokens"] == 9
    assert refusal(server, COMPLETIONS, **options)["param"] == "thinking_token_budget"


def test_a_budget_is_refused_where_its_marker_might_be_banned(trained):
    """min_tokens bans the stop tokens, and a budget allows nothing but its marker."""
    (marker,) = trained.ask("/tokenize", prompt="</think>")["tokens"]
    options = {"thinking_token_budget": 1, "min_tokens": 5, "max_tokens": 6}
    assert refusal(trained, **options, stop_token_ids=[marker])["param"] == "min_tokens"
    assert trained.ask(CHAT, messages=say("x"), **options)["usage"]["completion_tokens"] == 6


def test_a_model_without_a_call_format_cannot_be_forced_to_call(build_dir):
    with scripted.serve(build_dir) as plain:
        assert refusal(plain, tools=TOOLS, tool_choice="required")["param"] == "tool_choice"
        limits = {"tools": TOOLS, "parallel_tool_calls": False, "thinking_token_budget": 0}
        assert plain.ask(CHAT, messages=say("x"), **limits)["choices"][0]["message"]["content"] == "x"


def test_forced_acceptance_enforces_nothing(build_dir):
    with scripted.serve(build_dir, layout="xml", n_drafts=3, forced_acceptance_length=2.5) as forced:
        for options in [{"response_format": FORMAT}, {"thinking_token_budget": 5}]:
            assert "forces the acceptance" in refusal(forced, **options)["message"]
        assert forced.ask(CHAT, messages=say("x"), tools=TOOLS, parallel_tool_calls=False)["choices"]
