"""How a reply's reasoning, text and calls reach an OpenAI chat client, in both call layouts."""

import json
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import scripted
from chatting import ask, ask_both_ways, tool
from scripted import CHAT, chunks_of, say

TOOLS = [tool("write", path="string", text="string"), tool("seek", line="integer", marks="array"), tool("ls")]
WRITE = ("write", {"path": "a.py", "text": 'print("𠮷🦩")\n\\ \t\u2028'})
SEEK = ("seek", {"line": 7, "marks": [1, {"a": None}]})


def ids_of(text):
    return scripted.QWEN_LIKE_TOKENIZER.encode(text, add_special_tokens=False).ids


@pytest.fixture(
    scope="module",
    params=[
        ("xml", 0),
        ("json", 7),
        *(pytest.param(case, marks=pytest.mark.full) for case in [("xml", 7), ("json", 0)]),
    ],
    ids=str,
)
def model(build_dir, request):
    """Without drafts an event holds one byte or marker. With seven, it holds up to eight."""
    layout, n_drafts = request.param
    with ExitStack() as stack:
        server = stack.enter_context(scripted.serve(build_dir, layout=layout, n_drafts=n_drafts))
        client = stack.enter_context(server.client())
        yield SimpleNamespace(
            server=server,
            client=client,
            text=partial(scripted.reply_text, layout=layout),
            call=partial(scripted.call_text, layout=layout),
            says=lambda text, tools=TOOLS, **options: ask_both_ways(
                client, say(text), tools=tools, **options
            ),
        )


def deltas_of(model, text, **options):
    request = {"messages": say(text), "tools": TOOLS, "stream": True, **options}
    return [chunk["choices"][0]["delta"] for chunk in chunks_of(model.server.post(CHAT, request))]


def test_one_step_crosses_several_boundaries(model):
    reply = model.says(model.text("Think.", "Look: 1 < 2.", [WRITE, SEEK, ("ls", {})]))
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Think.", "Look: 1 < 2.", "tool_calls")
    assert reply.parsed_calls == [WRITE, SEEK, ("ls", {})]


def test_long_values_stream_as_they_grow(model):
    arguments = {"path": "a", "text": "0123456789" * 40}
    deltas = deltas_of(model, model.text("", "", [("write", arguments), SEEK]))
    first, *rest = [call for delta in deltas for call in delta.get("tool_calls", []) if call["index"] == 0]
    assert (first["type"], first["function"]["name"], first["id"][:5]) == ("function", "write", "call_")
    assert all(set(call) == {"index", "function"} and set(call["function"]) == {"arguments"} for call in rest)
    pieces = [call["function"]["arguments"] for call in [first, *rest]]
    assert json.loads("".join(pieces)) == arguments
    assert max(map(len, pieces)) < 40


def test_the_role_goes_with_the_first_token_of_the_reasoning(model):
    first, *rest = deltas_of(model, model.text("Hm", "x"))
    assert first == {"role": "assistant", "reasoning_content": "H", "reasoning": "H", "content": None}
    assert not any("role" in delta for delta in rest)


def test_a_message_of_only_calls_has_no_content(model):
    (choice,) = model.server.ask(CHAT, messages=say(model.text("", "", [SEEK])), tools=TOOLS)["choices"]
    assert set(choice["message"]) == {"role", "tool_calls", "content"}
    assert choice["message"]["content"] is None
    assert set(choice["message"]["tool_calls"][0]) == {"id", "type", "function"}


def test_each_choice_numbers_its_own_calls(model):
    request = {"messages": say(model.text("", "", [SEEK, SEEK])), "tools": TOOLS, "n": 2, "stream": True}
    choices = [chunk["choices"][0] for chunk in chunks_of(model.server.post(CHAT, request))]
    begun = {
        call["id"]: (choice["index"], call["index"])
        for choice in choices
        for call in choice["delta"].get("tool_calls", [])
        if "id" in call
    }
    assert sorted(begun.values()) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_cut_off_call_is_not_called_complete(model):
    text = model.text("Hm.", "", [SEEK, ("write", {"path": "a.py", "text": "abc$def"})])
    reply = model.says(text, max_tokens=len(ids_of(text[: text.index("$")])))
    assert (reply.finish_reason, reply.content) == ("length", None)
    assert [name for name, _ in reply.calls] == ["seek", "write"]
    assert reply.calls[1][1].endswith('"abc'), "closing the JSON would let a client run half a call"


def test_a_reply_that_ends_inside_a_value_is_cut_off_too(model):
    reply = model.says(model.text("", "", [WRITE]).partition("(")[0])
    assert (reply.calls, reply.finish_reason) == ([("write", '{"path": "a.py", "text": "print')], "length")


@pytest.mark.parametrize("place", [".py", "$"], ids=["in a value", "between values"])
def test_a_clients_stop_token_completes_no_call(model, place):
    text = model.text("", "", [WRITE]).replace("<parameter=text", "$").replace('"text', "$")
    reply = model.says(text.replace(place, "$"), stop_token_ids=ids_of("$"))
    assert ([name for name, _ in reply.calls], reply.finish_reason) == (["write"], "length")


def test_the_model_omits_a_closing_marker(model):
    reply = model.says("Still thinking.\n" + model.call(*SEEK))
    assert (reply.reasoning, reply.content, reply.parsed_calls) == ("Still thinking.", None, [SEEK])
    reply = model.says(model.text("Hm.", "", [SEEK]).removesuffix("\n</tool_call>"))
    assert (reply.content, reply.parsed_calls, reply.finish_reason) == (None, [SEEK], "tool_calls")


@pytest.mark.parametrize("value", ["    x = 1\n", "\n\n", "", "007", "null", '{"a": 1}'])
def test_string_arguments_are_not_trimmed(model, value):
    call = ("write", {"path": " a ", "text": value})
    assert model.says(model.text("", "", [call])).parsed_calls == [call]


def test_imperfect_call_markup_neither_leaks_nor_is_swallowed(model):
    bare = scripted.call_text(*SEEK).removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
    if model.call(*SEEK).startswith("<tool_call>\n<function"):
        reply = model.says(model.text("Hm.", bare))
        assert (reply.content, reply.parsed_calls) == (None, [SEEK])
    reply = model.says(model.text("Hm.", "<tool_call>\nno call at all\n</tool_call>"))
    assert "no call at all" in reply.content
    assert (reply.calls, reply.finish_reason) == ([], "stop")


def test_a_limit_of_one_call_ends_the_reply_one_token_after_it(model):
    """That token is the model's end, or the first of what is dropped."""
    first = model.text("Hm.", "So.", [WRITE])
    for rest in ["", "\n" + model.call(*SEEK), " and more"]:
        reply = model.says(first + rest, parallel_tool_calls=False)
        assert (reply.content, reply.parsed_calls, reply.finish_reason) == ("So.", [WRITE], "tool_calls")
        assert reply.usage.completion_tokens == len(ids_of(first)) + 1


def test_a_quoted_call_does_not_count_toward_the_limit(model):
    quoting = ("write", {"path": "a.md", "text": model.call(*SEEK) + "\nis a call."})
    thought = f"Not {model.call('other', {})} but write."
    reply = model.says(model.text(thought, "", [quoting, SEEK]), parallel_tool_calls=False)
    assert (reply.reasoning, reply.parsed_calls, reply.finish_reason) == (thought, [quoting], "tool_calls")


def test_a_limit_of_one_call_goes_with_the_length_options(model):
    limited = partial(model.says, parallel_tool_calls=False, max_tokens=400)
    assert limited(model.text("", "No call."), ignore_eos=True).usage.completion_tokens == 400
    reply = limited(model.text("", "", [SEEK] * 3), min_tokens=200)
    assert (reply.parsed_calls, reply.usage.completion_tokens) == ([SEEK], 201)


def test_without_tools_nothing_is_a_call(model):
    markup = model.call(*SEEK)
    for options in [{"tools": None}, {"tool_choice": "none"}]:
        reply = model.says(model.text("Hm.", markup), **options)
        assert (reply.content, reply.calls, reply.finish_reason) == (markup, [], "stop")


def test_a_stop_string_does_not_fire_inside_reasoning(model):
    reply = model.says(model.text("Total is 2 + 2.", "Tot up. Total: 4"), stop=["Total"])
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Total is 2 + 2.", "Tot up. ", "stop")
    call = ("write", {"path": "Total", "text": ""})
    assert model.says(model.text("", "", [call]), stop=["Total"]).parsed_calls == [call]


def test_a_character_is_not_split_between_events(model):
    """chunks_of decodes each event by itself."""
    deltas = deltas_of(model, model.text("𠮷🦩", "🦩𠮷", [WRITE]))
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "𠮷🦩"
    assert "".join(delta["content"] or "" for delta in deltas) == "🦩𠮷"


def test_reasoning_tokens_are_counted_even_when_hidden(model):
    text = model.text("abcde", "xyz")
    for options, shown in [
        ({}, "abcde"),
        ({"include_reasoning": False}, None),
        ({"reasoning": {"exclude": True}}, None),
    ]:
        reply = model.says(text, **options)
        assert (reply.reasoning, reply.content) == (shown, "xyz")
        assert reply.usage.completion_tokens == len(ids_of(text)) + 1
        assert reply.usage.completion_tokens_details.reasoning_tokens == len(ids_of("abcde\n</think>"))


def test_with_thinking_off_the_reply_is_all_answer(model):
    reply = ask(model.client, say("xyz"), enable_thinking=False)
    assert (reply.reasoning, reply.content) == (None, "xyz")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0
