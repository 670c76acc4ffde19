"""`kaon plan` for DeepSeek-V4.1-Flash, against its fact sheet and arithmetic on its shapes."""

import pytest
from planning import DEEPSEEK, IDEAL, KB_A_MS

DRAFT = ("--method", "dspark")
HIDDEN, WINDOW, TOP_K, N_CANDIDATES = 5120, 128, 512, 2048 * 8
# Bytes of a window's row, a pooled row and an index key; operations of a query on a row and on a key.
RING_BYTES, ROW_BYTES, KEY_BYTES = 528, 288, 68
ROW_FLOPS, KEY_FLOPS = 4 * 64 * 512, 2 * 32 * 128


def test_the_sheets_totals(plan):
    found = plan(DEEPSEEK, *IDEAL, *DRAFT)
    assert found.bytes["weights"] == pytest.approx(306.6e9, abs=0.06e9)
    assert found.bytes["tables on each host"] == pytest.approx(202.76e9, abs=0.011e9)
    assert found.bytes["before rounding"] == 890


def test_an_override_of_rope_theta_stays_out_of_the_scaling(plan):
    assert plan(DEEPSEEK, rope_theta=20000).text == plan(DEEPSEEK).text


def test_the_sheets_smallest_sets(plan):
    found = plan(DEEPSEEK, *DRAFT)
    assert not found.fits and found.fewest == {"H100": "-tp 8", "H200": "-tp 4"}
    for gpu, n_ranks, fits in ("h100", 8, True), ("h100", 4, False), ("h200", 4, True), ("h200", 2, False):
        rank = plan(DEEPSEEK, *DRAFT, "--gpu", gpu, "-tp", n_ranks, "--enable-expert-parallel")
        assert rank.fits == fits
        # The sheet divides all evenly, and ranks repeat the low-rank projections and the routers.
        assert 0 < rank.bytes["weights"] - 306.6e9 / n_ranks < 1e9
        assert [rank.bytes[name] for name in ("tables on each host", "before rounding")] == [
            found.bytes["tables on each host"],
            890,
        ]


def key_bytes(context):
    """Of the 38 layers that read pooled rows, 18 have one for two tokens. So have 3 of the 8 indexers."""
    halves = context / 2
    rows = 18 * min(halves, TOP_K) + 20 * min(context, TOP_K)
    keys = 3 * halves * (halves > TOP_K) + (context + 4 * min(context, N_CANDIDATES)) * (context > TOP_K)
    return 40 * RING_BYTES * min(context, WINDOW) + ROW_BYTES * rows + KEY_BYTES * keys


def test_a_decode_reads_windows_chosen_rows_and_candidates(plan):
    def step_bytes(context):
        return 1000 * plan(DEEPSEEK, *IDEAL, "--gpu-read-rate", KB_A_MS, "--context", context).step_ms[1]

    weights = step_bytes(2) - key_bytes(2)
    for context in 100, 768, 4096, 1 << 19:
        assert step_bytes(context) - weights == pytest.approx(key_bytes(context), abs=20)


def upper_flops(rows):
    """Of layers 21 to 39. Four of them have an indexer, and all contexts here are within its candidates."""
    attention = 1280 * HIDDEN + 32768 * 1280 + 512 * HIDDEN + 8192 * 4096 + HIDDEN * 8192
    mixture = 384 * HIDDEN + 7 * 3 * 2304 * HIDDEN
    values = 19 * (attention + mixture + 2 * 24 * 4 * HIDDEN) + 4 * (4096 * 1280 + 32 * HIDDEN)
    return sum(
        2 * values
        + 19 * ROW_FLOPS * (min(seen, WINDOW) + min(seen, TOP_K))
        + 4 * KEY_FLOPS * seen * (seen > TOP_K)
        for seen in (row + 0.5 for row in rows)
    )


@pytest.mark.parametrize(
    ("flags", "skipped"),
    [
        ((), range(8192 - 2414)),
        (("--prefill-tail", "short"), range(8192 - 128)),
        (("--max-num-batched-tokens", 4096), [*range(4096 - 2414), *range(4096, 8192 - 2414)]),
        (("--state-checkpoint-interval-tokens", 6400), range(6400 - 2414)),
        (("--max-num-batched-tokens", 2048), []),
    ],
    ids=["exact", "short", "two chunks", "a checkpoint", "short chunks"],
)
def test_a_prefills_upper_layers_run_only_on_tails(plan, flags, skipped):
    whole, cut = (
        plan(DEEPSEEK, *IDEAL, "--gpu-bf16-tflops", 0.001, *more).prefill_ms
        for more in (("--prefill-tail", "off"), flags)
    )
    assert (whole - cut) * 1e6 == pytest.approx(upper_flops(skipped), abs=2e6)


def test_the_tails_save_their_sums_too(plan):
    flags = *IDEAL, "-tp", 2, "--link-rate", KB_A_MS
    whole, cut = (plan(DEEPSEEK, *flags, "--prefill-tail", tail).prefill_ms for tail in ("off", "exact"))
    # Four upper indexers each take the other rank's four histograms, and its half of the winners.
    row_bytes = 19 * 2 * HIDDEN * 2 + 4 * (4 * 256 + 512 // 2) * 4
    assert (whole - cut) * 1000 == pytest.approx((8192 - 2414) * row_bytes, abs=2000)
