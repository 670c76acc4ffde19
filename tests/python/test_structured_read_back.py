"""Where the masks and the reply parser could disagree: odd schemas, long keys and false markers."""

import json

import pytest
from call_forms import EVERY, forms
from families import K3
from structured_schemas import INTEGER, NULL, STRING, record
from test_structured import joined, tools_of
from test_structured_families import parsed_calls


@pytest.fixture(scope="module")
def start(build_dir, shared, tmp_path_factory):
    yield from forms(build_dir, shared, tmp_path_factory)


NUMERALS = [str(n) for n in range(5000)]
LISTED_OR_NUMBER = {
    "anyOf": [record(k={"const": "s"}, v={"enum": ["7"]}), record(k={"const": "n"}, v=INTEGER)]
}
STRING_OR_UNLISTED = {
    "anyOf": [record(v=STRING), {"required": ["v"], "additionalProperties": {"enum": [7, "n"]}}]
}


@EVERY
@pytest.mark.parametrize(
    ("schema", "arguments", "words"),
    [
        (record(v={"enum": NUMERALS}), {"v": "4999"}, '"enum" at #/properties/v'),
        (LISTED_OR_NUMBER, {"k": "n", "v": 7}, '"enum" at #/anyOf/0/properties/v'),
        (STRING_OR_UNLISTED, {"v": 7}, '"type" at #/anyOf/1/additionalProperties'),
    ],
    ids=["long enum", "listed in a branch", "typed in a branch"],
)
def test_a_value_is_read_back_as_written_or_its_schema_refused(start, name, schema, arguments, words):
    answer = start(name).force(schema, arguments)
    if name in ("xml", "glm"):
        assert words in answer["error"] and 'writes "v" without its type' in answer["error"]
    else:
        assert parsed_calls(answer["reply"]) == [("f", arguments)]


@pytest.mark.parametrize("name", ["xml", "glm"])
def test_schemas_like_those_are_enforced_where_the_type_is_clear(start, name):
    for schema, value in [
        (record(v={"type": "string", "enum": NUMERALS}), "4999"),
        (record(v={"enum": [f"v{n}" for n in NUMERALS]}), "v4999"),
        (record(v={"enum": list(range(5000))}), 4999),
        ({"anyOf": [record(v={"enum": ["x"]}), record(v=INTEGER)]}, 7),
        ({"anyOf": [record(v={"enum": ["7"]}), record(v=STRING)]}, "7"),
    ]:
        assert parsed_calls(start(name).force(schema, {"v": value})["reply"]) == [("f", {"v": value})]


@EVERY
def test_a_key_is_never_too_long_to_read_back(start, name):
    form, unlisted = start(name), {"additionalProperties": INTEGER}
    for schema, key in [(unlisted, "k" * 80), (record(**{"k" * 510: INTEGER}), "k" * 510)]:
        assert parsed_calls(form.force(schema, {key: 1})["reply"]) == [("f", {key: 1})]
    for arguments in ({"k" * 81: 1}, {"k" * 600: 1}, {"a": 1, "k" * 600: 1}):
        assert not form.force(unlisted, arguments)["ends"]
    assert not form.force({"properties": {"k" * 600: INTEGER}}, {"k" * 600: 1})["ends"]
    assert '"required" names "kkk' in form.force(record(**{"k" * 600: INTEGER}), {})["error"]


@EVERY
@pytest.mark.parametrize("key", ["a", "k" * 80], ids=["short", "longest"])
@pytest.mark.parametrize("listed", [False, True], ids=["free", "listed"])
def test_a_repeated_key_leaves_no_mask_empty(start, name, key, listed):
    form = start(name, "spelled")
    schema = {"properties": {key: INTEGER} if listed else {}, "additionalProperties": INTEGER}
    written = form.write(calls=[("f", {key: 1, "@": 2})]).replace("@", key)
    demands = {"tools": tools_of(f=schema), "function": "f"}
    answer = form.ask(text=written, **demands)
    assert not answer["ends"]
    taken = form.made.encode(written).ids[: answer["taken"]]
    onward = (form.made.encode(char).ids for char in "z</}c")
    assert any(form.ask(ids=taken + more, **demands)["taken"] > len(taken) for more in onward)


def test_a_token_with_a_markers_byte_is_no_marker(start):
    form = start("k3")
    # Byte-level vocabularies spell these bytes as the characters of their numbers.
    rare = [form.made.token_to_id(chr(byte)) for byte in range(0xF5, 0xF8)]
    think, rest = form.made.encode("think").ids, form.made.encode("x" * 20).ids
    for first in rare:
        for last in rare:
            ids = [first, *think, last, *rest]
            assert form.ask(ids=ids, thinking="open", budget=12)["taken"] == 12
            assert form.ask(ids=ids, thinking="may", budget=12)["ends"]
        assert form.ask(ids=[first], tools=tools_of(f={}), function="f")["taken"] == 0


def test_bound_reasoning_holds_no_part_of_the_frame(start):
    form = start("k3", "spelled")
    for tag in ("response", "message"):
        written = K3.write(form.shared, f"a<|close|>{tag}<|sep|>b", "null")[1]
        assert not form.ask(text=written, thinking="open", schema=NULL)["ends"]
    reply = form.ask(text=K3.write(form.shared, "ab", "null")[1], thinking="open", schema=NULL)["reply"]
    assert json.loads(joined(reply, "text")) is None
