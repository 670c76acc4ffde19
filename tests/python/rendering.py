"""What the tests of templates and of chats share: the driver, the reference and seeded inputs."""

import copy
import json
import subprocess

from transformers.utils.chat_template_utils import _compile_jinja_template

TEXTS = [
    "",
    "Where is the lighthouse?",
    "  padded \t\n",
    "\u3000\xa0wide spaces\u2028\x1f\x85",
    "\u200bnot a space\ufeff",
    "Größe, déjà vu, İstanbul, ΟΔΟΣ",
    "今天天气很好。東京へ 안녕",
    "किताब น้ำ مرحبا e\u0301",
    "𠮷🦩 👩‍👩‍👧",
    'def f(x):\r\n\treturn {"a": x < 1 & 2}  # it\'s \\n\n',
    "{{ not a tag }} {% nor this %} 100%s {0}",
    "nul\0 bell\a del\x7f",
    "<think>\nponder\n</think>\n\nanswer",
    "<tool_response>\nquoted\n</tool_response>",
]
NUMBERS = [0, -7, 2**53 + 1, 0.1, 0.5, -2.0, 1e-7, 1e16, 123456.789]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def part(text):
    return {"type": "text", "text": text}


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


def render_all(build_dir, requests):
    """The answers of tests/drivers/render.c, which describes both forms."""
    lines = "".join(json.dumps(request, default=str) + "\n" for request in requests)
    done = subprocess.run(
        [build_dir / "drive_render"], input=lines.encode(), capture_output=True, timeout=300
    )
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0, f"request {len(answers)}: {done.stderr.decode(errors='replace')}"
    assert len(answers) == len(requests)
    return answers


def reference_text(template, variables):
    """What jinja2 renders in transformers' environment, or None if it fails in any way."""
    try:
        return _compile_jinja_template(template).render(**copy.deepcopy(variables))
    except Exception:
        return None


def random_text(rng, texts=TEXTS):
    return "".join(rng.choices(texts, k=rng.choice([1, 1, 2, 4])))


def random_json(rng, depth=2, texts=TEXTS):
    kind = rng.randrange(5 if depth else 3)
    if kind == 3:
        return [random_json(rng, depth - 1, texts) for _ in range(rng.randrange(3))]
    if kind == 4:
        return random_object(rng, depth - 1, texts)
    return [random_text(rng, texts), rng.choice(NUMBERS), rng.choice([True, False, None])][kind]


def random_object(rng, depth=2, texts=TEXTS):
    keys = rng.sample(["path", "Zeta", "items", "名前", "a b", "type", "n"], rng.randrange(4))
    return {key: random_json(rng, depth, texts) for key in keys}


def random_tool(rng, name, texts):
    properties = {
        "path": {"type": "string", "description": random_text(rng, texts)},
        "count": {"type": "number", "default": rng.choice(NUMBERS)},
        "modes": {"type": "array", "items": {"type": "string", "enum": ["r", "w"]}},
    }
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    function = {
        "name": name,
        "description": "café <b> & 0.5 " + random_text(rng, texts),
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


def random_answer(rng, tools, turn, texts):
    """An assistant's message, and the results of the calls in it."""
    answer = {"role": "assistant", "content": random_text(rng, texts)}
    if rng.random() < 0.5:
        answer["reasoning_content"] = answer["reasoning"] = random_text(rng, texts)
    calls, results = [], []
    for i in range(rng.choice([0, 1, 1, 3]) if tools else 0):
        function = {"name": rng.choice(tools)["function"]["name"], "arguments": random_object(rng, 2, texts)}
        calls.append({"id": f"id{turn:06}{i}", "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": random_text(rng, texts)})
    return [answer | {"tool_calls": calls} if calls else answer, *results]


def random_chat(rng, n_turns, texts=TEXTS):
    """Messages in the form that templates get, and tools or None."""
    tools = [random_tool(rng, name, texts) for name in ["read", "write", "run"][: rng.randrange(4)]] or None
    messages = [{"role": "system", "content": random_text(rng, texts)}] if rng.random() < 0.5 else []
    for turn in range(n_turns):
        if turn == 0 or messages[-1]["role"] != "tool" or rng.random() < 0.2:
            messages.append({"role": "user", "content": random_text(rng, texts)})
        if turn + 1 < n_turns or rng.random() < 0.5:
            messages += random_answer(rng, tools, turn, texts)
    return messages, tools
