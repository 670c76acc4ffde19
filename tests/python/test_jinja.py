"""The template interpreter, judged by jinja2 as transformers sets it up."""

import itertools
import math
import random
import re
import struct
import unicodedata
from pathlib import Path

import pytest
from matrices import quick_and_full
from rendering import TEXTS, random_chat, reference_text, render_all

VARIABLES = {
    "s": " héllo 世界 🦩\u3000",
    "n": 7,
    "nothing": None,
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [0.1, None, True], "items": "shadowed", "pop": "hidden", "é": {"x": "it's"}},
    "wide": {f"k{i}": i for i in range(40)},
    "people": [
        {"name": "Bo", "age": 30},
        {"name": "al", "age": 4, "pet": {"kind": "cat"}},
        {"name": "Cy", "age": 30},
    ],
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 / 2, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -n ** 2, +n, - - n
7.5 // 2, -7.5 % 2, 1 + 1.0, true + true, 1e3, 1_000, 0x1f, 0o17, 0b11, 1.5e-7, -0.0, 1e22, 0.1 + 0.2
1 ~ 2 * 3 ~ none, 'a' 'b' "c", 'ab' * 2, 2 * [1], [1] + [2], (1,) + (2,), 'x' * -1, missing ~ 'x'
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, 1 == true, 'a' < 'é', [1, 2] < [1, 3], (1,) == [1], {'a': 1} == {'a': 1.0}
9007199254740993 == 9007199254740992.0, missing == missing, missing == none, nothing != none
'世' in s, 2 in xs, 'b' in d, 5 not in xs, not 5 in xs, 'a' in missing, '' in '', 'k39' in wide
0 or '' or 'last', 1 and 2, [] and 1, not [], 1 if n else 2, 1 if not n, 1 if 0 else 2 if 0 else 3
'\n\t\\\'\"\x41\u00e9\U0001f9a9\101\q\é', "it's", '"\'', '\u200b\x7f\xa0'
(), (1,), [1, 2,], {'a': {'b': 1}}, {1: 'x', 1.0: 'y', (1, 2): none}, d, [missing], namespace(a=1)
s[1], s[-2], s[99], s[1:4], s[::-1], s[-3:], s[::2], s[5:2], s[8:1:-3], s | length, s | list, s | reverse
xs[0], xs[-1], xs[3], xs.0, [[1, 2]].0.1, xs[1:], xs[:-1], xs[::-1], xs[-9:9], (1, 2, 3)[1:], xs[true]
d.b, d['A'][0], d['é'].x
d['items'], d.items is callable, d.pop, d['pop'], d.no, nothing.x, n.x, xs['a'], wide.k17, d[[]]
d.get('b'), d.get('no'), d.get('no', 5), d.keys() | list, d.values() | list, d.items() | list, d.copy()
s.strip(), s.lstrip(), s.rstrip(), 'xxaxéx'.strip('éx'), s | trim, '--a-' | trim('-'), 5 | trim
s.split(), s.split(' '), ' a  b c '.split(none, 1), ' a  b c '.rsplit(none, 1), 'aaa'.rsplit('aa'), ''.split()
'a,b,c'.split(',', maxsplit=1), 'a,b,c'.rsplit(',', 1)
'a\r\nb\u2028\nc'.splitlines(), 'a\nb'.splitlines(true)
s.startswith(' h'), s.endswith(('x', '\u3000'))
s.startswith('é', 2), s.startswith('', 99), s.endswith('l', 0, 4)
s.find('世'), s.rfind('l'), s.find('z'), s.find('l', 4), s.index('🦩'), s.count('l'), s.count(''), s.rfind('')
s.replace('l', 'LL'), s.replace('l', '', 1), 'é世'.replace('', '-'), ''.replace('', '-'), 121 | replace(1, 3)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
'abc'.removeprefix('a'), 'abc'.removesuffix('b'), '-'.join(['a', 'b']), ' \n'.isspace(), ''.isspace()
'Straße ﬁn ΟΔΟΣ İ ǆ'.upper(), 'ΟΔΟΣ ΣΑΣ. Σ İ'.lower(), "they're x-ray ǆ".title(), "they're x-RAY (a)" | title
'hELLO wORLD' | capitalize, 'ab1' is lower, 'AB' is upper, '1'.islower(), xs.index(2), xs.count(1)
'%s=%d %r%%' % ('a', 1, 'b'), '%s' % xs, '%s-%s' | format(1, none)
'{}{{}}{}'.format(1, 'é'), '{1}{a}'.format(0, 1, a=2)
missing | default('x'), nothing | default('x'), '' | d('x', true)
0 | default(1, boolean=true), missing | default
'42' | int, ' -4_2 ' | int, '4.9' | int, 'x' | int, 'x' | int(7), 'ff' | int(base=16), -2.7 | int, none | int
'1.5' | float, 'x' | float, 2 | float, '1e999' | float
-3 | abs, -0.5 | abs, 2.5 | round, 2.675 | round(2), 3 | round
2.1 | round(0, 'ceil'), -0.2 | round(method='ceil'), 2.99 | round(1, 'floor'), none | string, d | string
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> '), '' | indent(first=true)
'<a b="c">&\'' | e, '<' | safe | e, '<' + '>' | safe + '&'
('<' | safe) ~ '>' + '<', ('<' | safe | trim) + '>'
d | tojson, s | tojson(true), '\x00\x1f\x7f"\\/\b\f' | tojson
'\x7f' | tojson(ensure_ascii=true), (1, []) | tojson
d | tojson(indent=2), [{}, [], [1]] | tojson(indent=0), d | tojson(indent='\t', sort_keys=true)
d | tojson(separators=(',', ':')), {1: 2, none: 3, 1.5: 4, false: 5} | tojson
[1e308 * n, -1e308 * n] | tojson
xs | first, xs | last, [] | first, d | first, 'ab' | last
xs | reverse | list, xs | join, xs | join(', '), d | count
xs | sort, xs | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'a', 'C'] | sort(case_sensitive=true)
people | sort(attribute='age', reverse=true) | join(',', 'name')
people | sort(attribute='age,name'), [d, d] | sort
d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value')
d | items | list, missing | items | list
xs | min, xs | max, [] | max, people | max(attribute='age')
xs | sum, people | sum('age', 1), 'aAb' | unique | list
people | map(attribute='name') | map('upper') | list, people | map(attribute='pet', default='-') | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list, none | select | list
people | selectattr('pet') | map(attribute='pet.kind') | list, people | rejectattr('age', 'in', [4]) | list
'yes' if [] | select else 'no', (xs | select)[0]
xs | map('default', 1) | list, [[1, 2]] | map(attribute='1') | list
n is divisibleby 7, n is not even, n is in xs, n is eq(7)
n is ge 8, nothing is sameas none, 0 is sameas false
range(3) | list, range(1, 8, 3) | list, range(3, -1, -1) | list
range(0) | length, range(5)[1:3] | list, range(3, 0) | list
dict(a=1, **{'b': 2}), dict(d, b=5), dict([('a', 1)]), range(*[1, 3]) | list, namespace(d).b
strftime_now('%Y é%% %z') | length, strftime_now is defined, missing | length, missing | list, missing | trim
""".strip().splitlines()

STATEMENTS = [
    "a\r\nb\rc\n\n",
    "{ a } {} }} %} #} {",
    "{# a {{ comment #}x{#- b -#}  y",
    "  {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nz {%- raw -%} b {%- endraw -%} c",
    "{{ {'a': {'b': '}}'}}}}{{ '%}' }}{{ 'two\nlines\\\njoined' }}",
    "{% if n > 9 %}a{% elif n > 8 %}b{% elif n %}c{% else %}d{% endif %}{% if 0: %}e{% else %}f{% endif %}",
    "{% if 0 %}" + "{% elif 0 %}" * 900 + "{% else %}end{% endif %}",
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, "
    "loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop.depth }}{% endfor %}",
    "{% for p in people %}{{ loop.changed(p.age > 3) }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% set ns = namespace(go=true) %}{% for x in xs if ns.go %}{{ x }}{% set ns.go = x != 1 %}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in xs %}{% break %}{% else %}c{% endfor %}",
    "{% for x in xs %}{% for y in xs %}{% if y == 1 %}{% continue %}{% elif y == 2 %}{% break %}{% endif %}"
    "{{ x }}{{ loop.index }}{% endfor %}{{ loop.index }};{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}",
    "{% for (a, b), c in [[[1, 2], 3]] %}{{ b }}{% endfor %}",
    "{% for c in s %}[{{ c }}]{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% for x in missing %}?{% endfor %}",
    "{% set t = 0 %}{% for x in xs %}{{ t }}{% set t = t + x %}{{ t }}{% endfor %}{{ t }}{{ x }}",
    "{% for x in xs %}{% if loop.first %}{% set seen = 1 %}{% endif %}{{ seen is defined }}{% endfor %}",
    "{% if true %}{% set n = n + 1 %}{% endif %}{{ n }}{% set a, b = 1, 2 %}{{ b }}",
    "{% set t | upper | trim %} a{{ n }}{% set inner = 1 %} {% endset %}{{ t }}{{ inner }}",
    "{% set ns = namespace() %}{% set ns.t %}x{% endset %}{{ ns.t }}{{ ns['t'] }}{{ ns.u }}",
    "{% filter upper | replace('A', '_') %}banana{% endfilter %}",
    "{% with n = 1, m = n %}{{ n, m }}{% endwith %}{{ n }}",
    "{% generation %}{% set inner = 1 %}a{{ n }}{% endgeneration %}{{ inner }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}"
    "{{ m(1) }}{{ m(c=3, a=2) }}{{ m() | length }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(50) }}",
    "{% macro a() %}{{ b() }}{{ late }}{{ x }}{% endmacro %}{% macro b() %}b{% endmacro %}{% set late = 1 %}"
    "{% for x in xs %}{{ a() }}{% endfor %}",
    "{% for x in xs %}{% macro m() %}{{ x }}{% set n = 0 %}{% endmacro %}{{ m() }}{{ n }}{% endfor %}",
    "{% for x in xs %}{{ n }}{% endfor %}{% set n = 1 %}{{ n }}",
    "{% set g = xs | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    # Appending in place must not show through another name for the same text or list.
    "{% set a = s + 'x' %}{% set b = a + 'y' %}{% set c = a + 'z' %}"
    "{{ a, b, c, a[:2] + '!', b + b, b[1:] + '?' }}",
    "{% set a = xs + [4] %}{% set b = a + [5] %}{% set c = a + [6] %}{{ a, b, c, b[:-1] + [7], b + b, b }}",
]

RENDER_FAULTS = {
    "missing.x": "'missing' is undefined",
    "d.no.x": "'no' is undefined",
    "missing + 1": "'missing' is undefined",
    "missing | int": "'missing' is undefined",
    "missing | tojson": "'missing' is undefined",
    "xs.append(1)": "'append' is undefined",
    "d.update(a=1)": "'update' is undefined",
    "s.__class__.__mro__": "'__class__' is undefined",
    "'a' + 1": "str + int",
    "'a' + nothing": "str + NoneType",
    "1 < 'a'": "int and str",
    "1 // 0": "division by zero",
    "n | length": "length of a value of type int",
    "xs | select | length": "generator",
    "s | items | list": "items of a value of type str",
    "1 in nothing": "iterate over a value of type NoneType",
    "s.split('')": "empty separator",
    "xs[::0]": "step",
    "n()": "call a value of type int",
    "s | trim(1, 2)": "trim got an argument",
    "s | replace('a')": "needs the argument 'new'",
    "range(100001)": "100000",
}

LOAD_FAULTS = {
    "{% include '/some/file' %}": "'include'",
    "{% import 'other' as o %}": "'import'",
    "{% call m() %}{% endcall %}": "'call'",
    "{% for x in xs recursive %}{% endfor %}": "recursive",
    "{% macro m() %}{{ varargs }}{% endmacro %}": "'varargs'",
    "{% if false %}{{ s | wordwrap }}{% endif %}": "filter 'wordwrap'",
    "{{ s is shiny }}": "test 'shiny'",
    "{{ xs | selectattr('a', 'shiny') }}": "test 'shiny'",
    "{{ xs | map('shine') }}": "filter 'shine'",
    "{% if n %}": "expected endif",
    "{% for x in xs %}{% endif %}": "expected endfor",
    "{% endfor %}": "no open block",
    "{% break %}": "outside a loop",
    "{{ 1 + }}": "expected an expression",
    "{{ 1 2 }}": "end of the tag",
    "{{ 'open }}": "never closed",
    "{# open": "never closed",
    "{% raw %}": "never closed",
    "{{ '\\ud800' }}": "escape",
    "{{ a ? b }}": "'?'",
    "{{ 99999999999999999999 }}": "64-bit",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "limit of 100 levels",
    "{{ " + "-" * 5000 + "1 }}": "limit of 100 levels",
    "{% if 1 %}" * 5000: "limit of 100 levels",
}


def repeated(body, start="none", times=100000, then=""):
    return f"{{% set ns = namespace(x={start}) %}}{{% for i in range({times}) %}}{body}{{% endfor %}}{then}"


TRILLION_TIMES = "{% set r = [0] * 10000 %}" + "{% for i in r %}" * 3 + "BODY" + "{% endfor %}" * 3
RUNAWAYS = {
    "loops": (TRILLION_TIMES.replace("BODY", ""), "steps"),
    "searches": ("{% set t = 'a' * 9000000 %}" + TRILLION_TIMES.replace("BODY", "{{ 'b' in t }}"), "steps"),
    "output": (TRILLION_TIMES.replace("BODY", "x" * 100), "of output"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels"),
    "recursion in a default": ("{% macro f(a=f()) %}{% endmacro %}{{ f() }}", "levels"),
    "recursion in a condition": (
        "{% macro f() %}{% for x in [1] if f() %}{% endfor %}{% endmacro %}{{ f() }}",
        "levels",
    ),
    "long chain": ("{{ 1" + " + 1" * 5000 + " }}", "levels"),
    "doubling text": (repeated("{% set ns.x = ns.x + ns.x %}", "'ab'"), "of memory"),
    "doubling list": (repeated("{% set ns.x = ns.x + ns.x %}", "[1]"), "of memory"),
    "repetition": ("{{ 'ab' * 9223372036854775807 }}", "of memory"),
    "deep JSON": (repeated("{% set ns.x = [ns.x] %}", then="{{ ns.x | tojson }}"), "levels"),
    "deep equality": (repeated("{% set ns.x = [ns.x] %}", then="{{ ns.x == ns.x[0] }}"), "levels"),
    "shared halves": (
        repeated("{% set ns.x = [ns.x, ns.x] %}", times=60, then="{{ ns.x == ns.x }}"),
        "steps",
    ),
    "cycle": ("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns }}", "levels"),
    "arguments": ("{{ '{}'.format(*range(5000)) }}", "arguments"),
    "large integer": ("{{ 9 ** 9 ** 9 }}", "64-bit"),
}


def render_templates(build_dir, templates, variables=VARIABLES):
    return render_all(build_dir, [{"template": text, "variables": variables} for text in templates])


def assert_as_reference(build_dir, templates, variables=VARIABLES, may_fail=False):
    """With may_fail, a template may also fail on both sides."""
    for template, answer in zip(templates, render_templates(build_dir, templates, variables), strict=True):
        expected = reference_text(template, variables)
        assert may_fail or expected is not None, template
        assert answer.get("text") == expected, (template, answer)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions(build_dir):
    assert_as_reference(build_dir, ["{{ " + line + " }}" for line in EXPRESSIONS])


def test_statements(build_dir):
    assert_as_reference(build_dir, STATEMENTS)


@pytest.mark.parametrize("stride", quick_and_full([5], [1]))
def test_every_kind_of_value_under_tests_filters_and_operators(build_dir, stride):
    values = ["missing", "nothing", "true", "n", "0.5", "s", "''", "xs", "(1, 2)", "d", "{}"]
    tests = "defined undefined none boolean integer float number string mapping sequence iterable"
    tests += " callable true false"
    filters = "string trim length list first last int float abs tojson upper join sum min sort e d(1,1)"
    templates = [
        f"{{{{ {v} is {test} }}}}" for v in [*values, "range(2)", "d.keys()"] for test in tests.split()
    ]
    templates += [f"{{{{ {v} | {name} }}}}" for v in values for name in filters.split()]
    pairs = itertools.product(values, ["+", "*", "~", "==", "<", "in"], values)
    templates += [f"{{{{ {a} {op} {b} }}}}" for a, op, b in pairs]
    assert_as_reference(build_dir, templates[::stride], may_fail=True)


@pytest.mark.parametrize("count", quick_and_full([100], [400]))
def test_white_space_control(build_dir, count):
    rng = random.Random(1)

    def piece():
        before, after = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", "+"])
        tags = [
            f"{{%{before} set a = 1 {after}%}}",
            f"{{#{before} c {after}#}}",
            f"{{{{{before} n {after.strip('+')}}}}}",
        ]
        tags.append(f"{{%{before} raw {after.strip('+')}%}}\n r\n {{%{before} endraw {after}%}}")
        return rng.choice([*tags, "x", " ", "\t", "\n", "\n", "\r\n", "\u3000"])

    assert_as_reference(build_dir, ["".join(piece() for _ in range(10)) for _ in range(count)])


@pytest.mark.parametrize("count", quick_and_full([80], [400]))
def test_scopes(build_dir, count):
    """Random nests of blocks that read and set three names, of which the caller gives two."""
    rng = random.Random(4)

    def block(depth):
        return "".join(statement(depth) for _ in range(rng.randrange(1, 4)))

    def statement(depth):
        a, b = rng.choices("abc", k=2)
        if depth == 0 or rng.random() < 0.5:
            return rng.choice(
                [f"[{{{{ {a} }}}}]", f"{{% set {a} = {b} ~ 1 %}}", f"{{% set {a} = {rng.randrange(9)} %}}"]
            )
        form = rng.choice(
            [
                "{% if A %}BODY{% endif %}",
                "{% if not A %}BODY{% elif B %}BODY{% else %}BODY{% endif %}",
                "{% for i in [1, 2] %}BODY{% endfor %}",
                "{% for A in [0, 1] if B %}BODY{% else %}BODY{% endfor %}",
                "{% with A = B %}BODY{% endwith %}",
                "{% set A %}BODY{% endset %}",
                "{% filter upper %}BODY{% endfilter %}",
                "{% generation %}BODY{% endgeneration %}",
                "{% macro m(A=1) %}BODY{% endmacro %}{{ m() }}{% set B = 'late' %}{{ m(2) }}",
            ]
        )
        return re.sub("BODY|A|B", lambda word: {"A": a, "B": b}.get(word[0]) or block(depth - 1), form)

    assert_as_reference(build_dir, [block(3) for _ in range(count)], {"a": "x", "b": "y"})


def test_floats_are_spelled_as_in_python(build_dir):
    rng = random.Random(2)
    numbers = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(3000)]
    numbers += [2.0**e for e in range(-1074, 1024)] + [10.0**e for e in range(-30, 30)]
    numbers += [round(rng.uniform(-1000, 1000), rng.randrange(8)) for _ in range(1000)]
    variables = {"numbers": [x for x in numbers if math.isfinite(x)]}
    assert_as_reference(
        build_dir, ["{{ numbers | join('\n') }}", "{{ numbers | tojson(indent=0) }}"], variables
    )


def test_characters_behave_as_in_python(build_dir):
    """Of Unicode 3.2, on which the libraries of both sides agree."""
    characters = [
        c for c in map(chr, range(0x10500)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")
    ]
    characters = [c for c in characters if not "\u3400" < c < "\ud7a3"]
    bodies = [
        "[c]",
        "c.strip() | length",
        "c.upper()",
        "c.lower()",
        "c.title()",
        "c | tojson(true)",
        "c.splitlines()",
    ]
    templates = ["{% for c in characters %}{{ " + body + " }}\n\n{% endfor %}" for body in bodies]
    variables = {"characters": characters}
    for template, answer in zip(templates, render_templates(build_dir, templates, variables), strict=True):
        assert answer["text"].split("\n\n") == reference_text(template, variables).split("\n\n"), template


def test_slices(build_dir):
    bounds, steps = ["", "0", "2", "-1", "-4", "30", "-30"], ["", "1", "2", "-1", "-3"]
    cuts = [":".join(parts) for parts in itertools.product(bounds, bounds, steps)]
    assert_as_reference(build_dir, [f"{{{{ s[{cut}], xs[{cut}] }}}}" for cut in cuts])


def test_faults_name_their_cause_and_line(build_dir):
    templates = ["one\n{# two #}\n{{ " + fault + " }}" for fault in RENDER_FAULTS]
    answers = render_templates(build_dir, templates)
    for template, cause, answer in zip(templates, RENDER_FAULTS.values(), answers, strict=True):
        assert reference_text(template, VARIABLES) is None
        assert answer["error"].startswith("template line 3: ") and cause in answer["error"], template
        assert answer["invalid"] and not answer["at_load"]


def test_what_is_unknown_is_refused_at_load(build_dir):
    answers = render_templates(build_dir, ["one\r\n{{ 'two' -}}\n" + fault for fault in LOAD_FAULTS])
    for cause, answer in zip(LOAD_FAULTS.values(), answers, strict=True):
        assert answer["error"].startswith("template line 3: ") and cause in answer["error"]
        assert answer["at_load"]


@pytest.mark.parametrize("name", RUNAWAYS)
def test_runaway_templates_meet_a_limit(build_dir, name):
    template, limit = RUNAWAYS[name]
    (answer,) = render_templates(build_dir, [template])
    assert answer["invalid"] and limit in answer["error"]


def test_collecting_in_a_namespace_takes_linear_work(build_dir):
    """Copying at each turn would take 25 GB for the text and 80 GB for the list, far past the limits."""
    text = repeated("{% set ns.x = ns.x + 'abcd' ~ i % 10 %}", "''", then="{{ ns.x[-7:] }}")
    items = repeated("{% set ns.x = ns.x + [i] %}", "[]", then="{{ ns.x | sum }}")
    assert [answer["text"] for answer in render_templates(build_dir, [text, items])] == [
        "d8abcd9",
        "4999950000",
    ]


def test_limits_grow_with_the_input(build_dir):
    template = "{% for i in range(10) %}{{ text }}{% endfor %}"
    (large,) = render_templates(build_dir, [template], {"text": "x" * 2_000_000})
    (small,) = render_templates(build_dir, ["{% set text = 'x' * 2000000 %}" + template], {})
    assert len(large["text"]) == 20_000_000
    assert "16 MiB of output" in small["error"]


def mutate(rng, template, words):
    parts = re.findall(r"\w+|\s+|.", template)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(parts))
        parts[at : at + rng.randrange(2)] = [rng.choice(words)] * rng.randrange(2) or [""]
    return "".join(parts)


@pytest.mark.parametrize("count", quick_and_full([500], [3000]))
def test_mutated_templates_render_or_fail_cleanly(build_dir, count):
    """The driver stops on a crash, a sanitizer's report, or text that is not UTF-8."""
    rng = random.Random(3)
    seeds = ["{{ " + line + " }}" for line in EXPRESSIONS] + [s for s in STATEMENTS if len(s) < 1000]
    seeds += [
        path.read_text(encoding="utf-8")
        for path in sorted(Path(__file__).parent.glob("templates/**/*.jinja"))
    ]
    words = sorted(
        {*re.findall(r"\w+|\S", "".join(seeds)), *TEXTS, "9223372036854775807", "1e308", "{%", "}}"}
    )
    messages, tools = random_chat(rng, 3)
    mutants = [mutate(rng, rng.choice(seeds), words) for _ in range(count)]
    answers = render_templates(build_dir, mutants, VARIABLES | {"messages": messages, "tools": tools})
    assert all("text" in answer or answer["invalid"] for answer in answers)
    assert {answer.get("at_load") for answer in answers} == {None, False, True}
