"""The soak's seeded requests, and what their replies say whichever way they were sent."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]

WORDS = ["the", "of", "cache", "page", "token", "def", "return", "42", "café", "(x)", "if", "not", "\n"]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"enum": WORDS[:4]}},
    "required": ["ok", "word"],
}
N_STARTS = 6
WITH_IDS = {"return_token_ids": True}


class Case(NamedTuple):
    path: str
    body: Json


class Answer(NamedTuple):
    text: str  # with its reasoning
    n_tokens: int
    logprobs: tuple[float, ...] = ()
    ids: tuple[int, ...] = ()  # the prompt's and its own, if it has log-probabilities


def draw_text(rng: random.Random, most_characters: int) -> str:
    return " ".join(rng.choices(WORDS, k=most_characters))[: rng.randint(1, most_characters)] + "."


def draw_case(rng: random.Random, system: str) -> Case:
    question, n_tokens = draw_text(rng, 100), rng.choice([1, 4, 8, 16, 32])
    turns = [{"role": "user", "content": question}]
    sampling = rng.choice([{"temperature": 0}, {"temperature": 1, "seed": rng.randrange(1000)}])
    completion = {"prompt": system + question, "max_tokens": n_tokens, "logprobs": 1, **WITH_IDS, **sampling}
    chat = {"messages": [{"role": "system", "content": system}, *turns], "max_tokens": n_tokens, **sampling}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    responses = {"instructions": system, "input": question, "max_output_tokens": max(n_tokens, 16)}
    messages = {"model": "m", "system": system, "messages": turns, "max_tokens": n_tokens, "temperature": 0}
    if rng.random() < 0.08:
        # It outgrows the room that admission leaves, so that others are preempted.
        long = {"prompt": question, "max_tokens": 260, "ignore_eos": True, "repetition_penalty": 1.1}
        return Case("/v1/completions", completion | long)
    return rng.choice(
        [
            Case("/v1/completions", completion),
            Case("/v1/chat/completions", chat | {"logprobs": True} | WITH_IDS),
            Case("/v1/chat/completions", chat | {"response_format": form}),
            Case("/v1/responses", responses | sampling),
            Case("/v1/messages", messages),
        ]
    )


def draw_cases(seed: int, n: int) -> list[Case]:
    """They share a few system prompts, so that the prefix cache has something to keep."""
    rng = random.Random(seed)
    starts = [draw_text(rng, 450) for _ in range(N_STARTS)]
    return [draw_case(rng, rng.choice(starts)) for _ in range(n)]


def join(parts: list[Json], *keys: str) -> str:
    return "".join(part.get(key) or "" for part in parts for key in keys)


def read_ids(events: list[Json]) -> tuple[int, ...]:
    parts = [part for event in events for part in (event, *event["choices"])]
    return tuple(i for key in ("prompt_token_ids", "token_ids") for p in parts for i in p.get(key) or [])


def read_completion(events: list[Json]) -> Answer:
    choices = [choice for event in events for choice in event["choices"]]
    scores = [value for c in choices for value in (c.get("logprobs") or {}).get("token_logprobs", [])]
    return Answer(
        join(choices, "text"), events[-1]["usage"]["completion_tokens"], tuple(scores), read_ids(events)
    )


def read_chat(events: list[Json]) -> Answer:
    choices = [choice for event in events for choice in event["choices"]]
    parts = [choice.get("message") or choice["delta"] for choice in choices]
    scores = [item["logprob"] for c in choices for item in (c.get("logprobs") or {}).get("content") or []]
    text = join(parts, "reasoning_content", "content")
    return Answer(text, events[-1]["usage"]["completion_tokens"], tuple(scores), read_ids(events))


def read_response(events: list[Json]) -> Answer:
    whole = events[-1].get("response", events[-1])
    parts = [part for item in whole["output"] for part in item.get("content", [])]
    return Answer(join(parts, "text"), whole["usage"]["output_tokens"])


def read_message(events: list[Json]) -> Answer:
    parts = events[0].get("content") or [event["delta"] for event in events if "delta" in event]
    usage = [event["usage"] for event in events if "usage" in event][-1]
    return Answer(join(parts, "thinking", "text"), usage["output_tokens"])


READERS: dict[str, Callable[[list[Json]], Answer]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/responses": read_response,
    "/v1/messages": read_message,
}


def as_stream(case: Case) -> Json:
    usage = {"stream_options": {"include_usage": True}} if case.path.endswith("completions") else {}
    return case.body | {"stream": True} | usage


def read_answer(path: str, reply: bytes) -> Answer:
    if reply.startswith(b"{"):
        return READERS[path]([json.loads(reply)])
    lines = [line.removeprefix(b"data: ") for line in reply.split(b"\n") if line.startswith(b"data: {")]
    return READERS[path]([json.loads(line) for line in lines])
