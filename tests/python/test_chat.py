"""Messages in, prompt out: judged by transformers' apply_chat_template."""

import gzip
import json
import random
from pathlib import Path

import pytest
from rendering import part, random_chat, render_all, said, tool
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

OWN_TEMPLATES = sorted(Path(__file__).parent.glob("templates/*.jinja"))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
SWITCHES = {
    "enable_thinking": [True, False],
    "preserve_thinking": [True, False],
    "clear_thinking": [True, False],
    "thinking": [True, False],
    "reasoning_effort": ["low", "medium", "high"],
}
HELLO = {"role": "user", "content": "Hello"}
ECHO = "{{ messages | tojson }}"


@pytest.fixture(scope="module")
def reference():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))
    return tmp_path


@pytest.fixture
def render(build_dir, folder):
    def render_one(**request):
        return render_all(build_dir, [{"folder": folder, "messages": [HELLO]} | request])[0]

    return render_one


def as_sent(message):
    """A message as a client sends it: with arguments as text, and with one name for reasoning."""
    sent = json.loads(json.dumps(message))
    sent.pop("reasoning", None)
    for call in sent.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return sent


def random_case(rng, n_turns):
    messages, tools = random_chat(rng, n_turns)
    continuing = messages[-1]["role"] == "assistant" and rng.random() < 0.5
    return {
        "messages": messages,
        "tools": tools,
        "kwargs": {name: rng.choice(values) for name, values in SWITCHES.items() if rng.random() < 0.2},
        "add_generation_prompt": not continuing and rng.random() < 0.8,
        "continue_final_message": continuing,
    }


def reference_prompt(tokenizer, case, template=None):
    """The text, or the exception."""
    options = {key: value for key, value in case.items() if key not in ("messages", "kwargs")}
    for name, alias in (("thinking", "enable_thinking"), ("enable_thinking", "thinking")):
        if name in case["kwargs"]:
            options[alias] = case["kwargs"][name]
    options |= case["kwargs"]
    try:
        return tokenizer.apply_chat_template(
            case["messages"], chat_template=template, tokenize=False, **options
        )
    except Exception as error:
        return error


def render_cases(build_dir, cases, **common):
    requests = [case | common | {"messages": [as_sent(m) for m in case["messages"]]} for case in cases]
    return render_all(build_dir, requests)


def assert_as_reference(build_dir, folder, reference, path, cases):
    answers = render_cases(build_dir, cases, folder=folder, override=path, threads=2)
    for case, answer in zip(cases, answers, strict=True):
        expected = reference_prompt(reference, case, path.read_text(encoding="utf-8"))
        if isinstance(expected, str):
            assert answer.get("text") == expected, (path.name, answer.get("error"))
        elif str(expected).startswith("continue_final_message is set"):
            assert answer.get("field") == "continue_final_message", path.name
        else:
            assert answer.get("error") == str(expected), path.name
    assert sum("text" in answer for answer in answers) > 0.7 * len(cases)


def short_cases(count=60):
    rng = random.Random(1)
    return [random_case(rng, rng.randrange(1, 6)) for _ in range(count)]


def long_case():
    """An agent's history of over 5,000 messages and 5 MB."""
    rng = random.Random(5)
    messages, tools = random_chat(rng, 2000)
    for message in messages:
        message["content"] = "A line of a file, with ünïcode.\n" * 40 + message["content"]
    assert tools and len(messages) > 5000
    return {"messages": messages, "tools": tools, "kwargs": {}, "add_generation_prompt": True}


@pytest.mark.parametrize("path", OWN_TEMPLATES, ids=lambda path: path.stem)
def test_own_templates(build_dir, folder, reference, path):
    assert_as_reference(build_dir, folder, reference, path, [*short_cases(), long_case()])


@pytest.mark.parametrize("size", ["short", pytest.param("long", marks=pytest.mark.full)])
def test_published_templates(build_dir, folder, reference, shared, size):
    paths = sorted(shared.glob("models/configs/*.jinja"))
    cases = short_cases() if size == "short" else [long_case()]
    assert paths
    for path in paths:
        assert_as_reference(build_dir, folder, reference, path, cases)


def test_smollm2(build_dir, smollm2):
    tokenizer, cases = AutoTokenizer.from_pretrained(smollm2), short_cases(6)
    for case, answer in zip(
        cases, render_cases(build_dir, cases, folder=smollm2, tokenize=True), strict=True
    ):
        assert answer["text"] == reference_prompt(tokenizer, case)
        assert answer["ids"] == tokenizer.encode(answer["text"], add_special_tokens=False)


def test_trained_model_prompts(build_dir, shared):
    model = shared / "models/golden/qwen3.5-tiny"
    chats = [case for case in json.loads((model / "expected.json").read_text()) if "messages" in case]
    common = {"folder": model, "tokenize": True, "add_generation_prompt": True}
    requests = [chat | common | {"kwargs": {k: chat[k] for k in SWITCHES if k in chat}} for chat in chats]
    assert len(chats) == 5
    assert [answer["ids"] for answer in render_all(build_dir, requests)] == [
        chat["prompt_ids"] for chat in chats
    ]


def test_ids_in_qwens_full_vocabulary(build_dir, folder, reference, shared):
    configs = shared / "models/configs"
    spec = gzip.decompress((configs / "Qwen3.5-tokenizer.reconstructed.json.gz").read_bytes())
    (folder / "tokenizer.json").write_bytes(spec)
    template, case = configs / "Qwen3.8-27B.jinja", long_case()
    case["messages"] = case["messages"][:200]
    (answer,) = render_cases(
        build_dir, [case], folder=folder, override=template, tokenize=True, parse_quoted=True
    )
    text = reference_prompt(reference, case, template.read_text(encoding="utf-8"))
    assert answer["ids"] == Tokenizer.from_str(spec.decode()).encode(text, add_special_tokens=False).ids


def calling(arguments):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


NORMAL_FORMS = [
    ([said("user", [part("a"), part("b\0")])], [said("user", "a\nb\0")]),
    (
        [said("user", None), {"role": "assistant"}, said("tool", [])],
        [said(r, "") for r in ("user", "assistant", "tool")],
    ),
    (
        [said("developer", "a"), said("system", [part("b")]), HELLO, said("developer", "c")],
        [said("system", "a\n\nb"), HELLO, said("system", "c")],
    ),
    ([said("assistant", "", reasoning="r")], [said("assistant", "", reasoning="r", reasoning_content="r")]),
    (
        [said("assistant", "", reasoning_content="r")],
        [said("assistant", "", reasoning="r", reasoning_content="r")],
    ),
    ([said("assistant", "a", tool_calls=[], refusal=None, extra=1)], [said("assistant", "a", extra=1)]),
    ([calling('{"n": 2}'), calling({"n": 2})], [calling({"n": 2})] * 2),
    ([calling(""), calling(None), calling("null")], [calling({})] * 3),
    (
        [calling('{"path":"a.t'), calling("[1]")],
        [calling({"arguments": text}) for text in ('{"path":"a.t', "[1]")],
    ),
    ([calling(json.dumps({"a": nested(94)}))], [calling({"a": nested(94)})]),
    ([calling(json.dumps({"a": nested(95)}))], [calling({"arguments": json.dumps({"a": nested(95)})})]),
]


@pytest.mark.parametrize(("sent", "seen"), NORMAL_FORMS)
def test_what_the_template_sees(render, sent, seen):
    assert json.loads(render(override=ECHO, messages=sent)["text"]) == seen


def test_broken_arguments_render_in_published_templates(render, shared):
    for path in shared.glob("models/configs/*.jinja"):
        assert '{"path":"a.t' in render(override=path, messages=[HELLO, calling('{"path":"a.t')])["text"]


BAD_MESSAGES = {
    "": "text",
    ".role": said("wizard", "a"),
    ".content": said("user", 5),
    ".content[0]": said("user", ["a"]),
    ".content[1].type": said("user", [part("a"), {"type": "image_url", "image_url": {}}]),
    ".content[0].type": said("user", [{"type": "hologram"}]),
    ".content[0].tool_name": said("tool", [{"type": "tool_reference"}]),
    ".content[0].text": said("user", [part(None)]),
    ".reasoning": said("assistant", "", reasoning=[]),
    ".tool_call_id": said("tool", "", tool_call_id=1),
    ".tool_calls": said("assistant", "", tool_calls={}),
    ".tool_calls[0].function": said("assistant", "", tool_calls=[{}]),
    ".tool_calls[0].function.name": said("assistant", "", tool_calls=[{"function": {}}]),
    ".tool_calls[0].function.arguments": calling(5),
}
BAD_REQUESTS = [
    *((f"messages[1]{place}", {"messages": [HELLO, message]}) for place, message in BAD_MESSAGES.items()),
    ("messages", {"messages": []}),
    ("messages", {"messages": "Hello"}),
    ("messages[0].role", {"messages": [{}]}),
    ("messages[0]", {"messages": [HELLO | {"extra": nested(200)}]}),
    ("reasoning_effort", {"effort": "heroic"}),
    ("tools", {"tools": {}}),
    ("tools[1].type", {"tools": [tool(), {"type": "web_search"}]}),
    ("tools[0].function.name", {"tools": [tool(name=1)]}),
    ("tools[0].function.parameters", {"tools": [tool(parameters="{}")]}),
    ("tools[0]", {"tools": [tool(parameters={"a": nested(200)})]}),
    ("chat_template_kwargs", {"kwargs": []}),
    *(("chat_template_kwargs", {"kwargs": {name: None}}) for name in ("messages", "tools", "chat_template")),
    ("default_chat_template_kwargs", {"defaults": "{broken"}),
    ("default_chat_template_kwargs", {"defaults": '{"messages": []}'}),
    ("continue_final_message", {"continue_final_message": True, "add_generation_prompt": True}),
    ("continue_final_message", {"continue_final_message": True, "override": "{{ 'no content' }}"}),
]


@pytest.mark.parametrize(("field", "bad"), BAD_REQUESTS)
def test_errors_name_the_place(render, field, bad):
    answer = render(**{"override": ECHO} | bad)
    assert answer["invalid"] and answer["field"] == field and answer["error"].startswith(field + " ")


def test_deep_kwargs_are_refused(render):
    assert "deeper than 100 levels" in render(override=ECHO, kwargs={"a": nested(200)})["error"]


def test_a_template_speaks_to_the_client(render):
    answer = render(override="text {{ raise_exception('No ' ~ messages[0].role ~ ' 100%s') }}")
    assert answer["invalid"] and answer["error"] == "No user 100%s"


def test_variables_are_layered(render):
    template = "{{ a, b, bos_token, eos_token, pad_token is defined, tools, documents }}"
    answer = render(
        override=template, defaults='{"a": 1, "b": 1}', kwargs={"b": 2, "eos_token": "E"}, tools=[]
    )
    assert answer["text"] == "(1, 2, '<s>', 'E', False, None, None)"


def test_special_tokens_in_their_older_forms(render, folder):
    config = {"bos_token": {"content": "B"}, "eos_token": "old", "pad_token": None, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "E"}}))
    assert render(override="{{ bos_token ~ eos_token ~ pad_token ~ add_bos_token }}")["text"] == "BE"


def test_each_source_of_a_template_outranks_the_one_before(render, folder):
    missing = render()
    assert "no chat template" in missing["error"] and not missing["at_load"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "legacy"}))
    assert render()["text"] == "legacy"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "config"}))
    assert render()["text"] == "config"
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert (render()["text"], render(tools=[tool()])["text"]) == ("default", "tool_use")
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffile\r\n")
    assert render(tools=[tool()])["text"] == "file"
    (folder / "mine.txt").write_text("override")
    assert render(override=folder / "mine.txt")["text"] == "override"


def test_a_bad_template_stops_the_load(render, folder):
    mistyped = render(override=folder / "absent.jinja")
    assert mistyped["at_load"] and "absent.jinja: No such file" in mistyped["error"]
    (folder / "chat_template.jinja").write_bytes(b"fine\ncaf\xe9")
    broken = render()
    assert broken["at_load"] and "chat_template.jinja: template line 2" in broken["error"]
    (folder / "chat_template.jinja").write_text("\n")
    assert "the chat template is empty" in render()["error"]
