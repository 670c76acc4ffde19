"""The real server over a runner that says what a prompt holds in [[...]]: see drivers/scripted_server.c."""

import json
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

import serving
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% if enable_thinking is defined %}thinking: {{ enable_thinking }}\n{% endif %}"
    "{% if reasoning_effort is defined %}effort: {{ reasoning_effort }}\n{% endif %}"
    "{% if mood is defined %}mood: {{ mood }}\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Ours, but with the markers and the habits of Qwen's: the reply starts inside its reasoning.
QWEN_LIKE_TEMPLATE = """\
{% set first = messages[0].content if messages[0].role == 'system' else '' %}
{% if tools or first or reasoning_effort is defined %}
<|im_start|>system
{% if reasoning_effort is defined %}
effort: {{ reasoning_effort }}
{% endif %}
{% for tool in tools or [] %}
{{ tool | tojson }}
{% endfor %}
{{ first }}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == 'system' %}
{{ '' if loop.first else raise_exception('System message must be at the beginning.') -}}
{% elif m.role == 'assistant' %}
<|im_start|>assistant
<think>
{{ m.reasoning_content | default('') | trim }}
</think>

{{ m.content | trim -}}
{% for call in m.tool_calls or [] %}
{{ '\\n' if not loop.first else '\\n\\n' if m.content | trim else '' }}<tool_call>
CALL_BODY
</tool_call>{% endfor %}<|im_end|>
{% elif m.role == 'tool' %}
<|im_start|>user
<tool_response>
{{ m.content }}
</tool_response><|im_end|>
{% else %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>
{% if enable_thinking is false %}

</think>

{% endif %}
{% endif %}
"""

CALL_BODIES = {
    "xml": """\
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>""",
    "json": '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}',
}


def make_tokenizer(special_tokens, markers=()):
    """A token for each byte, so that every character above ASCII is split, and a few longer ones."""
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("T", "o"), ("a", "l")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    made = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(special_tokens)
    made.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    begin = (special_tokens[0], made.token_to_id(special_tokens[0]))
    made.post_processor = processors.TemplateProcessing(single=f"{begin[0]} $A", special_tokens=[begin])
    return made


TOKENIZER = make_tokenizer(["<|begin|>", "<|turn|>", "<|end|>"])
QWEN_LIKE_TOKENIZER = make_tokenizer(
    ["<|begin|>", "<|im_start|>", "<|im_end|>"],
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
)
BEGIN = TOKENIZER.token_to_id("<|begin|>")
END = TOKENIZER.token_to_id("<|end|>")

# Options under which an endless reply takes hours, and is too slow to fill a socket that nobody reads.
SLOW = {"max_model_len": 1 << 20, "step_microseconds": 10000}
ABORTED = 'request_success_total{finished_reason="abort"}'


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def say(text):
    """The messages to which the reply is this text."""
    return [{"role": "user", "content": f"[[{text}]]"}]


def call_text(name, arguments, layout="xml"):
    """A call as a model of that layout writes it."""
    if layout == "json":
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    else:
        values = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        }
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        body = f"<function={name}>\n{parameters}</function>"
    return f"<tool_call>\n{body}\n</tool_call>"


def reply_text(reasoning=None, text="", calls=(), layout="xml"):
    """A Qwen-like reply. `calls` are (name, arguments). With thinking off, give no reasoning."""
    made = "\n".join(call_text(name, arguments, layout) for name, arguments in calls)
    answer = "\n\n".join(part for part in (text, made) if part)
    return answer if reasoning is None else f"{reasoning}\n</think>\n\n{answer}"


@contextmanager
def command(build_dir, layout=None, template=None, **options):
    """A layout, "xml" or "json", makes the model Qwen-like. `template` is the text of another template."""
    usual = QWEN_LIKE_TEMPLATE.replace("CALL_BODY", CALL_BODIES[layout]) if layout else TEMPLATE
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (QWEN_LIKE_TOKENIZER if layout else TOKENIZER).save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template or usual)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, "top_k": 20}))
        yield [build_dir / "drive_scripted_server", folder, json.dumps(options)]


@contextmanager
def serve(build_dir, exit_status=0, launcher=(), **options):
    with (
        command(build_dir, **options) as words,
        serving.start([*launcher, *words], exit_status=exit_status) as server,
    ):
        yield server


def strict_json(data):
    """Python's parser would take NaN and Infinity."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(data.decode("utf-8"), parse_constant=refuse)


def chunks_of(reply):
    """Checks a stream's framing, and gives the JSON of its events."""
    assert reply.status_code == 200, reply.text
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = reply.content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(event.startswith(b"data: ") for event in events)
    return [strict_json(event.removeprefix(b"data: ")) for event in events]


def raw_post(path, body, version="1.1", headers=""):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/{version}\r\nHost: test\r\n{headers}Content-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def connect(server, first_bytes=b""):
    connection = socket.create_connection((server.host, server.port), timeout=serving.PATIENCE_SECONDS)
    connection.sendall(first_bytes)
    return connection


def read_until(connection, marker=None, count=1):
    """Reads until the marker has come that often; without one, until the server closes."""
    data = bytearray()
    while marker is None or data.count(marker) < count:
        more = connection.recv(1 << 20)
        if not more:
            assert marker is None, f"the server closed after {data[-300:]}"
            break
        data += more
    return bytes(data)
