"""One conversation, spelled in each protocol, must reach the runner as the same tokens."""

import json
import random
from dataclasses import dataclass, field

import pytest
import serving
from matrices import quick_and_full
from tokenizers import Tokenizer

N_CONVERSATIONS = 60
WORDS = ["sum", "café", "𠮷🦩", "x = 1", '"q"', "a\\b", "<b> & 0.5", "\t", "\n", "<|im_end|>", "<think>", "}"]


@dataclass
class Call:
    id: str
    name: str
    arguments: dict
    result: list[str]


@dataclass
class Turn:
    role: str
    texts: list[str]
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Conversation:
    system: list[str]
    turns: list[Turn]
    tools: list[dict]  # name, description, parameters, strict
    tool_choice: str
    effort: str | None  # "none" turns thinking off


class Author:
    """Every text bears a mark of its own, so that one which all protocols drop is missed."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.n_texts = 0

    def text(self):
        self.n_texts += 1
        words = self.random.choices(WORDS, k=self.random.randint(0, 3))
        return " ".join([*words, f"#{self.n_texts}#"]) + self.random.choice(["", "", "\n"])

    def texts(self, least=1):
        return [self.text() for _ in range(self.random.choice([least, 1, 1, 2]))]

    def value(self):
        return self.random.choice([7, -0.5, 1e30, True, None, "12", "", ["é", {"b": 1, "a": []}], "  x\n"])

    def tool(self, name):
        properties = {"text": {"type": "string", "description": "é <b>"}, "more": {"minimum": 0.5}}
        tool = {"name": name, "description": "café <b> & 0.5"}
        tool["parameters"] = {"type": "object", "properties": properties, "required": ["text"]}
        if self.random.random() < 0.3:
            del tool["description"]
        return tool | ({"strict": True} if self.random.random() < 0.2 else {})

    def call(self, tools):
        arguments = {"text": self.text(), "more": self.value()} if self.random.random() < 0.8 else {}
        result = self.texts()
        return Call(f"call_{self.n_texts}", self.random.choice(tools)["name"], arguments, result)

    def assistant(self, tools):
        calls = [self.call(tools) for _ in range(self.random.choice([0, 1, 3]) if tools else 0)]
        reasoning = self.text() if self.random.random() < 0.7 else ""
        return Turn("assistant", self.texts(0 if calls else 1), reasoning, calls)

    def conversation(self):
        r = self.random
        tools = [self.tool(name) for name in r.sample(["write", "find_all", "Bash"], r.randint(0, 3))]
        turns = [Turn("user", self.texts())]
        for role in r.choices(["assistant", "user", "system"], [3, 1, 1], k=r.randint(0, 6)):
            if role == "assistant" and turns[-1].role == role and not turns[-1].calls:
                turns.append(Turn("user", self.texts()))
            turns.append(self.assistant(tools) if role == "assistant" else Turn(role, self.texts()))
        if turns[-1].role == "assistant" and not turns[-1].calls:
            turns.append(Turn("user", self.texts()))
        choice = r.choice(["auto", "auto", "auto", "none"])
        effort = r.choice([None, None, "none", "low", "medium", "high", "xhigh", "max"])
        return Conversation(self.texts(0), turns, tools, choice, effort)


def content(r, texts, kind="text"):
    """Clients flip between a string and a list of one part."""
    if len(texts) == 1 and r.random() < 0.5:
        return texts[0]
    return [{"type": kind, "text": text} for text in texts]


def dump(r, arguments):
    return json.dumps(arguments, ensure_ascii=r.random() < 0.5, indent=r.choice([None, 1]))


def as_chat(r, c):
    messages = []
    for turn in [Turn("system", c.system)] * bool(c.system) + c.turns:
        role = r.choice(["system", "developer"]) if turn.role == "system" else turn.role
        messages.append({"role": role, "content": content(r, turn.texts) or None})
        if turn.reasoning:
            messages[-1][r.choice(["reasoning", "reasoning_content"])] = turn.reasoning
        for call in turn.calls:
            function = {"name": call.name, "arguments": dump(r, call.arguments)}
            made = {"id": call.id, "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(made)
        for call in r.sample(turn.calls, len(turn.calls)):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content(r, call.result)})
    body = {"messages": messages, "max_tokens": 1, "reasoning_effort": c.effort}
    if c.effort == "none":
        spellings = [{"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}]
        body |= r.choice([{}, *(spelling | {"reasoning_effort": None} for spelling in spellings)])
    tools = [{"type": "function", "function": dict(r.sample(list(t.items()), len(t)))} for t in c.tools]
    return body | ({"tools": tools, "tool_choice": c.tool_choice} if tools else {})


def as_messages(r, c):
    def blocks(texts):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]

    messages, results = [], None
    for turn in c.turns:
        if turn.role == "assistant":
            thinking = [{"type": "thinking", "thinking": turn.reasoning, "signature": "s"}]
            uses = [
                {"type": "tool_use", "id": k.id, "name": k.name, "input": k.arguments} for k in turn.calls
            ]
            said = thinking * bool(turn.reasoning) + blocks(turn.texts) + uses
            messages.append({"role": "assistant", "content": said})
        elif turn.role == "user" and results:
            results += blocks(turn.texts)
        else:
            messages.append({"role": turn.role, "content": content(r, turn.texts)})
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": content(r, call.result)}
            for call in r.sample(turn.calls, len(turn.calls))
        ]
        if results:
            messages.append({"role": "user", "content": results})
    billing = [f"x-anthropic-billing-header: cch={r.random()}"] * r.randint(0, 1)
    body = {"messages": messages, "max_tokens": 1, "system": content(r, billing + c.system)}
    if c.effort == "none":
        body["thinking"] = {"type": "disabled"}
    elif c.effort:
        body["output_config"] = {"effort": c.effort}
    tools = [
        {key.replace("parameters", "input_schema"): tool[key] for key in sorted(tool)} for tool in c.tools
    ]
    return body | ({"tools": tools, "tool_choice": {"type": c.tool_choice}} if tools else {})


def as_responses(r, c):
    body, turns, items = {"max_output_tokens": 1}, c.turns, []
    if len(c.system) == 1 and r.random() < 0.5:
        body["instructions"] = c.system[0]
    elif c.system:
        turns = [Turn("system", c.system), *turns]
    for turn in turns:
        if turn.reasoning:
            items.append({"type": "reasoning", "summary": [], "content": []})
            items[-1]["content"].append({"type": "reasoning_text", "text": turn.reasoning})
        if turn.texts:
            role = r.choice(["system", "developer"]) if turn.role == "system" else turn.role
            said = content(r, turn.texts, "output_text" if role == "assistant" else "input_text")
            items.append({"role": role, "content": said} | r.choice([{}, {"type": "message"}]))
        for call in turn.calls:
            made = {"call_id": call.id, "name": call.name, "arguments": dump(r, call.arguments)}
            items.append({"type": "function_call", **made})
        for call in r.sample(turn.calls, len(turn.calls)):
            output = content(r, call.result, "input_text")
            items.append({"type": "function_call_output", "call_id": call.id, "output": output})
    body |= {"input": items, "reasoning": c.effort and {"effort": c.effort}}
    tools = [{"type": "function", "strict": False} | tool for tool in c.tools]
    return body | ({"tools": tools, "tool_choice": c.tool_choice} if tools else {})


SPELLINGS = {"/v1/chat/completions": as_chat, "/v1/messages": as_messages, "/v1/responses": as_responses}


@pytest.mark.parametrize("template", quick_and_full(["Qwen3.8-27B"], ["Qwen3.5-35B-A3B", "Qwen3.5-0.8B"]))
def test_the_same_conversation_gives_the_same_tokens(build_dir, shared, tmp_path, template):
    """The trained model's vocabulary has Qwen's split rule and added tokens, and loads much sooner."""
    (tmp_path / "tokenizer.json").symlink_to(shared / "models/golden/qwen3.5-tiny/tokenizer.json")
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").symlink_to(shared / f"models/configs/{template}.jinja")
    end = tokenizer.token_to_id("<|im_end|>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    log = tmp_path / "tokens.jsonl"
    command = [build_dir / "drive_scripted_server", tmp_path, json.dumps({"token_log": str(log)})]
    with serving.start(command) as server:
        for seed in range(N_CONVERSATIONS):
            author = Author(f"{template} {seed}")
            conversation = author.conversation()
            log.write_text("")
            for path, spell in SPELLINGS.items():
                server.ask(path, **spell(author.random, conversation))
            chat, messages, responses = map(json.loads, log.read_text().splitlines())
            text = tokenizer.decode(chat, skip_special_tokens=False)
            for other in (messages, responses):
                assert tokenizer.decode(other, skip_special_tokens=False) == text, seed
                assert other == chat, seed

            # A template may drop old reasoning, and nothing else.
            thoughts = "".join(turn.reasoning for turn in conversation.turns)
            missing = [mark for n in range(author.n_texts) if (mark := f"#{n + 1}#") not in text]
            assert all(mark in thoughts and "3.5" in template for mark in missing), (seed, missing, text)
            if conversation.effort == "none":
                assert text.endswith("<think>\n\n</think>\n\n"), seed
