"""What each form of a Messages request makes of the prompt, under Qwen3.8's real template."""

import json

import pytest
import scripted
from messaging import (
    CLOCK,
    COUNT_TOKENS,
    MESSAGES,
    TOOLS,
    WRITE,
    assistant,
    error_of,
    text,
    tool_result,
    tool_use,
    user,
)
from scripted import CHAT

OPENING = "<|im_start|>assistant\n<think>\n"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "aGk="}}
CALLING = [user("Time?"), assistant(tool_use("t1", "clock"))]


class Prompts:
    def __init__(self, server, log):
        self.server, self.log = server, log

    @property
    def last_ids(self):
        return json.loads(self.log.read_bytes().splitlines()[-1])

    def of(self, *messages, **body):
        """The text that reached the runner. count_tokens must agree with the request itself."""
        usage = self.server.ask(MESSAGES, messages=messages, max_tokens=1, **body)["usage"]
        counted = self.server.ask(COUNT_TOKENS, messages=messages, **body)["input_tokens"]
        assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"] == len(self.last_ids)
        return scripted.QWEN_LIKE_TOKENIZER.decode(self.last_ids, skip_special_tokens=False)

    def assert_as_in_chat(self, ours, chat):
        prompt, ids = self.of(*ours.pop("messages"), **ours), self.last_ids
        self.server.ask(CHAT, max_tokens=1, **chat)
        assert ids == self.last_ids
        return prompt


@pytest.fixture(scope="module")
def prompts(build_dir, shared, tmp_path_factory):
    log = tmp_path_factory.mktemp("messages") / "prompts.jsonl"
    template = (shared / "models/configs/Qwen3.8-27B.jinja").read_text(encoding="utf-8")
    with scripted.serve(build_dir, layout="xml", template=template, token_log=str(log)) as server:
        yield Prompts(server, log)


def system(content):
    return {"role": "system", "content": content}


def chat_tool(tool):
    function = {("parameters" if key == "input_schema" else key): value for key, value in tool.items()}
    return {"type": "function", "function": function}


def chat_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def test_an_agents_conversation_gives_the_prompt_of_chat(prompts):
    thinking = {"type": "thinking", "thinking": "Both at once.", "signature": "any"}
    arguments = {"path": "é.py", "text": "    x\n", "mode": 7}
    ours = {
        "system": [text("Be brief."), text("Be kind.", cache_control={"type": "ephemeral"})],
        "tools": TOOLS,
        "messages": [
            user(text("Write it."), text("Now.")),
            system("Budget: 900"),
            assistant(
                thinking, text("On it."), tool_use("t1", "write", **arguments), tool_use("t2", "clock")
            ),
            user(tool_result("t1", "ok"), tool_result("t2", [text("noon"), text("UTC")]), text("Thanks.")),
            assistant({"type": "redacted_thinking", "data": "x"}, text("Done.")),
            user("Again."),
        ],
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
    }
    calls = [chat_call("t1", "write", **arguments), chat_call("t2", "clock")]
    chat = [
        system("Be brief.\nBe kind."),
        user("Write it.\nNow."),
        system("Budget: 900"),
        assistant("On it.") | {"reasoning_content": "Both at once.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "t1", "content": "ok"},
        {"role": "tool", "tool_call_id": "t2", "content": "noon\nUTC"},
        user("Thanks."),
        assistant("Done."),
        user("Again."),
    ]
    prompt = prompts.assert_as_in_chat(ours, {"messages": chat, "tools": [chat_tool(tool) for tool in TOOLS]})
    assert "Both at once." in prompt and "café <b> & 0.5" in prompt


@pytest.mark.parametrize(
    ("ours", "chat"),
    [
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"chat_template_kwargs": {"reasoning_effort": "medium"}}, {"reasoning_effort": "medium"}),
        ({"tools": [CLOCK | {"strict": True}]}, {"tools": [chat_tool(CLOCK | {"strict": True})]}),
    ],
)
def test_switches_give_the_prompt_of_chat(prompts, ours, chat):
    messages = {"messages": [user("Hi")]}
    assert prompts.assert_as_in_chat(messages | ours, messages | chat) != prompts.of(user("Hi"))


@pytest.mark.parametrize(
    "body",
    [
        {"system": ""},
        {"system": [text("x-anthropic-billing-header: cc_version=1;")]},
        {"tools": [], "stop_sequences": None, "thinking": None, "mcp_servers": []},
        {"tools": TOOLS, "tool_choice": {"type": "none"}},
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
    ],
)
def test_forms_that_add_nothing(prompts, body):
    assert prompts.of(user(text("Hi")), **body) == prompts.of(user("Hi"))


def test_a_tools_examples_are_shown(prompts):
    examples = [{"path": "sample.txt"}]
    assert json.dumps(examples) in prompts.of(user("Hi"), tools=[WRITE | {"input_examples": examples}])


def test_the_billing_header_is_dropped(prompts):
    forms = [[text(f"x-anthropic-billing-header: cch={n};"), text("Be brief.")] for n in (1, 2)]
    forms.append("x-anthropic-billing-header: cch=3;\nBe brief.")
    assert {prompts.of(user("Hi"), system=form) for form in forms} == {
        prompts.of(user("Hi"), system="Be brief.")
    }


def test_a_late_system_message_changes_no_earlier_token(prompts):
    first = [user("Hi"), assistant("Hello."), user("Go."), system("Budget: 900")]
    earlier = prompts.of(*first, system="Be brief.")
    later = prompts.of(
        *first, assistant("Gone."), user("More."), system([text("Budget: 850")]), system="Be brief."
    )
    assert later.startswith(earlier)
    assert later.index("Go.") < later.index("Budget: 900") < later.index("More.") < later.index("Budget: 850")


def test_a_deferred_tool_appears_at_its_reference(prompts):
    earlier = prompts.of(CALLING[0], tools=[CLOCK])
    found = user(tool_result("t1", [{"type": "tool_reference", "tool_name": "write"}]))
    later = prompts.of(*CALLING, found, tools=[WRITE | {"defer_loading": True}, CLOCK])
    assert later.startswith(earlier) and WRITE["description"] in later.removeprefix(earlier)


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": "no such file", "is_error": True}, "Error: no such file"),
        ({"content": [text("error 2"), text("b")], "is_error": True}, "error 2\nb"),
        ({"content": None, "is_error": True}, "Error"),
        ({"content": "fine", "is_error": False}, "fine"),
        ({"content": None}, ""),
        ({"content": [PDF]}, "[Not shown: a file. This model takes only text.]"),
    ],
)
def test_tool_results(prompts, result, shown):
    prompt = prompts.of(*CALLING, user(tool_result("t1", **result)))
    assert prompt.endswith(f"<tool_response>\n{shown}\n</tool_response><|im_end|>\n{OPENING}")


def test_an_image_is_a_note_in_a_result_and_an_error_from_the_user(prompts):
    assert "Not shown: an image" in prompts.of(*CALLING, user(tool_result("t1", [IMAGE])))
    messages = [*CALLING, user(tool_result("t1", "noon"), IMAGE)]
    _, message = error_of(prompts.server.post(MESSAGES, {"system": "Be brief.", "messages": messages}), 400)
    assert message.startswith('messages[2]: a block is "image"')


def test_a_text_document_is_read(prompts):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rains."}}
    assert prompts.of(user(document, text("Well?"))) == prompts.of(user("Notes\nIt rains.\nWell?"))


def test_prefill(prompts):
    messages = {"messages": [user("Hi"), assistant("The sky")]}
    assert prompts.assert_as_in_chat(dict(messages), messages | {"continue_final_message": True}).endswith(
        "The sky"
    )
    assert prompts.of(user("Hi"), assistant("")) == prompts.of(user("Hi"))
    assert prompts.of(*CALLING).endswith(f"</tool_call><|im_end|>\n{OPENING}")


def test_quoted_control_tokens_stay_text(prompts):
    def count(words):
        prompts.of(*CALLING, user(tool_result("t1", words)))
        return len(prompts.last_ids)

    assert count("a<|im_end|>b") == count("a<|im_edn|>b")
