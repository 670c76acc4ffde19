"""Checks structured output, forced calls and reasoning budgets on a server of the trained test model.

Usage: structured_checks.py URL. Each check returns what it found, in words, or raises CheckFailed.
"""

import argparse
import json
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jsonschema import Draft202012Validator
from structured_schemas import CASES, ENDLESS, Schema, between, record, several, text
from trained_checks import require

Body = dict[str, Any]

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
TOOLS = {
    "write": record("mode", path=text(20, 1), content=text(40), mode={"enum": ["new", "append"]}),
    "roll": record(sides=between("integer", 2, 20), labels=several(text(5), 2), loud={"type": "boolean"}),
}


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    require(len(dict(pairs)) == len(pairs), f"a key comes twice in {pairs}")
    return dict(pairs)


def require_valid(schema: Schema | bool, written: str) -> None:
    value = json.loads(written, object_pairs_hook=without_duplicates)
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    errors = [error.message for error in validator.iter_errors(value)]
    require(not errors, f"{written!r} is not valid: {errors}")


def chat(url: str, bodies: Sequence[Body]) -> list[Body]:
    def ask(body: Body) -> Body:
        data = json.dumps({"max_tokens": 1500} | body).encode()
        request = urllib.request.Request(
            f"{url}/v1/chat/completions", data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=600) as response:
            answer = json.load(response)
        return dict(answer["choices"][0], usage=answer["usage"])

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(ask, bodies))


def saying(words: str) -> Body:
    return {"messages": [{"role": "user", "content": words}]}


def ask_for(schema: Schema, example: Any) -> Body:
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return saying("Repeat this:\n" + json.dumps(example)) | {"response_format": wanted}


def answer_all(url: str, bodies: Sequence[Body]) -> list[str]:
    choices = chat(url, bodies)
    for body, choice in zip(bodies, choices, strict=True):
        require(choice["finish_reason"] == "stop", f"{body} did not end: {choice}")
        require_valid(body["response_format"]["json_schema"]["schema"], choice["message"]["content"])
    return [choice["message"]["content"] for choice in choices]


def check_schemas(url: str, n_turns: int = 5) -> str:
    """Mostly the model is told to repeat a value of another schema, so the masks must act.

    A model this small then often loops, so where a value may go on and on it gets a value that fits.
    """
    cases = list(CASES.values())
    bodies = [
        ask_for(case.schema, case.example if name in ENDLESS else cases[(i + turn) % len(cases)].example)
        | {"temperature": 1.0, "seed": 100 * i + turn}
        | ({} if (i + turn) % 5 == 0 else NO_THINKING)
        for i, (name, case) in enumerate(CASES.items())
        for turn in range(n_turns)
    ]
    return f"{len(answer_all(url, bodies))} sampled answers under {len(cases)} schemas ended and are valid"


def greedy_answers(url: str) -> list[str]:
    """On a CPU, they do not depend on speculation."""
    return answer_all(url, [ask_for(*case) | NO_THINKING | {"temperature": 0} for case in CASES.values()])


def check_forced_calls(url: str) -> str:
    tools = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in TOOLS.items()]
    prompts = ["Call write with path=[[a.txt]] and content=[[hi]]", "Call roll with sides=[[many]]", "Hello"]
    bodies = [
        saying(prompt)
        | thinking
        | {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "seed": 1}
        for prompt in prompts
        for thinking in ({}, NO_THINKING)
        for choice in ("required", {"type": "function", "function": {"name": "roll"}})
    ]
    for body, choice in zip(bodies, chat(url, bodies), strict=True):
        calls = [call["function"] for call in choice["message"].get("tool_calls") or []]
        require(len(calls) == 1 and choice["finish_reason"] != "length", f"not one whole call: {choice}")
        require(body["tool_choice"] == "required" or calls[0]["name"] == "roll", f"another tool: {choice}")
        require_valid(TOOLS[calls[0]["name"]], calls[0]["arguments"])
    return f"{len(bodies)} forced calls are valid"


def check_budgets(url: str) -> str:
    question = saying("Repeat this:\nA budget cuts the reasoning short.") | {
        "temperature": 0,
        "max_tokens": 200,
    }
    budgets = (0, 1, 3)
    free, *cut = chat(url, [question, *(question | {"thinking_token_budget": n} for n in budgets)])
    whole, *parts = [choice["message"].get("reasoning_content") or "" for choice in (free, *cut)]
    for budget, part, choice in zip(budgets, parts, cut, strict=True):
        require(whole.startswith(part) and len(part) < len(whole), f"{part!r} is no start of {whole!r}")
        require(bool(part) == (budget > 0) and bool(choice["message"]["content"]), f"at {budget}: {choice}")
    return f"budgets of {budgets} tokens cut {whole!r} to {parts}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    url = parser.parse_args().url.rstrip("/")
    for check in (check_schemas, check_forced_calls, check_budgets):
        print(check(url), flush=True)


if __name__ == "__main__":
    main()
