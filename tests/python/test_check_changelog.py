"""`kaon recipe check` on changelogs: bytes, history, links, keys, and what a change must declare."""

import pytest
from checking import FIVE, HISTORY, PULL, Report, log_entry, plain
from expanding import agentic, fixed, row, worker

RULES = "changelog-rules"
GOOD = HISTORY + "\n" + log_entry()
APPEND = log_entry(more="  append-only: true\n")


def test_an_appended_entry_passes(checker):
    report = checker.change(GOOD)
    assert not report.failed
    assert [report.outcomes[topic] for topic in ("schema", RULES, "changelog")] == ["passed"] * 3


@pytest.mark.parametrize(
    ("link", "flags", "cause"),
    [
        ("TBD", [], 'not "TBD"'),
        ("TBD", ["--pr", "7"], 'not "TBD"'),
        (PULL + "TBD", ["--pr", "7"], "pull/TBD"),
        ("XXX", [], "placeholder XXX"),
        (PULL + "XXX", [], "placeholder XXX"),
        (PULL + "8", ["--pr", "7"], f"this pull request's, {PULL}7"),
        (PULL, [], "NUMBER"),
        (PULL + "7/files", [], "NUMBER"),
        ('"7"', [], "NUMBER"),
        ("https://github.com/me/mine/pull/7", [], PULL + "NUMBER"),
        (PULL + "7", ["--repository", "me/mine"], "https://github.com/me/mine/pull/NUMBER"),
    ],
)
def test_a_bad_link_fails(checker, link, flags, cause):
    error = checker.add(log_entry(link=link), *flags).only_error(RULES)
    assert error.startswith(checker.place("pr-link", "new.yaml")) and cause in error


@pytest.mark.parametrize(
    ("link", "flags"),
    [
        ("XXX", ["--pr", "7"]),
        (PULL + "XXX", ["--pr", "7"]),
        (PULL + "7", ["--pr", "7"]),
        ("https://github.com/me/mine/pull/7", ["--repository", "me/mine"]),
        ("https://git.example/me/mine/pull/7", ["--repository", "https://git.example/me/mine/"]),
    ],
)
def test_a_good_link_passes(checker, link, flags):
    assert checker.add(log_entry(link=link), *flags).outcomes[RULES] == "passed"


@pytest.mark.parametrize(
    ("changelog", "line", "cause"),
    [
        (GOOD.replace("Add it", "Add them"), 4, 'append-only: old.yaml:4 has "    - "Add it.""'),
        (HISTORY.replace('Retire it."', 'Retire it." '), 10, "history was edited"),
        ("# A comment\n" + HISTORY, 1, "history was edited"),
        (log_entry() + "\n" + log_entry("Add it.", PULL + "1") + "\n", 4, "history was edited"),
        (log_entry("Add it.", PULL + "1"), 6, "history was deleted"),
        (HISTORY + "  evals-only: true\n", 12, "only an empty line and a new entry"),
        (HISTORY + log_entry(), 12, "exactly one empty line"),
        (HISTORY + "\n\n" + log_entry(), 14, "not 2"),
        (GOOD + "  \n" + log_entry(), 19, "without spaces"),
        (GOOD + "\n", 18, "no empty line after it"),
        (HISTORY + "\n", 12, "no empty line after it"),
        (GOOD[:-1], 17, "must end with a newline"),
        (GOOD.replace("\n", "\r\n"), 1, "carriage return (CR) is not allowed"),
        (GOOD.replace("Tune it", "Tune\tit"), 16, "a tab is not allowed"),
        (GOOD.replace("Tune it", "Tune\0it"), 16, "NUL"),
        ("\ufeff" + GOOD, 1, "byte-order mark"),
        (GOOD.encode("utf-16"), 1, "UTF-16"),
        (
            GOOD + '\n- {config-keys: [key], description: [a], pr-link: "' + PULL + '7"}\n',
            19,
            "must start a line",
        ),
        (GOOD.replace(PULL + "2", PULL + "3"), 11, "while entries are added"),
        (HISTORY.replace(PULL + "2", "TBD"), 11, 'not "TBD"'),
        (HISTORY + "\n" + log_entry(keys=["key", "kye"]), 15, "no key of the recipes is kye"),
        (HISTORY + "\n" + log_entry(keys=["k?y*"]), 14, "matches the pattern k?y*"),
        (GOOD + "  scenario-type: [agentic-coding]\n", 18, "no point of its scenario-type"),
        (GOOD + "  append-only: true\n  all-evals: true\n", 19, "cannot have all-evals"),
        (GOOD + "  append-only: true\n  eval-min-prefill-ep: 2\n", 19, "cannot have eval-min-prefill-ep"),
        (GOOD + "\n" + APPEND, 13, "beside an append-only one"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_broken_rule_is_named_with_its_line(checker, changelog, line, cause):
    errors = checker.change(changelog).errors(RULES)
    assert any(e.startswith(f"new.yaml:{line}: ") and cause in e for e in errors), errors


@pytest.mark.parametrize(
    ("changelog", "line", "cause"),
    [
        (GOOD + "  author: me\n", 18, 'unknown field "author"'),
        (GOOD + "  pr-link: XXX\n", 18, "duplicate key"),
        (GOOD + "  evals-only: 1\n", 18, "true or false"),
        (GOOD + "  eval-min-prefill-ep: 0\n", 18, "an integer from 1"),
        (GOOD + "  scenario-type: []\n", 18, "one item or more"),
        (GOOD + "  scenario-type: [agentic]\n", 18, "one of fixed-seq-len, agentic-coding"),
        (GOOD.replace("Tune it.", ""), 16, "must be text"),
        (HISTORY + "\n- config-keys: [key]\n  description: [a]\n", 13, "lacks pr-link"),
        (GOOD.replace("Tune", "Tun\xe9").encode("latin-1"), 16, "UTF-8"),
        ("a: b\n", 1, "a list of entries"),
        ("", 1, "a list of entries"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_the_schema_of_entries(checker, changelog, line, cause):
    (error,) = checker.change(changelog).errors("schema")
    assert error.startswith(f"new.yaml:{line}: ") and cause in error


@pytest.mark.parametrize(
    ("base", "changelog"),
    [
        (HISTORY, HISTORY),
        ("", log_entry()),
        (HISTORY.replace(PULL + "2", "TBD"), HISTORY),
        (HISTORY + "\n\n", HISTORY + "\n\n" + log_entry()),
        (log_entry(link="TBD") * 2, log_entry(link="TBD") * 2 + "\n" + log_entry(keys=["k*"])),
    ],
    ids=["no change", "first entry", "corrected link", "empty lines end history", "untidy history"],
)
def test_what_history_allows(checker, base, changelog):
    assert checker.change(changelog, base=base).outcomes[RULES] == "passed"


def test_every_error_is_listed(checker):
    edited = HISTORY.replace("Add", "Put").replace("Retire", "Drop")
    report = checker.change(
        edited + log_entry(link="TBD", keys=["a", "b"]) + "\n" + log_entry(more="  x: 1\n  y: 2\n")
    )
    assert sorted(int(e.split(":")[1]) for e in report.errors(RULES)) == [4, 10, 12, 13, 14, 17]
    assert len(report.errors("schema")) == 2


def test_without_a_base_history_is_skipped_and_every_link_counts(checker):
    assert checker.check(plain(), "--changelog", checker.write("new.yaml", GOOD)).says(
        RULES, "skipped", "--base-changelog"
    )
    checker.write("new.yaml", GOOD.replace(PULL + "1", "TBD"))
    assert checker.check(plain(), "--changelog", "new.yaml").only_error(RULES).startswith("new.yaml:5: ")


def test_a_missing_file_fails_and_a_base_needs_a_changelog(checker):
    assert "absent.yaml" in checker.check(plain(), "--changelog", "absent.yaml").only_error(RULES)
    done = checker.run("r.yaml", "--base-changelog", "r.yaml")
    assert done.returncode == 1 and "need --changelog" in done.stderr


def test_a_changed_config_needs_an_entry(checker):
    base = checker.write("base.yaml", {"key": plain(), "other": plain(precision="fp4")})
    changed = {"key": plain(), "other": plain(precision="fp4", image="kaon:2")}
    error = checker.add(log_entry(), "--base-config", base, recipe=changed).only_error("changelog")
    assert error.startswith(checker.place("other:")) and "fixed-seq-len of other has changed" in error
    assert (
        checker.add(log_entry(keys=["o*r"]), "--base-config", base, recipe=changed).outcomes["changelog"]
        == "passed"
    )
    assert checker.add(log_entry(), recipe=changed).says("changelog", "skipped", "--base-config")


def both_scenarios(fixed_concs, agentic_concs):
    recipe = plain(*fixed_concs)
    recipe["scenarios"] |= agentic(row(*agentic_concs, kv_offloading="none"))["scenarios"]
    return recipe


def multi_node(*concs):
    return fixed(row(*concs, prefill=worker(), decode=worker()))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (plain(), plain(*FIVE, 32), None),
        (plain(), fixed(row(*FIVE), row(64, tp=2)), None),
        (multi_node(*FIVE), multi_node(*FIVE, 32), None),
        (plain(), plain(), "adds no point"),
        (plain(), plain(1, 2, 4, 16, 32), "base.yaml:14: append-only: the point of key at concurrency 8"),
        (plain(), plain(*FIVE, 32, image="kaon:2"), "no existing curve with the same image"),
        (plain(), fixed(row(*FIVE), row(*FIVE, spec_decoding="mtp")), "no existing curve"),
        (
            both_scenarios(FIVE, FIVE),
            both_scenarios((*FIVE, 32), (*FIVE, 32)),
            "agentic-coding of key has changed",
        ),
    ],
)
def test_an_append_only_entry_only_appends(checker, before, after, cause):
    entry = APPEND + "  scenario-type: [fixed-seq-len]\n"
    report = checker.add(entry, "--base-config", checker.write("base.yaml", {"key": before}), recipe=after)
    if cause:
        assert any(cause in error for error in report.errors("coverage")), report.text
    else:
        assert not report.failed and "old points stay" in report.text


def test_append_only_is_skipped_without_the_base_and_cannot_be_waived(checker):
    assert checker.add(APPEND).says("coverage", "skipped", "append-only: needs --base-config")
    waived = plain(2, 4, 8, 16, 32, kaon={"waivers": {"coverage": "short"}})
    base = checker.write("base.yaml", {"key": plain()})
    assert "concurrency 1 was" in checker.add(APPEND, "--base-config", base, recipe=waived).only_error(
        "coverage"
    )


@pytest.fixture
def real_change(checker, shared):
    """Checks InferenceX's excerpt, with its entries from `first_new` on as new."""
    data = shared / "bench/data"
    excerpt = data / "perf-changelog.excerpt.yaml"

    def check(first_new):
        history = "- config-keys:".join(excerpt.read_text().split("- config-keys:")[: first_new + 1])
        configs = [data / "configs/amd-master.yaml", data / "configs/nvidia-master.yaml"]
        return Report(
            checker.run(
                *configs, "--changelog", excerpt, "--base-changelog", checker.write("old.yaml", history)
            )
        )

    return check


def test_the_real_excerpt_passes_and_what_its_configs_hide_is_skipped(real_change):
    report = real_change(39)
    assert not report.failed
    assert report.says("schema", "passed", "entries: 40") and report.says("schema", "passed", "1820 points")
    assert report.outcomes[RULES] == report.outcomes["prose"] == "passed"
    for item in ("chat-template", "golden-acceptance", "draft-precision", "model-work", "dram-budget"):
        assert report.says(item, "skipped", "launch script")


def test_the_real_excerpts_prose_has_the_known_mistakes_and_no_others(real_change):
    report = real_change(0)
    assert [error.split(": ", 1)[1] for error in report.errors("prose")] == [
        "the prose says acceptance length 2.54, and the recipe has 2.51",
        "the prose says acceptance rate 0.77, and the recipe has 0.755",
        "the prose says dram-utilization 0.085, and the recipe has 0.086",
    ]
    assert sum(note.startswith("holds") for note in report.notes["prose"]) > 150
    # The data's notes count six entries that lack their empty line.
    assert sum(error.endswith("not 0") for error in report.errors(RULES)) == 6
