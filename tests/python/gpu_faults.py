"""On the GPU too, a token whose embedding is NaN fails the requests that run it, and leaves no trace.

There a step is launched before the last one's result is known, and a NaN reaches earlier rows of its tile.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cache_checks import HOST_TIER, cached_tokens, from_host, reset, settled_stats
from caching import INTERVAL, REQUEST, answers_of
from drafting import rig_drafter
from scripted import COMPLETIONS
from serving import serve
from tainting import CLEAN, POISON, SMALL, assert_fails, held, poison, tainted_at
from tiny_models import write_tiny

FP8 = "--kv-cache-dtype", "fp8"
CASES = {
    "experts-mtp": ("qwen3_5_moe", 3, FP8),
    "latents": ("kimi_linear", 0, FP8),
    "latents-one-launch": ("kimi_k3", 0, ("--one-launch-layers", "on")),
    "indexer": ("glm_moe_dsa", 0, ()),
    "indexer-mtp": ("glm_moe_dsa", 3, FP8),
}


@pytest.fixture(scope="module", params=CASES)
def running(request, build_dir, tmp_path_factory, gpu):
    name, n_drafts, flags = CASES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    config, tensors = write_tiny(folder, name)
    if n_drafts:
        flags = *flags, *rig_drafter(folder, config, tensors), "--num-speculative-tokens", n_drafts
    poison(folder, config, POISON)
    tested = *HOST_TIER, INTERVAL, 64, "--max-num-batched-tokens", 96
    with serve(build_dir, folder, "--device", gpu, *SMALL, *flags, *tested) as server:
        yield server


@pytest.fixture
def server(running):
    reset(running)
    return running


def ask(server, prompt):
    settled_stats(server)
    return server.ask(COMPLETIONS, prompt=prompt, **REQUEST)


def ask_together(server, prompts):
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda p: (assert_fails if POISON in p else ask)(server, p), prompts))


@pytest.mark.parametrize(("position", "length"), [(3, 200), (3, 70), (63, 64)])
def test_nothing_is_cached_or_offloaded(server, position, length):
    sound = ask(server, CLEAN)
    reset(server)
    before = settled_stats(server)["pages_saved"]
    assert_fails(server, tainted_at(position, length))
    assert held(server) == [0] * 4
    assert settled_stats(server)["pages_saved"] == before
    assert answers_of(ask(server, CLEAN)) == answers_of(sound)


def test_a_shared_start_stays_sound_in_both_tiers(server):
    replies = []
    for faults in [], [tainted_at(150), tainted_at(191, 192)]:
        reset(server)
        ask(server, CLEAN[:140])
        before, loaded = held(server), from_host(server)
        for prompt in faults:
            assert_fails(server, prompt)
        assert held(server) == before
        reset(server, keep_host_tier=True)
        replies.append(ask(server, CLEAN))
        assert from_host(server) - loaded == cached_tokens(replies[-1]) >= 127
    assert answers_of(replies[0]) == answers_of(replies[1])


def test_neighbours_go_on_and_get_the_memory(server):
    """No two have the same start."""
    sound = ask(server, CLEAN[:62])
    for first in range(8):
        prompts = [tainted_at(130), CLEAN, tainted_at(3), CLEAN[:17], tainted_at(70), CLEAN[:135], CLEAN[:1]]
        ask_together(server, [[10 * first + i, *prompt] for i, prompt in enumerate(prompts)])
    assert_fails(server, CLEAN[:62], logit_bias={POISON: 100})
    reset(server)
    assert answers_of(ask(server, CLEAN[:62])) == answers_of(sound)
    server.wait_for_metric("kv_cache_usage_perc", 0)


@pytest.mark.parametrize("position", [66, 70, 90, 130, 140, 180])
def test_followers_go_on(server, position):
    """All have one start, so some find the prefill of one that fails while that is in flight."""
    for _ in range(8):
        reset(server)
        ask_together(server, [tainted_at(position), CLEAN, tainted_at(position), CLEAN[: position + 5]])
    server.wait_for_metric("kv_cache_usage_perc", 0)
