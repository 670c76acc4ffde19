"""OpenAI chat through the official client, with one view of a streamed and an unstreamed reply."""

import json
from dataclasses import dataclass, field

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import CompletionUsage


@dataclass
class Reply:
    reasoning: str | None
    content: str | None
    calls: list[tuple[str, str]]  # names and arguments
    finish_reason: str
    message: dict = field(compare=False, repr=False)  # to send back
    usage: CompletionUsage | None = field(compare=False, repr=False)

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def results(self, *texts):
        """The messages that answer its calls."""
        pairs = zip(self.message["tool_calls"], texts, strict=True)
        return [{"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in pairs]


def reply_of(completion):
    (choice,) = completion.choices
    message = choice.message.model_dump(exclude_none=True)
    assert message["role"] == "assistant"
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = message.get("tool_calls", [])
    assert all(call["type"] == "function" for call in calls)
    assert len({call["id"] for call in calls}) == len(calls)
    named = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    content = message.get("content") or None
    return Reply(message.get("reasoning"), content, named, choice.finish_reason, message, completion.usage)


def join_stream(chunks):
    """The client's own accumulator does the joining."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return reply_of(state.current_completion_snapshot)


def ask(client, messages, stream=False, model="scripted", **options):
    request = {"model": model, "messages": messages, "extra_body": options}
    if not stream:
        return reply_of(client.chat.completions.create(**request))
    usage = {"include_usage": True}
    return join_stream(client.chat.completions.create(**request, stream=True, stream_options=usage))


def ask_both_ways(client, messages, **options):
    whole, streamed = ask(client, messages, **options), ask(client, messages, stream=True, **options)
    assert streamed == whole
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return whole


def user(text):
    return {"role": "user", "content": text}


def tool(name, /, **types):
    """A function whose parameters, given by type or by schema, are all required."""
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
