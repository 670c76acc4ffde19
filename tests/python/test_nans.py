"""In every family, a token whose embedding is NaN fails the requests that run it, and leaves no trace."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from cache_checks import HOST_TIER, from_host, reset, settled_stats
from caching import CPU, INTERVAL, OFF, REQUEST, Pair, Remembering, answers_of
from drafting import FAVOURITES, rig_drafter
from make_checkpoint import random_tensors, write_checkpoint
from matrices import quick_and_full
from ranking import serve_ranks
from scripted import COMPLETIONS
from serving import serve
from sharding import divisible
from tainting import CLEAN, POISON, SMALL, assert_fails, held, poison, tainted_at
from tiny_models import write_tiny


@contextmanager
def serve_pair(build_dir, folder, name, n_drafts, flags=(), token=POISON):
    config, tensors = write_tiny(folder, name)
    drafter = (
        (*rig_drafter(folder, config, tensors), "--num-speculative-tokens", n_drafts) if n_drafts else ()
    )
    poison(folder, config, token)
    tested = *drafter, *HOST_TIER, INTERVAL, 64, "--max-num-batched-tokens", 96
    with (
        serve(build_dir, folder, *CPU, *SMALL, *flags, *OFF) as cold,
        serve(build_dir, folder, *CPU, *SMALL, *flags, *tested) as server,
    ):
        yield Pair(server, Remembering(cold))


FP8 = "--kv-cache-dtype", "fp8"
CASES = {
    "attention": ("llama", 0, FP8),
    "state": ("qwen3_5-untied", 0, ()),
    "experts-mtp": ("qwen3_5_moe", 3, FP8),
    "latents": ("kimi_linear", 0, FP8),
    "latents-dspark": ("kimi_k3", 3, ()),
    "indexer": ("glm_moe_dsa", 0, ()),
    "indexer-mtp": ("glm_moe_dsa", 3, FP8),
    "rings": ("deepseek_v41", 0, ()),
    "rings-dspark": ("deepseek_v41", 3, ()),
}
QUICK = ["indexer"]


@pytest.fixture(scope="module", params=quick_and_full(QUICK, [case for case in CASES if case not in QUICK]))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def running(build_dir, tmp_path_factory, case):
    with serve_pair(build_dir, tmp_path_factory.mktemp(case), *CASES[case]) as made:
        yield made


@pytest.fixture
def pair(running):
    reset(running.server)
    return running


@pytest.mark.parametrize(("position", "length"), [(3, 200), (3, 70), (63, 64)])
def test_nothing_is_cached_or_offloaded(pair, position, length):
    """The first is in a chunk that picks no token, and out of any window or selection of the last row."""
    before = settled_stats(pair.server)["pages_saved"]
    assert_fails(pair.server, tainted_at(position, length))
    assert held(pair.server) == [0] * 4
    assert settled_stats(pair.server)["pages_saved"] == before


def test_a_shared_start_stays_sound_in_both_tiers(pair):
    pair.ask(CLEAN[:140])
    before, loaded = held(pair.server), from_host(pair.server)
    assert_fails(pair.server, tainted_at(150))
    assert_fails(pair.server, tainted_at(191, 192))
    assert held(pair.server) == before
    reset(pair.server, keep_host_tier=True)
    pair.ask(CLEAN)
    assert from_host(pair.server) - loaded >= 127


def test_neighbours_and_followers_go_on(pair):
    """All have one start, so some wait for the prefill of one that fails. Later ones get its memory."""
    prompts = [tainted_at(130), CLEAN, tainted_at(130), CLEAN[:17], tainted_at(70), CLEAN[:135], CLEAN[:1]]
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda p: assert_fails(pair.server, p) if POISON in p else pair.ask(p), prompts))
    assert_fails(pair.server, CLEAN[:62], logit_bias={POISON: 100})
    pair.ask(CLEAN[:62])
    assert pair.server.metrics()["kv_cache_usage_perc"] == 0


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5_moe", "kimi_k3", "glm_moe_dsa", "deepseek_v41"])
def test_a_rejected_draft_that_is_nan_changes_nothing(build_dir, tmp_path, name):
    """The drafter mostly guesses one of two favourites. One is NaN, and the request never picks it."""
    broken, sound = FAVOURITES
    fields = {"logit_bias": {broken: -100, sound: 100}, "max_tokens": 70}
    with serve_pair(build_dir, tmp_path, name, 3, token=broken) as pair:
        reply = pair.ask(CLEAN[:50], **fields)["choices"][0]["token_ids"]
        assert pair.reused([*CLEAN[:50], *reply, 7], **fields) >= 64
        drafts = pair.server.get("/debug/mtp_stats").json()
        assert drafts["total_accepted_tokens"] < drafts["total_draft_tokens"]


@pytest.mark.full
def test_ranks_fail_the_same_request_and_go_on(build_dir, tmp_path):
    config = divisible("glm_moe_dsa", 2)
    write_checkpoint(tmp_path, config, random_tensors(config, torch.bfloat16))
    poison(tmp_path, config, POISON)
    with serve_ranks(build_dir, tmp_path, 2, *SMALL, *HOST_TIER, "--max-num-batched-tokens", 96) as group:
        before = group.ask(COMPLETIONS, prompt=CLEAN, **REQUEST)
        reset(group)
        assert_fails(group, tainted_at(3))
        assert held(group) == [0] * 4
        assert answers_of(group.ask(COMPLETIONS, prompt=CLEAN, **REQUEST)) == answers_of(before)
