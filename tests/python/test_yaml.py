"""The YAML reader against PyYAML, seen through a recipe's template variables, which may hold anything."""

import json
import textwrap

import pytest
import yaml
from expanding import dump, fixed

HEAD = dump({"key": fixed()}) + "  kaon:\n    eval:\n      chat-template-kwargs:\n"


def recipe_with(text):
    return HEAD + textwrap.indent(text, " " * 8)


def variables(expander, recipe):
    return expander.points(recipe)[0]["kaon"]["eval"]["chat-template-kwargs"]


SCALARS = """0 7 -7 +7 2_063_837 0x1F -0x1f 9223372036854775807 0.5 .5 5. -1.25 1_000.5 1.5e+3 1.0E-2 1e3
1.5e3 1234e56 0.3.2 v1.2 _1 . + 0x true True TRUE tRue yes No on OFF y n
~ null Null NULL none '7' "true" '' é"""

DOCUMENTS = [
    "".join(f"k{i}: {text}\n" for i, text in enumerate(SCALARS.split())),
    'a:\nb: !!str 12\nc: "\\u00e9\\0\\U0001F600"\nd: x # not y\ne: a#b\nf: on off\n',
    "a: |\n  one\n\n  two\nb: >-\n  one\n  two\nc: [1,\n  {d: []}, {}]\n",
    "3: 2.51\n1_000: a\n'x y': b\n",
    "a: &n 5\nb: *n\nc: &l [*n, 2]\nd: *l\ne: &k name\n*k : 1\n",
    "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}\nd: {x: 4, <<: *a}\ne: {'<<': 1}\n",
    "a: &a {x: 1}\nb: &b {<<: *a, y: 2}\nc: {<<: *b}\nd: {<<: {z: 1}}\n",
]


@pytest.mark.parametrize("text", DOCUMENTS)
def test_values_are_pyyamls(expander, text):
    expected = json.loads(json.dumps(yaml.safe_load(text)))
    found = variables(expander, recipe_with(text))
    assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_what_readers_disagree_on_stays_text(expander):
    assert variables(expander, recipe_with("a: [010, 2026-08-22]\nb: 1:30\non: 1")) == {
        "a": ["010", "2026-08-22"],
        "b": "1:30",
        "on": 1,
    }


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "comments": lambda text: "# é\n" + text.replace("\n", " # why\n# a line\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "  \n\n"),
    "no last newline": str.rstrip,
    "markers": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "a stray marker": lambda text: f"{text}---\n",
    "json": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(expander, save):
    text = recipe_with("a: é\n")
    assert expander.points(save(text), "--details") == expander.points(text, "--details")


@pytest.mark.parametrize("how", ["bom", "crlf", "cr", "utf-16"])
def test_lines_count_the_same_however_it_was_saved(expander, how):
    assert "r.yaml:3: duplicate key" in expander.error(SAVED[how]("a: 1\n\na: 2\n"))


def laughs(first):
    return f"a0: &a0 {first}\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n  c: 2\n  b: 3\n", '4: duplicate key "b" (first on line 2)'),
        ("1000: a\n1_000: b\n", '2: duplicate key "1000"'),
        ("a:\n\tb: 1\n", "2: not valid YAML: indent with spaces"),
        ("a: 1\nb: [1,\nc: 'x\n", "4: not valid YAML: found unexpected end of stream"),
        ("a: 1\nb: c: d\n", "2: not valid YAML: mapping values"),
        (
            "a: 1\nb: caf\xe9 au lait\n".encode("latin-1"),
            "2: invalid trailing UTF-8 octet: save the file as UTF-8",
        ),
        ("a: 1\nb: \0\n", "2: control characters are not allowed"),
        ("```yaml\na: 1\n```\n", "1: not valid YAML: nothing starts with `"),
        ("a:\xa01\nb: 2\n", "2: not valid YAML: mapping values are not allowed in this context; line 1 has"),
        ("a: 1\n---\nb: 2\n", "2: a second document"),
        ("a: 1\nb: *c\n", "2: the alias *c has no anchor"),
        ("a: &a\n  b: *a\n", "2: the alias *a is inside its own anchor"),
        ("a:\n  <<: [1]\n", "2: << takes a mapping"),
        ("a: !!python/object:x {}\n", "1: the tag tag:yaml.org,2002:python/object:x is not supported"),
        ("a: !include [b]\n", "1: the tag !include is not supported"),
        ("\n[a]: 1\n", "2: a key must be text"),
        ('"a\\0b": 1\n', "1: a key must be text"),
        ("a: 9223372036854775808\n", "1: the number 9223372036854775808 is out of range"),
        ("a: 1.0e+999\n", "1: the number 1.0e+999 is out of range"),
        ("a: -.inf\n", "1: -.inf is not a finite number"),
        ("[" * 100_000, "1: values nest more than 64 deep"),
        (f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 40}*a{']' * 40}\n", "2: values nest more than 64 deep"),
        (laughs("x"), "8: aliases expand to more than 16 MiB"),
        (laughs("x" * 300_000), "3: aliases expand to more than 16 MiB"),
        ("", "1: a recipe file must be a mapping"),
        ("# only\n- a\n", "2: a recipe file must be a mapping"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_fault_has_its_line_and_cause(expander, text, message):
    assert f"r.yaml:{message}" in expander.error(text)


def test_a_merged_value_has_the_line_where_it_is_written(expander):
    text = dump({"a": fixed()}).replace("- isl", "- &item\n      isl")
    text += "    agentic-coding:\n    - <<: *item\n"
    line = text.splitlines().index("      isl: 8192") + 1
    assert f'r.yaml:{line}: unknown field "isl"' in expander.error(text)
