"""/v1/responses with the official client and the trained model, which really thinks and calls tools."""

import json

import pytest
from matrices import quick_and_full

WEATHER = {
    "type": "function",
    "name": "get_weather",
    "description": "Weather in a city",
    "strict": False,
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city", "days"],
    },
}
NOTE = {"type": "custom", "name": "take_note", "description": "Keeps a note"}


@pytest.fixture(scope="module")
def responses(serve_trained):
    with serve_trained(n_drafts=2) as server, server.client() as client:
        yield client.responses


def ask(responses, stream, **asked):
    asked |= {"model": "m", "temperature": 0, "max_output_tokens": 200}
    if not stream:
        return responses.create(**asked)
    with responses.stream(**asked) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", quick_and_full([True], [False]))
def test_a_tool_loop(responses, stream):
    history, n_before = [], 0

    def go_on(*items):
        nonlocal n_before
        history.extend(items)
        response = ask(responses, stream, input=history, tools=[WEATHER])
        assert response.usage.input_tokens_details.cached_tokens > n_before - 64
        n_before = response.usage.input_tokens
        history.extend(response.output)
        return response

    for city, days, weather in [("Lisbon", 3, "sunny"), ("Oslo", 12, "light rain")]:
        order = f"Call get_weather with city=[[{city}]] and days=[[{days}]]"
        reasoning, call = go_on({"role": "user", "content": order}).output
        assert reasoning.content[0].text == "I should call get_weather."
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": city, "days": days})
        answer = go_on({"type": "function_call_output", "call_id": call.call_id, "output": weather})
        assert answer.output_text == f"The tool said: {weather}"


@pytest.mark.parametrize(("parallel", "cities"), [(True, ["Lisbon", "Oslo"]), (False, ["Lisbon"])])
def test_parallel_calls_can_be_forbidden(responses, parallel, cities):
    order = "\n".join(f"Call get_weather with city=[[{city}]] and days=[[3]]" for city in ("Lisbon", "Oslo"))
    response = ask(responses, True, input=order, tools=[WEATHER], parallel_tool_calls=parallel)
    assert [json.loads(call.arguments)["city"] for call in response.output[1:]] == cities


def test_a_custom_tool(responses):
    call = ask(responses, True, input="Call take_note with input=[[buy some milk]]", tools=[NOTE]).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "take_note", "buy some milk")


def test_tool_choice_forces_a_call_in_a_namespace(responses):
    """Left alone, the model would answer "Noted."."""
    parameters = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
    turn = {"type": "function", "name": "turn", "parameters": parameters | {"additionalProperties": False}}
    car = {"type": "namespace", "name": "car", "description": "A car", "tools": [turn]}
    named = {"type": "function", "namespace": "car", "name": "turn"}
    for tools, choice in [([car], "required"), ([WEATHER, car], named)]:
        asked = {"input": "Hello.", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        response = ask(responses, False, **asked)
        call = response.output[-1]
        assert (response.status, call.namespace, call.name) == ("completed", "car", "turn")
        assert json.loads(call.arguments) in [{"side": "left"}, {"side": "right"}]


def test_text_format_is_enforced_after_the_reasoning(responses):
    properties = {"mood": {"enum": ["calm", "busy"]}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["mood", "sure"]}
    schema["additionalProperties"] = False
    text = {"format": {"type": "json_schema", "name": "state", "schema": schema}}
    response = ask(responses, True, input="Repeat this:\nplain words", text=text)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    allowed = [{"mood": mood, "sure": sure} for mood in ("calm", "busy") for sure in (False, True)]
    assert json.loads(response.output_text) in allowed
