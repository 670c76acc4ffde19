"""Replies of /v1/messages, as the official client reads them."""

import json
import re

import pytest
import scripted
from matrices import quick_and_full
from messaging import (
    CLOCK,
    MESSAGES,
    TOOLS,
    WRITE,
    ask,
    assistant,
    blocks_of,
    client_of,
    events_of,
    prompt_size,
    tool_result,
    user,
)
from scripted import reply_text, say

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

EDIT = {"path": "𠮷🦩.py", "text": '    x = "1"\n', "mode": 420}
BUSY_REPLY = ("Two things.", "On it: 𠮷🦩", [("write", EDIT), ("clock", {})])
BUSY_BLOCKS = [
    ("thinking", "Two things."),
    ("text", "On it: 𠮷🦩"),
    ("tool_use", "write", EDIT),
    ("tool_use", "clock", {}),
]


@pytest.fixture(scope="module")
def server(build_dir):
    with scripted.serve(build_dir, layout="xml") as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as opened:
        yield opened


@pytest.fixture(scope="module")
def trained(serve_trained):
    with serve_trained() as started, client_of(started) as opened:
        yield opened


def ask_trained(client, stream, **request):
    return ask(client, stream, **{"max_tokens": 200, "extra_body": {"temperature": 0}} | request)


@both_ways
def test_a_plain_reply(client, stream):
    request = {"messages": say("hello"), "thinking": {"type": "disabled"}}
    message = ask(client, stream, **request)
    assert blocks_of(message) == [("text", "hello")]
    assert (message.model, message.stop_reason, message.stop_sequence) == (
        "claude-anything",
        "end_turn",
        None,
    )
    assert message.usage.output_tokens == len(scripted.ids_of("hello")) + 1
    assert prompt_size(message.usage) == client.messages.count_tokens(model="other", **request).input_tokens
    assert message.id != ask(client, stream, **request).id


@pytest.mark.parametrize(
    ("layout", "n_drafts"), quick_and_full([("xml", 0), ("json", 7)], [("xml", 7), ("json", 0)])
)
def test_a_tool_loop(build_dir, layout, n_drafts):
    """Without drafts a step gives one byte, and with them several."""
    rules = [
        ("Begin", reply_text(*BUSY_REPLY, layout=layout)),
        ("noon", reply_text("Once more.", "", [("clock", {})], layout=layout)),
        ("midnight", reply_text("Enough.", "Done.")),
    ]
    turns = [
        (BUSY_BLOCKS, "tool_use", ["written", "noon"]),
        ([("thinking", "Once more."), ("tool_use", "clock", {})], "tool_use", ["midnight"]),
        ([("thinking", "Enough."), ("text", "Done.")], "end_turn", []),
    ]
    with (
        scripted.serve(build_dir, layout=layout, n_drafts=n_drafts, rules=rules) as server,
        client_of(server) as client,
    ):
        ids = []
        for stream in (False, True):
            messages = [user("Begin")]
            for blocks, reason, results in turns:
                message = ask(client, stream, messages=messages, tools=TOOLS)
                assert (blocks_of(message), message.stop_reason) == (blocks, reason)
                assert message.content[0].signature
                calls = [block.id for block in message.content if block.type == "tool_use"]
                answers = [tool_result(*pair) for pair in zip(calls, results, strict=True)]
                messages += [assistant(*message.content), {"role": "user", "content": answers}]
                ids += calls
        assert len(set(ids)) == 6


def test_the_order_of_events(server):
    body = {"messages": say(reply_text(*BUSY_REPLY)), "tools": TOOLS, "stream": True}
    events = events_of(server.post(MESSAGES + "?beta=true", body))
    names = " ".join(event.get("delta", {}).get("type", event["type"]) for event in events)
    deltas = [
        "(thinking_delta )+signature_delta ",
        "(text_delta )+",
        "(input_json_delta ){10,}",
        "(input_json_delta )+",
    ]
    blocks = "".join(f"content_block_start {middle}content_block_stop " for middle in deltas)
    assert re.fullmatch(f"message_start {blocks}message_delta message_stop", names)
    indexes = [event["index"] for event in events if "index" in event]
    assert indexes == sorted(indexes) and set(indexes) == {0, 1, 2, 3}
    assert (events[0]["message"]["content"], events[0]["message"]["stop_reason"]) == ([], None)
    pieces = [e["delta"]["partial_json"] for e in events if e.get("index") == 2 and "delta" in e]
    assert json.loads("".join(pieces)) == EDIT


@both_ways
def test_a_cut_off_call_is_not_called_complete(client, stream):
    script = reply_text("Hm.", "", [("clock", {}), ("write", {"text": "x" * 300})])
    message = ask(client, stream, messages=say(script), tools=TOOLS, max_tokens=200)
    assert message.stop_reason == "max_tokens"
    assert blocks_of(message)[1:] == [("tool_use", "clock", {}), ("tool_use", "write", {})]


@both_ways
def test_a_call_that_opens_while_thinking_is_returned(client, stream):
    message = ask(client, stream, messages=say("Hm.\n" + scripted.call_text("clock", {})), tools=TOOLS)
    assert (blocks_of(message), message.stop_reason) == (
        [("thinking", "Hm."), ("tool_use", "clock", {})],
        "tool_use",
    )


@both_ways
def test_a_call_without_its_wrapper_is_recovered(client, stream):
    message = ask(
        client, stream, messages=say(reply_text("Hm.", "<function=clock>\n</function>")), tools=TOOLS
    )
    assert (blocks_of(message)[1:], message.stop_reason) == ([("tool_use", "clock", {})], "tool_use")


@both_ways
def test_stop_sequences_spare_the_reasoning(client, stream):
    script = reply_text("Total is 4.", "To sum up. Total: 4")
    message = ask(client, stream, messages=say(script), stop_sequences=["never", "Total"])
    assert blocks_of(message) == [("thinking", "Total is 4."), ("text", "To sum up. ")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Total")


@both_ways
def test_a_last_assistant_message_is_continued(client, stream):
    message = ask(client, stream, messages=[*say(" is blue"), assistant("The sky")])
    assert blocks_of(message) == [("text", " is blue")]


def test_max_tokens_is_clamped_to_the_context(client):
    message = ask(client, True, messages=say("go"), max_tokens=128000, extra_body={"ignore_eos": True})
    assert (prompt_size(message.usage) + message.usage.output_tokens, message.stop_reason) == (
        4096,
        "max_tokens",
    )


def test_sampling_reaches_the_runner(server):
    settings = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "seed": 3}
    body = server.ask(MESSAGES, messages=say("!sampling"), thinking={"type": "disabled"}, **settings)
    assert json.loads(body["content"][0]["text"]).items() >= settings.items()


@both_ways
def test_usage_sets_cache_reads_apart(client, stream):
    request = {"system": f"{stream} " + "x" * 1000, "messages": say("hi")}
    cold, warm = (ask(client, stream, **request).usage for _ in range(2))
    assert cold.cache_read_input_tokens == 0
    assert warm.input_tokens <= 64 and prompt_size(warm) == cold.input_tokens > 1000
    assert (
        ask(client, stream, **request, extra_body={"cache_salt": "other"}).usage.cache_read_input_tokens == 0
    )


def test_the_first_event_knows_the_cache_reads(server):
    body = {"system": "y" * 1000, "messages": say("hi"), "stream": True}
    server.post(MESSAGES, body)
    first, *_, last, _ = events_of(server.post(MESSAGES, body))
    assert (
        first["message"]["usage"]["cache_read_input_tokens"] == last["usage"]["cache_read_input_tokens"] > 0
    )


@pytest.mark.parametrize("stream", quick_and_full([True], [False]))
def test_the_trained_model_completes_a_tool_loop(trained, stream):
    messages = []
    for path in ("notes", "garden"):
        messages.append(user(f"Call write with path=[[{path}]] and mode=[[7]]"))
        message = ask_trained(trained, stream, messages=messages, tools=[WRITE])
        assert blocks_of(message)[-1] == ("tool_use", "write", {"path": path, "mode": 7})
        assert (message.content[0].type, message.stop_reason) == ("thinking", "tool_use")
        messages += [assistant(*message.content), user(tool_result(message.content[-1].id, f"saved {path}"))]
        message = ask_trained(trained, stream, messages=messages, tools=[WRITE])
        assert (blocks_of(message)[-1], message.stop_reason) == (
            ("text", f"The tool said: saved {path}"),
            "end_turn",
        )
        messages.append(assistant(*message.content))


def calls_made(client, words, **choice):
    message = ask_trained(
        client, True, messages=[user(words)], tools=TOOLS, thinking={"type": "disabled"}, tool_choice=choice
    )
    names = [block.name for block in message.content if block.type == "tool_use"]
    assert (message.stop_reason == "tool_use") == bool(names)
    return names


def test_tool_choice_binds_the_trained_model(trained):
    two_calls = "Call clock\nCall write with path=[[notes]]"
    assert calls_made(trained, two_calls, type="auto") == ["clock", "write"]
    assert calls_made(trained, two_calls, type="auto", disable_parallel_tool_use=True) == ["clock"]
    assert calls_made(trained, two_calls, type="none") == []
    assert calls_made(trained, "Good day.", type="auto") == []
    assert calls_made(trained, "Good day.", type="any") != []
    assert set(calls_made(trained, "Call write with path=[[notes]]", type="tool", name=CLOCK["name"])) == {
        "clock"
    }


def test_a_budget_ends_the_thinking(trained):
    def thought(**thinking):
        message = ask_trained(trained, False, messages=[user("Count from 7 to 12.")], thinking=thinking)
        assert message.content[-1].type == "text"
        return message.content[0].thinking

    free, bounded = thought(type="adaptive", display="omitted"), thought(type="enabled", budget_tokens=2)
    assert free.startswith(bounded) and len(bounded) < len(free)


@both_ways
def test_output_config_gives_the_answer_a_schema(trained, stream):
    schema = {
        "type": "object",
        "properties": {"title": {"enum": ["a", "b"]}},
        "required": ["title"],
        "additionalProperties": False,
    }
    config = {"format": {"type": "json_schema", "schema": schema}}
    message = ask_trained(trained, stream, messages=[user("Good day.")], tools=[], output_config=config)
    assert json.loads(message.content[-1].text) in ({"title": "a"}, {"title": "b"})
