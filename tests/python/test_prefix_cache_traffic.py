"""The prefix cache of a hybrid model under long prompts, crowds, cancellations, resets and NaNs."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import scripted
from cache_checks import HOST_TIER, from_host, reset, settled_stats
from caching import CPU, INTERVAL, OFF, REQUEST, SLIM, Pair, Remembering, mtp, write_slim
from make_checkpoint import write_checkpoint
from scripted import COMPLETIONS
from serving import serve, wait_until

POISON = 900
either_way = pytest.mark.parametrize(
    "drafts", [pytest.param((), marks=pytest.mark.full), mtp(2)], ids=["plain", "mtp"]
)


def drawn(n, seed=0):
    return random.Random(seed).choices(range(POISON), k=n)


@pytest.fixture(scope="module")
def start(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slim")
    tensors = write_slim(folder)
    tensors["model.embed_tokens.weight"][POISON] = float("nan")
    tensors["lm_head.weight"][POISON] = 0  # so that it is never the likeliest
    write_checkpoint(folder, SLIM, tensors)

    @contextmanager
    def start_with(*flags):
        with serve(build_dir, folder, *CPU, *flags) as server:
            yield Pair(server, remembering)

    with serve(build_dir, folder, *CPU, *OFF) as cold:
        remembering = Remembering(cold)
        yield start_with


def test_reuse_reaches_close_to_where_prompts_part(start):
    prompts = [drawn(3000) + drawn(2000, seed) for seed in (1, 2, 3)]
    with start() as pair:
        # The second finds pages without a state, and leaves one for the third.
        assert [pair.reused(prompt, max_tokens=2) for prompt in prompts] == [0, 0, 2944]
        assert [pair.reused(drawn(300, 4)) for _ in range(2)] == [0, 256]
        stats = settled_stats(pair.server)
    assert (stats["requests"], stats["full_tokens"], stats["cached_tokens"]) == (5, 15600, 3200)
    assert (stats["hit"], stats["lost_to_checkpoint"]) == pytest.approx((3200 / 15600, 2944 / 15600))


@pytest.mark.parametrize(
    "budget", [63, pytest.param(64, marks=pytest.mark.full), pytest.param(65, marks=pytest.mark.full), 8192]
)
def test_states_carry_over_chunks_and_are_kept_within_them(start, budget):
    prompt = drawn(3000) + drawn(2000, 1)
    with start("--max-num-batched-tokens", budget, INTERVAL, 1000) as pair:
        assert pair.reused(prompt, max_tokens=2) == 0
        assert [pair.reused(prompt[:n]) for n in (1002, 2002)] == [1000, 2000]


@either_way
def test_a_recycled_slot_starts_empty(start, drafts):
    with start("--max-num-seqs", 1, "--kv-cache-tokens", 512, INTERVAL, 64, *drafts) as pair:
        for seed in range(3):
            assert pair.reused(drawn(400, seed)) == pair.reused([seed]) == 0


@either_way
def test_alone_among_others_cold_and_warm(start, drafts):
    crowd = [drawn(40 + 9 * i) + drawn(30, i + 1) for i in range(25)]
    with start("--max-num-batched-tokens", 200, *drafts) as pair:
        together = pair.ask(crowd)
        assert pair.reused(crowd) >= sum((len(prompt) - 1) // 64 * 64 - 32 for prompt in crowd)
        assert pair.reused(crowd[20]) > 0
        reset(pair.server)
        alone = pair.ask(crowd[20])
    assert alone["choices"][0]["logprobs"] == together["choices"][20]["logprobs"]


@either_way
@pytest.mark.parametrize("budget", [100, 4096])
def test_requests_that_arrive_together_compute_their_prefix_once(start, drafts, budget):
    with start("--max-num-batched-tokens", budget, *drafts) as pair:
        assert pair.reused([drawn(650) + drawn(70, seed) for seed in (1, 2, 3, 4)]) >= 3 * 640
        before = settled_stats(pair.server)["cached_tokens"]
        # Usage counts the prompt once, and that once it was computed.
        assert pair.reused(drawn(650, 5), n=4, temperature=1, seed=1, logit_bias={POISON: -100}) == 0
        assert settled_stats(pair.server)["cached_tokens"] - before >= 3 * 639


@either_way
def test_a_resend_reuses_a_cancelled_prefill(start, drafts):
    """The prompt would take minutes."""
    prompt, longer = drawn(250000), '{"max_position_embeddings": 262144}'
    with start("--hf-overrides", longer, "--max-num-batched-tokens", 50, INTERVAL, -1, *drafts) as pair:
        server = pair.server
        with scripted.connect(server, scripted.raw_post(COMPLETIONS, {"prompt": prompt, "stream": True})):
            wait_until(lambda: settled_stats(server)["device"]["pages"] >= 4, "a part of the prefill")
        wait_until(lambda: server.metrics()['request_success_total{finished_reason="abort"}'], "the abort")
        done = 64 * settled_stats(server)["device"]["pages"]
        assert pair.reused(prompt[: done + 200]) >= done >= 256


def test_salts_keep_requests_apart(start):
    salts = [None, "a", "b", "a\u00e9", "a" * 1024]
    with start(*HOST_TIER) as pair:
        assert [pair.reused(drawn(130), cache_salt=salt) for salt in salts] == [0] * len(salts)
        assert [pair.reused(drawn(130), cache_salt=salt) for salt in salts] == [128] * len(salts)
        reset(pair.server, keep_host_tier=True)
        assert [pair.reused(drawn(130), cache_salt=salt) for salt in ("c", "b")] == [0, 128]


@either_way
def test_checkpoints_without_a_slot_are_skipped_and_counted(start, drafts):
    flags = "--max-num-seqs", 2, "--kv-cache-tokens", 2048, "--max-num-batched-tokens", 2048, INTERVAL, 64
    with start(*flags, *drafts) as pair:
        prompts = [drawn(900, seed) for seed in (1, 2)]
        pair.ask(prompts)
        assert settled_stats(pair.server)["checkpoints_dropped"] > 0
        assert pair.reused(prompts) > 0


@either_way
def test_a_restore_stops_where_the_host_tier_has_both_halves(start, drafts):
    with start(*HOST_TIER, INTERVAL, 256, *drafts) as pair:
        pair.ask(drawn(600))
        reset(pair.server, keep_host_tier=True)
        assert pair.reused(drawn(500)) == from_host(pair.server) == 256
        assert settled_stats(pair.server)["lost_to_checkpoint_tokens"] == 448 - 256


@either_way
def test_a_full_host_tier_forgets_and_stays_right(start, drafts):
    prompts = [drawn(300, seed) for seed in range(12)]
    with start("--kv-offloading-size", 2 / 1024, INTERVAL, 128, *drafts) as pair:
        for prompt in prompts:
            pair.ask(prompt)
        stats = settled_stats(pair.server)
        assert stats["pages_saved"] > stats["host"]["capacity_pages"]
        reused = []
        for prompt in reversed(prompts):
            reset(pair.server, keep_host_tier=True)
            reused.append(pair.reused(prompt))
        assert min(reused) == 0 and max(reused) >= 255 and from_host(pair.server) == sum(reused)


@either_way
def test_resets_under_load_disturb_no_reply(start, drafts):
    prompts = [drawn(100 + 64 * (i % 3), i % 2) + drawn(20, 2 + i % 7) for i in range(42)]
    with (
        start("--max-num-seqs", 4, "--kv-cache-tokens", 640, *HOST_TIER, *drafts) as pair,
        ThreadPoolExecutor(6) as pool,
    ):
        jobs = [pool.submit(pair.reused, prompt, max_tokens=40) for prompt in prompts]
        for i, job in enumerate(jobs[::3]):
            job.result()
            pair.server.ask("/reset_prefix_cache", keep_host_tier=i % 3 > 0)
        assert sum(job.result() for job in jobs) > 0
        reset(pair.server)
        stats = settled_stats(pair.server)
        assert [stats[tier][held] for tier in ("device", "host") for held in ("pages", "checkpoints")] == [
            0
        ] * 4
        assert pair.server.metrics()["kv_cache_usage_perc"] == 0


@either_way
@pytest.mark.parametrize("budget", [64, 512])
def test_nothing_that_a_nan_has_touched_is_kept(start, drafts, budget):
    clean = drawn(400)
    tainted = {"prompt": [*clean[:100], POISON, *clean[101:]], **REQUEST}
    flags = "--max-num-batched-tokens", budget, "--max-num-seqs", 2, "--kv-cache-tokens", 512, INTERVAL, 64
    with start(*flags, *HOST_TIER, *drafts) as pair:
        for _ in range(2):
            assert pair.server.post(COMPLETIONS, tainted).status_code == 500
            stats = settled_stats(pair.server)
            assert all(
                stats[tier][held] <= 1 for tier in ("device", "host") for held in ("pages", "checkpoints")
            )
        assert pair.reused(clean) <= 64
        assert pair.reused(clean) == 384
        assert pair.server.post(COMPLETIONS, tainted).status_code == 500
        assert pair.reused(drawn(17, 1)) == 0
