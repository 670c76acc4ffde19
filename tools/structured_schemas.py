"""Forty schemas of the kinds that clients send, each with a value that satisfies it."""

from typing import Any, NamedTuple

Schema = dict[str, Any]


class Case(NamedTuple):
    schema: Schema
    example: Any


def record(optional: str = "", /, **properties: Any) -> Schema:
    required = [name for name in properties if name not in optional.split()]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def text(most: int, least: int = 0) -> Schema:
    return {"type": "string", "minLength": least, "maxLength": most}


def formatted(name: str) -> Schema:
    return {"type": "string", "format": name, "maxLength": 48}


def several(items: Any, most: int, least: int = 0) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def between(kind: str, low: float, high: float) -> Schema:
    return {"type": kind, "minimum": low, "maximum": high}


STRING, INTEGER, NUMBER, BOOLEAN, NULL = (
    {"type": t} for t in ("string", "integer", "number", "boolean", "null")
)
CAT = record(kind={"const": "cat"}, lives=between("integer", 1, 9))
DOG = record(kind={"const": "dog"}, tricks=several(text(10), 2))
SUM = record(op={"enum": ["+", "*"]}, left={"$ref": "#/$defs/term"}, right=between("integer", 0, 9))
PROSE = "The quick brown fox jumps over the lazy dog, and then it sleeps until the next morning."

CASES = {
    "json_mode": Case({"type": "object"}, {"name": "Ada", "tags": ["x", 1.5, None], "more": {"ok": True}}),
    "person": Case(record(name=STRING, age=INTEGER), {"name": "Ada Lovelace", "age": 36}),
    "title": Case(record(title=text(60, 3)), {"title": "Fix the login page"}),
    "optional": Case(record("a c", a=INTEGER, b=BOOLEAN, c=text(8)), {"b": False, "c": "yes"}),
    "empty": Case(record(), {}),
    "nested": Case(
        record(user=record(home=record(city=text(20), zip=text(5, 5)))),
        {"user": {"home": {"city": "Oslo", "zip": "01234"}}},
    ),
    "map": Case(
        {"type": "object", "additionalProperties": between("integer", 0, 99)}, {"a": 1, "ab": 22, "b": 3}
    ),
    "open_record": Case(record(id=INTEGER) | {"additionalProperties": BOOLEAN}, {"id": 7, "idle": True}),
    "odd_keys": Case(
        record(**{'a"b': NULL, "größe": BOOLEAN, "a\\\n": INTEGER, "": NULL}),
        {'a"b': None, "größe": True, "a\\\n": 0, "": None},
    ),
    "prose": Case(text(200, 40), PROSE),
    "short_text": Case(text(3, 2), "né😀"),
    "escapes": Case(record(code=text(40)), {"code": 'print("a\\b")\n\tdone'}),
    "integer_range": Case(between("integer", -17, 1234), -9),
    "huge_bounds": Case(record(n=between("integer", -(2**53) + 1, 2**53 - 1)), {"n": 2**53 - 1}),
    "probability": Case(
        record(p={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}), {"p": 0.25}
    ),
    "temperature": Case(several(between("number", -40.5, -0.125), 3, 1), [-40.5, -1, -0.125]),
    "numbers": Case(several(NUMBER, 4), [0, -1.5, 6.02e23, 1e-07]),
    "nullable": Case(record(v={"type": ["string", "null"], "maxLength": 9}), {"v": None}),
    "scalars": Case(several({"type": ["boolean", "integer", "null"]}, 5, 2), [True, 3, None]),
    "colours": Case({"enum": ["red", "green", "greenish", "青"]}, "green"),
    "mixed_enum": Case(
        several({"enum": [1, 12, 0.1, "1", None, [1, 2], {"a": "b"}]}, 4, 1), [1, 12, [1, 2], {"a": "b"}]
    ),
    "narrowed_enum": Case(
        {"type": "string", "enum": ["a", "bbb", "cccc", 4], "minLength": 2, "maxLength": 3}, "bbb"
    ),
    "constant": Case({"const": {"ok": True, "at": [0, {"x": None}]}}, {"ok": True, "at": [0, {"x": None}]}),
    "tuple": Case(
        {"type": "array", "prefixItems": [text(5), INTEGER, BOOLEAN], "items": False, "minItems": 2}, ["a", 1]
    ),
    "matrix": Case(several(several(between("integer", 0, 9), 2, 2), 3, 2), [[1, 2], [3, 4]]),
    "table": Case(
        record(rows=several(record(id=INTEGER, label=text(12)), 3, 1)),
        {"rows": [{"id": 1, "label": "one"}, {"id": 2, "label": "two"}]},
    ),
    "any_of": Case({"anyOf": [text(6), between("integer", 5, 7), several(BOOLEAN, 2)]}, [True]),
    "shared_start": Case(
        {"anyOf": [record(a=text(4), b=INTEGER), record(a=text(9, 3), c=NULL)]}, {"a": "abcd", "c": None}
    ),
    "one_of": Case(
        {"oneOf": [CAT, DOG], "discriminator": {"propertyName": "kind"}}, {"kind": "dog", "tricks": ["sit"]}
    ),
    "all_of": Case(
        {
            "allOf": [
                {"type": "object", "properties": {"n": {"minimum": 3}}},
                record(n=between("integer", 0, 5)),
            ]
        },
        {"n": 4},
    ),
    "definitions": Case(
        record(first={"$ref": "#/$defs/a~1b"}, second={"$ref": "#/$defs/a~1b", "title": "Again"})
        | {"$defs": {"a/b": CAT}},
        {"first": {"kind": "cat", "lives": 9}, "second": {"kind": "cat", "lives": 1}},
    ),
    "linked_list": Case(
        record(value=INTEGER, next={"anyOf": [{"$ref": "#"}, NULL]}),
        {"value": 1, "next": {"value": 2, "next": None}},
    ),
    "tree": Case(
        record("kids", name=text(6), kids=several({"$ref": "#"}, 1)), {"name": "a", "kids": [{"name": "b"}]}
    ),
    "expression": Case(
        {"$ref": "#/$defs/term", "$defs": {"term": {"anyOf": [between("integer", 0, 99), SUM]}}},
        {"op": "+", "left": {"op": "*", "left": 20, "right": 2}, "right": 3},
    ),
    "boolean_schemas": Case(record("never", never=False, whatever=True), {"whatever": [1]}),
    "times": Case(
        record(day=formatted("date"), at=formatted("date-time"), clock=formatted("time")),
        {"day": "2024-02-29", "at": "2026-12-25T15:04:05Z", "clock": "23:59:59+01:00"},
    ),
    "addresses": Case(
        record(mail=formatted("email"), url=formatted("uri"), host=formatted("hostname")),
        {"mail": "ada@example.org", "url": "https://example.org/a?b=c", "host": "db-1.example"},
    ),
    "identifiers": Case(
        record(id=formatted("uuid"), v4=formatted("ipv4"), v6=formatted("ipv6")),
        {"id": "123e4567-e89b-12d3-a456-426614174000", "v4": "192.0.2.255", "v6": "2001:db8::1"},
    ),
    "patterns": Case(
        record(
            sku={"type": "string", "pattern": "^[A-Z]{2,3}-\\d{4}$"},
            slug=text(16, 4) | {"pattern": "^[a-zà-ü]+(-[a-z]+)*$"},
        ),
        {"sku": "AB-1234", "slug": "déjà-vu"},
    ),
    "unanchored": Case(text(12) | {"pattern": 'a"b|\\.py$'}, "main.py"),
}

# These allow strings of any length or recursion, so only the model can end them.
ENDLESS = {
    "json_mode",
    "person",
    "map",
    "open_record",
    "boolean_schemas",
    "linked_list",
    "tree",
    "expression",
}
