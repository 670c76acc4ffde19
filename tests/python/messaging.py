"""Talks to a server in Anthropic's protocol."""

import re

import anthropic
from scripted import strict_json
from serving import PLAIN_HTTP

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

WRITE = {
    "name": "write",
    "description": "Writes a file: café <b> & 0.5",
    "input_schema": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "text": {"type": "string"}, "mode": {"type": "integer"}},
        "required": ["path"],
    },
}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
TOOLS = [WRITE, CLOCK]


def client_of(server, **key):
    """The official client. It is strict here: a reply that departs from its types is an error."""
    return anthropic.Anthropic(
        base_url=server.url,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(**PLAIN_HTTP),
        _strict_response_validation=True,
        **(key or {"api_key": "unused"}),
    )


def ask(client, stream, **request):
    """The whole message, by either road."""
    request = {"model": "claude-anything", "max_tokens": 1000} | request
    if not stream:
        return client.messages.create(**request)
    with client.messages.stream(**request) as events:
        return events.get_final_message()


def blocks_of(message):
    """A tuple for each block: its type, and what it says."""
    members = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    return [(b.type, *(getattr(b, member) for member in members[b.type])) for b in message.content]


def prompt_size(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def events_of(reply):
    """Checks a stream's framing, and gives the JSON of its events."""
    assert reply.status_code == 200, reply.text
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    *frames, rest = reply.content.split(b"\n\n")
    assert rest == b""
    pairs = [re.fullmatch(rb"event: (\w+)\ndata: (.*)", frame).groups() for frame in frames]
    events = [strict_json(data) for _, data in pairs]
    assert [event["type"] for event in events] == [name.decode() for name, _ in pairs]
    return events


def error_of(reply, status):
    """(type, message) of a body that must have Anthropic's form."""
    body = strict_json(reply.content)
    assert (reply.status_code, body["type"], set(body["error"])) == (status, "error", {"type", "message"}), (
        body
    )
    return body["error"]["type"], body["error"]["message"]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def assistant(*content):
    return user(*content) | {"role": "assistant"}


def tool_use(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def tool_result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}
