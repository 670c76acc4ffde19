"""Numbers in a changelog's prose against the recipe's."""

import pytest
from checking import kimi, log_entry, plain, speculating

FLAGS = {"--gpu-memory-utilization": 0.85, "--max-num-batched-tokens": 8192, "--max-num-seqs": "{conc*2}"}


def prose_of(checker, text, recipe=None):
    return checker.add(log_entry(text), recipe=recipe or kimi(server=FLAGS))


def test_a_stale_length_and_utilization_are_both_caught(checker):
    report = prose_of(checker, "Force an acceptance length of 2.54, with dram-utilization 0.085.")
    assert report.failed == ["prose"]
    assert report.errors("prose") == [
        "new.yaml:16: the prose says acceptance length 2.54, and the recipe has 2.51",
        "new.yaml:16: the prose says dram-utilization 0.085, and the recipe has 0.086",
    ]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("Golden AL {}.", "2.51", "2.5"),
        ("AL={}", "2.510", "2.54"),
        ("Send `synthetic_acceptance_length={}`", "2.51", "2.52"),
        ("A **thinking-on synthetic AL {}** for throughput", "2.51", "2.52"),
        ("Use a {} acceptance length", "2.51", "2.54"),
        ("Lower the acceptance length from 2.6 to {}", "2.51", "2.54"),
        ("AL 2.6 -> {}", "2.51", "2.54"),
        ("Use AL {} instead of AL 2.6", "2.51", "2.54"),
        ("The acceptance rate is {}", "0.755", "0.77"),
        ("An acceptance rate of {}", "76%", "77%"),
        ("DRAM utilization of {}", "8.6%", "8.5%"),
        ("AL 2.51 and utilization {}", "0.086", "0.085"),
        ("About {} GB per rank", "32", "31"),
        ("A pool of {} GiB/rank", "29", "64"),
        ("Draft with k={}", "2", "3"),
        ("Use {} draft tokens", "two", "three"),
        ("Use {}-token MTP", "two", "4"),
        ("Native MTP{}", "2", "3"),
        ("Set num_speculative_tokens to {}", "2", "7"),
        ("Serve at TP{}.", "8", "4"),
        ("Set --tensor-parallel-size {}", "8", "4"),
        ("TP8/EP{}", "1", "8"),
        ("TP8 x PP{}", "1", "2"),
        ("Concurrency 1, 2, and {}.", "16", "12"),
        ("Concurrency 1\u2013{}", "16", "128"),
        ("From 1 to {} clients", "16", "128"),
        ("Select C1/C4/C{}", "8", "9"),
        ("Replace the concurrency list [3, 5] with [1, {}], dropping concurrency 24", "4", "6"),
        ("--gpu-memory-utilization {}", "0.85", "0.9"),
        ("Cap max-num-batched-tokens at {}", "8,192", "16,384"),
        ("max-num-seqs {}", "32", "64"),
    ],
)
def test_a_wording_passes_with_the_recipes_number_and_fails_with_another(checker, text, right, wrong):
    report = prose_of(checker, text.format(right))
    assert report.outcomes["prose"] == "passed", report.text
    assert "the prose says" in prose_of(checker, text.format(wrong)).only_error("prose")


@pytest.mark.parametrize(
    "text",
    [
        "Bump the image to v0.5.17-rocm720-20260818, after PR #2571.",
        "Sample with top_k=20 on dsv4-fp4-mtp3-agg, from recipes/agg-tp4-c12.yaml.",
        "Set max-num-seqs to 2x concurrency; 24% faster at high concurrency.",
        "GPU utilization 0.97, and a real acceptance length of 2.47.",
        "Drop the TP4 rows at concurrency 24 and 32.",
        "Previously AL 2.54.",
        "Unlike the TP4 recipe, it has 64 GB to spare.",
    ],
)
def test_other_numbers_raise_no_alarm(checker, text):
    assert prose_of(checker, text).says("prose", "skipped", "no new entry states a number")


def test_what_a_recipe_does_not_hold_is_skipped_or_wrong(checker):
    assert prose_of(checker, "max-num-seqs 8", plain()).says("prose", "skipped", "--max-num-seqs 8")
    assert prose_of(checker, "AL 2.4", speculating({"k": 5})).says("prose", "skipped", "length 2.4")
    assert "the recipe has none" in prose_of(checker, "AL 2.4", plain()).only_error("prose")


def test_prose_can_be_waived(checker):
    report = prose_of(checker, "AL 2.54", kimi(waivers={"prose": "it quotes an older run"}))
    assert not report.failed
    assert report.says("prose", "waived", "it quotes an older run") and "2.54" in report.text
