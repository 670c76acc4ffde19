"""Token masks against the jsonschema package, Python's re, and the reply parser that reads their output."""

import json
import random
import re
import subprocess
from decimal import Decimal

import pytest
import structured_checks as checks
from jsonschema import Draft202012Validator
from serving import serve
from structured_schemas import BOOLEAN, CASES, INTEGER, NULL, STRING, between, record, several, text
from tokenizers import Tokenizer

CPU = ("--device", "cpu", "--threads", 1, "--max-model-len", 4096)


@pytest.fixture(scope="module")
def model(shared):
    return shared / "models/golden/qwen3.5-tiny"


@pytest.fixture(scope="module")
def vocabulary(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def driver(build_dir, folder, vocab_size, end_token):
    command = [build_dir / "drive_grammar", folder, str(vocab_size), str(end_token)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0


@pytest.fixture(scope="module")
def ask(build_dir, model, vocabulary):
    yield from driver(build_dir, model, 4096, vocabulary.token_to_id("<|im_end|>"))


@pytest.fixture(scope="module")
def ask_smollm2(build_dir, smollm2):
    """Its vocabulary is large enough for dense tables, and lacks the markers and some bytes."""
    yield from driver(build_dir, smollm2, 49152, 2)


def joined(reply, kind):
    return "".join(piece for part, piece in reply["parts"] if part == kind)


def calls_in(reply):
    calls = []
    for part, piece in reply["parts"]:
        if part == "call":
            calls.append([piece, ""])
        elif part == "arguments":
            calls[-1][1] += piece
    assert len(calls) == sum(part == "end" for part, _ in reply["parts"])
    return calls


def walks(ask, n, **demands):
    answer = ask(walks=n, seed=1, **demands)
    assert "error" not in answer, answer
    assert all(reply["ended"] for reply in answer["replies"])
    return answer["replies"]


def takes(ask, schema, written):
    return ask(schema=schema, text=written)["ends"]


def tools_of(**schemas):
    return [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()]


def xml_call(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@pytest.mark.parametrize("name", CASES)
def test_valid_values_are_taken_and_random_walks_are_valid(ask, name):
    schema, example = CASES[name]
    checks.require_valid(schema, json.dumps(example))
    for layout in ({}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert takes(ask, schema, json.dumps(example, ensure_ascii=False, **layout))
    for reply in walks(ask, 25, schema=schema):
        checks.require_valid(schema, joined(reply, "text"))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] if i % 4 else []) for i, name in enumerate(CASES)]
)
def test_masks_equal_advancing_by_every_token(ask, name):
    schema, example = CASES[name]
    assert ask(schema=schema, text=json.dumps(example, ensure_ascii=False), audit=True, drafts=3)["ends"]
    ask(schema=schema, walks=1, max_tokens=20, audit=True, drafts=2)


def test_masks_stop_after_a_forbidden_draft(ask):
    answer = ask(schema=several(INTEGER, 2), text="[1, 2, 3]", audit=True, drafts=5)
    assert 0 < answer["taken"] < answer["tokens"]


@pytest.mark.full
def test_prose_beside_a_strict_tool_in_a_larger_vocabulary(ask_smollm2):
    strict = [{"name": "f", "strict": True, "parameters": record()}]
    assert ask_smollm2(tools=strict, text="So " + xml_call("f") + "So", audit=True)["ends"]


def test_a_larger_vocabulary_without_markers(ask_smollm2):
    assert ask_smollm2(schema=text(8, 6), text='"é one\\n"', audit=True)["ends"]
    assert ask_smollm2(schema=STRING, text='"one"', audit=True)["ends"]
    demands = {"tools": tools_of(f=record(a=text(6))), "function": "f", "thinking": "open", "budget": 3}
    for reply in walks(ask_smollm2, 5, **demands):
        [(_, arguments)] = calls_in(reply)
        checks.require_valid(record(a=text(6)), arguments)
    assert (
        "satisfies"
        in ask_smollm2(tools=tools_of(f=record(a=STRING | {"pattern": "\x04"})), function="f")["error"]
    )


@pytest.mark.parametrize(
    "written",
    [
        '{"a": 1, "a": 2}',
        '{"a": 1, "\\u0061": 2}',
        '{"a": 1,}',
        '{"a": 01}',
        '{"a": 1.}',
        '{"a": 1e999}',
        '{"a": 9223372036854775808}',
        '{"a": 0.1234567890123456789}',
        '{"a": "\\ud800"}',
        '{"a": "\\udc00\\ud800"}',
        '{"a": "\\x"}',
        '{"a": "\n"}',
        '{"a": "<|im_start|>"}',
        '{"a":  1}',
        '{"a":\n\n1}',
        "{\n" + " " * 41 + "}",
        '{"a": ' + "[" * 64 + "]" * 64 + "}",
        "{} ",
        "[]",
    ],
)
def test_json_mode_forbids(ask, written):
    assert not takes(ask, {"type": "object"}, written)


def test_json_mode_allows_the_edges(ask):
    assert takes(ask, {"type": "object"}, '{"a": {"a": 1}, "b": ' + "[" * 63 + "]" * 63 + "}")
    assert takes(ask, {"type": "object"}, '{"": -9223372036854775807, "b": "\\ud83d\\ude00\\/", "c": 1E+99}')
    assert takes(ask, text(1, 1), '"\\ud83d\\ude00"')


def test_unlisted_keys_need_asking_for(ask):
    listed = {"type": "object", "properties": {"a": INTEGER}}
    assert not takes(ask, listed, '{"b": 1}')
    assert takes(ask, listed | {"additionalProperties": True}, '{"b": 1}')
    assert not takes(ask, listed | {"additionalProperties": True}, '{"a": "no"}')


def test_bounds_agree_with_jsonschema(ask):
    rng = random.Random(1)

    def number():
        return Decimal(rng.randint(-120, 120)).scaleb(rng.choice([-3, -1, 0, 0, 2, 16]))

    for _ in range(120):
        low, high = sorted([number(), number()])
        keys = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        schema = {"type": rng.choice(["integer", "number"])}
        schema |= {
            key: json.loads(f"{bound:f}")
            for key, bound in zip(keys, (low, high), strict=True)
            if rng.random() < 0.8
        }
        near = [bound + step for bound in (low, high) for step in (-1, 0, 1)]
        near += [
            bound + Decimal(step) for bound in (low, high) for step in ("-0.001", "0.001") if abs(bound) < 1e9
        ]
        is_satisfiable = "error" not in ask(schema=schema)
        for written in (f"{value.normalize() + 0:f}" for value in near):
            is_valid = Draft202012Validator(schema).is_valid(json.loads(written))
            assert (is_satisfiable and takes(ask, schema, written)) == is_valid, (schema, written)
        for reply in walks(ask, 5, schema=schema) if is_satisfiable else []:
            checks.require_valid(schema, joined(reply, "text"))


def test_patterns_agree_with_re(ask):
    rng = random.Random(2)
    atoms = [
        "a",
        "b",
        "é",
        ".",
        "[^a]",
        "[a-c😀]",
        "\\d",
        "[ \\t]",
        '"',
        "\\\\",
        "[\\x01-\\x12]",
        "[^\\u00e0-\\u4e00]",
    ]

    def pattern(depth):
        if depth == 0:
            return rng.choice(atoms)
        parts = (
            f"(?:{pattern(depth - 1)}){rng.choice(['', '', '*', '+?', '?', '{2}', '{1,2}'])}" for _ in "ab"
        )
        return rng.choice(["", "|"]).join(parts)

    for _ in range(60):
        source = rng.choice(["", "^"]) + pattern(2) + rng.choice(["", "$"])
        schema = text(5, rng.randint(0, 3)) | {"pattern": source}
        is_satisfiable = "error" not in ask(schema=schema)
        for _ in range(20):
            value = "".join(rng.choices('aabbé😀1 "\\\t\x01丁', k=rng.randint(0, 6)))
            is_valid = Draft202012Validator(schema).is_valid(value)
            written = json.dumps(value, ensure_ascii=False)
            assert (is_satisfiable and takes(ask, schema, written)) == is_valid, (source, value)
        for reply in walks(ask, 3, schema=schema) if is_satisfiable else []:
            assert re.search(source, json.loads(joined(reply, "text"))), source


def nested(depth, wrap):
    schema = INTEGER
    for _ in range(depth):
        schema = wrap(schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(a=several({"not": NULL}, 2)), '"not" at #/properties/a/items'),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"multipleOf": 2}}}, '"multipleOf" at #/$defs/x'),
        ({"anyOf": [NULL, {"uniqueItems": True}]}, '"uniqueItems" at #/anyOf/1'),
        ({"patternProperties": {}}, '"patternProperties"'),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "branches 0 and 1 may overlap"),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '"oneOf" at #'),
        (record(a={"format": "colour"}), '"format" at #/properties/a: "colour"'),
        ({"pattern": "(?=a)"}, '"pattern" at #: looking ahead'),
        ({"pattern": "(a)\\1"}, "escape"),
        ({"pattern": "[a"}, "ends too early"),
        ({"pattern": "a.{30}$"}, '"pattern"'),
        ({"pattern": "((((a{999}){999}){999}){999})"}, "too complex"),
        ({"$ref": "other.json#/a"}, '"$ref" at #'),
        ({"$ref": "#/$defs/missing"}, '"$ref" at #'),
        ({"anyOf": [NULL, {"$ref": "#"}]}, "without reaching a value"),
        ({"type": "text"}, '"type" at #'),
        ({"minLength": -1}, '"minLength" at #'),
        ({"properties": {"a": 3}}, "#/properties/a must be a schema"),
        ({"anyOf": [record(**{f"k{i}": NULL}) for i in range(200)]}, "more than 128 alternatives"),
        (
            {"allOf": [{"anyOf": [{"minimum": i}, {"type": "string"}, {"maximum": i}]} for i in range(14)]},
            "alternatives",
        ),
        ({"allOf": [{"minimum": i} for i in range(40)]}, "more than 32 schemas"),
        (nested(300, lambda inner: {"items": inner}), "nested more than"),
        ({"description": "a" * 2**20}, "larger than"),
        (False, "satisfies"),
        (text(2, 3), "satisfies"),
        (between("integer", 0.2, 0.8), "satisfies"),
        ({"type": "string", "enum": [1]}, "satisfies"),
        (record(again={"$ref": "#"}), "satisfies"),
        (text(3) | {"format": "uuid"}, "satisfies"),
        (nested(65, lambda inner: several(inner, 1, 1)), "satisfies"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(ask, schema, words):
    answer = ask(schema=schema)
    assert words in answer["error"] and answer["field"] == "schema"


def test_annotations_and_unused_definitions_are_ignored(ask):
    notes = {"title": "T", "default": 3, "x-order": 1, "$schema": "draft", "$defs": {"x": {"not": {}}}}
    assert takes(ask, record(**{"not": INTEGER}) | notes, '{"not": 1}')


def test_readings_that_multiply_stay_bounded(ask):
    branches = [record(a={"$ref": "#"}, **{key: NULL}) for key in "bcd"]
    schema = {"anyOf": [*branches, NULL]}
    assert takes(ask, schema, '{"a":' * 40 + "null" + ',"b":null}' * 40)
    for reply in walks(ask, 10, schema=schema):
        checks.require_valid(schema, joined(reply, "text"))


ARGUMENTS = {
    "typed": record("b", s=STRING, n=INTEGER, b=BOOLEAN, o=record(k=STRING), e={"enum": ["7", "x y", 8, ""]}),
    "look_alikes": record(v={"anyOf": [text(2, 1) | {"pattern": "^[0-9x]+$"}, between("integer", 0, 3)]}),
    "ranged": record(t=text(4, 2), day={"type": "string", "format": "date"}, z={"type": ["string", "null"]}),
    "open": {"type": "object", "required": ["a"], "additionalProperties": several(BOOLEAN, 2)},
    "none": record(),
}


@pytest.mark.parametrize("syntax", ["qwen3_coder", "hermes"])
def test_forced_calls_read_back_valid(ask, syntax):
    demands = {"tools": tools_of(**ARGUMENTS), "syntax": syntax, "thinking": "may", "budget": 4}
    replies = walks(ask, 100, calls="required", **demands)
    assert {name for reply in replies for name, _ in calls_in(reply)} == set(ARGUMENTS)
    assert {min(len(calls_in(reply)), 2) for reply in replies} == {1, 2}
    for reply in replies:
        assert not joined(reply, "text")
        for name, arguments in calls_in(reply):
            checks.require_valid(ARGUMENTS[name], arguments)
    assert all(len(calls_in(r)) == 1 for r in walks(ask, 20, calls="required", one_call=True, **demands))
    assert all(
        [name for name, _ in calls_in(r)] == ["ranged"] for r in walks(ask, 20, function="ranged", **demands)
    )
    ask(walks=2, max_tokens=40, audit=True, drafts=2, function="ranged", **demands)


SCRAPS = [
    "\n",
    "\n",
    "\r",
    " ",
    "<",
    ">",
    "</",
    "parameter",
    "function",
    "=",
    "<parameter=b>",
    "</parameter>",
]
SCRAPS += ["<tool_call>", "</tool_call>", "</function>", "</think>", "7", "None", "true", "[", "]", '"', "\\"]
RAW_VALUES = {
    "string": STRING,
    "union": {"type": ["string", "integer", "null", "boolean", "array"]},
    "nested": several(STRING, 1),
    "referred": {"$ref": "#/$defs/a%20b"},
}


@pytest.mark.parametrize("name", RAW_VALUES)
def test_whatever_a_forced_xml_call_may_hold_is_read_back_as_written(ask, name):
    schema = record(a=RAW_VALUES[name], b=INTEGER) | {"$defs": {"a b": {"enum": ["7", "None", "[]", "<"]}}}
    rng, n_taken = random.Random(name), 0
    for value in SCRAPS + ["".join(rng.choices(SCRAPS, k=rng.randint(0, 5))) for _ in range(150)]:
        written = json.dumps([value]) if name == "nested" else value
        calls = xml_call("f", a=written, b=1) + "\n" + xml_call("f", b=1, a=written)
        answer = ask(tools=tools_of(f=schema), calls="required", text=calls)
        if answer["ends"]:
            n_taken += 1
            (_, first), (_, second) = calls_in(answer["reply"])
            checks.require_valid(schema, first)
            read = json.loads(first)["a"]
            assert json.loads(second) == {"a": read, "b": 1}
            assert read == value or (
                name != "string" and read == json.loads("null" if written == "None" else written)
            )
    assert n_taken >= 3


def test_unlisted_arguments_get_their_type_through_a_reference(ask):
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"additionalProperties": {"enum": ["7"]}}}}
    reply = ask(tools=tools_of(f=schema), function="f", text=xml_call("f", k=7))["reply"]
    assert calls_in(reply) == [["f", '{"k": "7"}']]


def test_calls_are_taken_as_the_templates_write_them(ask):
    tools = tools_of(**ARGUMENTS)
    call = xml_call("typed", n=-3, s='a "b"\n<c>\n', b="True", e="7", o='{"k": "v"}')
    assert ask(tools=tools, calls="required", text=call + "\n" + xml_call("none"), audit=True, drafts=3)[
        "ends"
    ]
    assert not ask(tools=tools, calls="required", text=xml_call("typed", n=1))["ends"]
    assert not ask(tools=tools, calls="required", text=xml_call("look_alikes", v=77))["ends"]
    assert not ask(tools=tools, calls="required", text=call.replace('"v"', '"</parameter>"'))["ends"]
    hermes = '<tool_call>\n{"name": "open", "arguments": {"a": [true], "b": []}}\n</tool_call>'
    assert ask(tools=tools, calls="required", syntax="hermes", text=hermes)["ends"]


def test_only_tools_that_are_forced_are_refused(ask):
    tools = tools_of(good=record(), bad=record(a={"not": NULL}))
    assert ask(tools=tools)["unguided"]
    assert "error" not in ask(tools=tools, function="good")
    answer = ask(tools=tools, calls="required")
    assert answer["field"] == "tools" and 'bad: "not" at #/properties/a' in answer["error"]
    assert ask(tools=tools, function="absent")["field"] == "calls"
    assert ask(tools=tools, calls="required", syntax="none")["field"] == "calls"
    assert ask(budget=1, syntax="none")["field"] == "budget"


def test_calls_may_take_an_answers_place(ask):
    demands = {"tools": tools_of(bad=record(a={"not": NULL})), "schema": STRING}
    assert ask(text=xml_call("bad", a="[1", other=2), **demands)["ends"]
    assert ask(text='"plain"', **demands)["ends"]
    assert not ask(text='"<tool_call>"', **demands)["ends"]


def test_a_limit_of_one_call_needs_no_masks(ask):
    assert ask(tools=tools_of(f=record(a=STRING)), one_call=True, thinking="open")["unguided"]


def test_the_answer_follows_free_reasoning(ask):
    assert ask(schema=INTEGER, thinking="open", text="So {\n</think>\n\n12", audit=True, drafts=3)["ends"]
    assert not ask(schema=INTEGER, thinking="open", text="12")["ends"]
    assert not ask(schema=INTEGER, thinking="open", text="</think>x")["ends"]
    assert ask(schema=INTEGER, thinking="may", text="<think>so</think>12")["ends"]
    assert ask(schema=INTEGER, thinking="may", text="12")["ends"]
    assert not ask(schema=INTEGER, text="<think>so</think>12")["ends"]


def test_a_budget_forces_the_marker(ask, vocabulary):
    n = len(vocabulary.encode("a b c").ids)
    answer = ask(budget=n, thinking="open", text="a b c</think>d", audit=True, drafts=2)
    assert answer["ends"] and answer["free"] == [*range(n, -1, -1), 2**31 - 1, 2**31 - 1]
    assert ask(budget=n, thinking="open", text="a b c d")["taken"] == n
    assert ask(budget=n, thinking="may", text="<think>a b c d")["taken"] == n + 1
    assert ask(budget=n, thinking="may", text="a b c d")["free"][1] == 2**31 - 1
    assert ask(budget=n, thinking="open", text="a</think> b c d e")["ends"]
    assert ask(budget=n)["unguided"]


def test_a_budget_waits_for_the_characters_end(ask, vocabulary):
    n = len(vocabulary.encode("🦜").ids)
    assert n > 1
    assert ask(budget=1, thinking="open", text="🦜</think>", audit=True)["ends"]
    assert ask(budget=1, thinking="open", text="🦜🦜")["taken"] == n


def test_a_budget_leaves_a_call_alone(ask):
    assert ask(budget=9, thinking="open", tools=tools_of(f={}), text=xml_call("f", a="b " * 20))["ends"]


@pytest.fixture(scope="module")
def plain_server(build_dir, model):
    with serve(build_dir, model, *CPU) as server:
        yield server.url


@pytest.fixture(scope="module")
def drafting_server(build_dir, model):
    with serve(build_dir, model, *CPU, "--method", "mtp", "--num-speculative-tokens", 3) as server:
        yield server.url


def test_a_sampled_answer_under_each_schema_ends_and_is_valid(drafting_server):
    assert checks.check_schemas(drafting_server, 1).startswith("40 sampled answers under 40 schemas")


@pytest.mark.full
def test_200_sampled_answers_end_and_are_valid(plain_server):
    assert checks.check_schemas(plain_server).startswith("200 sampled answers under 40 schemas")


@pytest.mark.full
def test_200_sampled_answers_with_drafts(drafting_server):
    assert checks.check_schemas(drafting_server).startswith("200 sampled answers under 40 schemas")


def test_drafts_do_not_change_greedy_answers(plain_server, drafting_server):
    assert checks.greedy_answers(drafting_server) == checks.greedy_answers(plain_server)


@pytest.mark.parametrize("check", [checks.check_forced_calls, checks.check_budgets])
def test_calls_and_budgets_through_the_server(plain_server, drafting_server, check):
    assert check(drafting_server) == check(plain_server)
