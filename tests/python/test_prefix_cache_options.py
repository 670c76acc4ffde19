"""The prefix cache's flags, what they do to the memory, and its routes."""

import json
import os
import re
import subprocess

import pytest
from cache_checks import HOST_TIER, cached_tokens, reset, settled_stats
from caching import CPU, INTERVAL, OFF, write_slim
from scripted import COMPLETIONS
from serving import PATIENCE_SECONDS, serve

GIB = 1 << 30
SIZE = "--kv-offloading-size"
LMCACHE_SIZE = "LMCACHE_MAX_LOCAL_CPU_SIZE"
RESET = "/reset_prefix_cache"


def connector(name, role="kv_both", extra=None, **more):
    config = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra, **more}
    return "--kv-transfer-config", json.dumps(config)


ATOM = connector("lmcache_offload", "offload")


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    write_slim(folder := tmp_path_factory.mktemp("slim"))
    return folder


@pytest.fixture
def kaon(build_dir):
    def run(*words, env=None, refuses=False):
        own = {name: value for name, value in os.environ.items() if not name.startswith("LMCACHE_")}
        command = [build_dir / "kaon", *map(str, words)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, env=own | (env or {})
        )
        assert done.returncode in ((1, 2) if refuses else (0,)), done.stderr
        return done.stderr if refuses else done.stdout

    return run


@pytest.fixture
def plan(kaon, shared, tmp_path):
    """Of the 27B shape: a page is 4 MiB."""
    (tmp_path / "config.json").symlink_to(shared / "models/configs/Qwen3.8-27B-FP8.reconstructed.json")
    return lambda *flags, **options: kaon("plan", tmp_path, *flags, **options)


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ((SIZE, 1.5), {LMCACHE_SIZE: "not for us"}),
        (ATOM, {"LMCACHE_LOCAL_CPU": "True", LMCACHE_SIZE: "1.5", "LMCACHE_CHUNK_SIZE": "256"}),
        ((*ATOM, SIZE, 1.5), {LMCACHE_SIZE: "1.50"}),
        ((*connector("LMCacheConnectorV1"), SIZE, 1.5), {}),
        (
            connector(
                "LMCacheConnectorV1", extra={"lmcache.local_cpu": True, "lmcache.max_local_cpu_size": 1.5}
            ),
            {},
        ),
        (
            connector(
                "SimpleCPUOffloadConnector", extra={"cpu_bytes_to_use": 3 * GIB // 2, "lazy_offload": True}
            ),
            {},
        ),
        (connector("SimpleCPUOffloadConnector", extra={"cpu_bytes_to_use_per_rank": str(3 * GIB // 2)}), {}),
        (connector("OffloadingConnector", extra={"cpu_bytes_to_use": 1.5 * GIB, "block_size": 64}), {}),
    ],
)
def test_every_spelling_gives_the_same_host_tier(plan, flags, env):
    assert "host tier of 1.50 GiB" in plan(*flags, env=env)


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ((SIZE, 0.1), {}, f"{SIZE} gives the host tier 0.1 GiB, and one state and one page need 0.1"),
        (ATOM, {LMCACHE_SIZE: "1e-12"}, f"{LMCACHE_SIZE} gives the host tier"),
        ((SIZE, 1, *OFF), {}, "--no-enable-prefix-caching turns off"),
        ((SIZE, 1, INTERVAL, 0), {}, f"{INTERVAL} 0 turns off"),
        ((INTERVAL, 63), {}, "must be -1, 0 or at least 64, not 63"),
        (ATOM, {}, f"needs a size: set the variable {LMCACHE_SIZE}"),
        (connector("OffloadingConnector"), {LMCACHE_SIZE: "1"}, "needs a size: set cpu_bytes_to_use"),
        ((*ATOM, SIZE, 2), {LMCACHE_SIZE: "1"}, f"{LMCACHE_SIZE} asks for 1 GiB, and {SIZE} for 2 GiB"),
        (ATOM, {LMCACHE_SIZE: "32GB"}, "must be a number, not '32GB'"),
        (ATOM, {LMCACHE_SIZE: "nan"}, "must be above 0"),
        (ATOM, {LMCACHE_SIZE: "1", "LMCACHE_LOCAL_CPU": "False"}, "LMCACHE_LOCAL_CPU is 'False'"),
        (ATOM, {LMCACHE_SIZE: "1", "LMCACHE_LOCAL_DISK": "cache"}, "LMCACHE_LOCAL_DISK is not supported"),
        (ATOM, {"LMCACHE_CONFIG_FILE": "cache.yaml"}, "LMCACHE_CONFIG_FILE is not supported"),
        (connector("NixlConnector"), {}, "kv_connector is 'NixlConnector'"),
        (connector(None), {}, "names no kv_connector"),
        (connector("LMCacheConnectorV1", "kv_producer"), {}, "kv_role is 'kv_producer'"),
        (connector("OffloadingConnector", kv_rank=1), {}, "'kv_rank' is not supported"),
        (connector("OffloadingConnector", kv_load_failure_policy="fail"), {}, "only recompute"),
        (
            connector("OffloadingConnector", extra={"num_cpu_blocks": 9}),
            {},
            "'num_cpu_blocks' is not supported",
        ),
        (connector("OffloadingConnector", extra={"cpu_bytes_to_use": -1}), {}, "must be above 0"),
        (
            connector("OffloadingConnector", extra={"cpu_bytes_to_use": [1]}),
            {},
            "must be a number, not an array",
        ),
        (connector("OffloadingConnector", extra=3), {}, "kv_connector_extra_config must be an object"),
        (("--kv-transfer-config", "[]"), {}, "must be a JSON object"),
        (("--kv-transfer-config", "{offload}"), {}, "--kv-transfer-config"),
    ],
)
def test_a_bad_setting_is_refused_by_name(plan, flags, env, cause):
    assert cause in plan(*flags, env=env, refuses=True)


def test_a_tier_too_small_or_too_large_stops_the_start(kaon, slim):
    start = "serve", slim, "--port", 0, *CPU, SIZE
    assert "one state and one page need" in kaon(*start, 5e-5, refuses=True)
    assert "host tier of 1000000.00 GiB, and this machine has" in kaon(*start, 1e6, refuses=True)


def test_checkpoints_get_slots_as_far_as_memory_allows(plan):
    def n_slots(n_seqs):
        return int(re.search(r"(\d+) slots", plan("--kv-cache-tokens", 65536, "--max-num-seqs", n_seqs))[1])

    assert n_slots(16) == 64
    assert 128 < n_slots(128) < 512


def test_a_launch_that_just_fits_without_the_cache_starts_with_it(plan):
    """A page is 4 MiB, and the cache adds one to each slot."""
    seqs = "--max-num-seqs", 128
    sizes = re.search(
        r"sequences ([\d.]+) GiB, but ([\d.]+) GiB are left",
        plan(*seqs, *OFF, "--kv-cache-tokens", 1 << 30, refuses=True),
    )
    tokens = int((float(sizes[2]) - float(sizes[1]) - 0.02) * 256) * 64
    plan(*seqs, *OFF, "--kv-cache-tokens", tokens)
    assert 120 < int(re.search(r"(\d+) slots", plan(*seqs, "--kv-cache-tokens", tokens))[1]) < 128
    assert "too little memory" in plan(*seqs, "--kv-cache-tokens", tokens + 1024, refuses=True)


def test_a_gpus_pool_outgrows_its_sequences_only_to_cache(plan):
    def pool_gib(*flags):
        return float(
            re.search(r"\ncache +([\d.]+) GiB", plan("--max-num-seqs", 1, "--max-model-len", 1024, *flags))[1]
        )

    assert pool_gib(*OFF) == pool_gib(INTERVAL, 0) < 1 and pool_gib() > 38


@pytest.mark.parametrize("flags", [OFF, (INTERVAL, 0)], ids=str)
def test_a_cache_that_is_off_says_so_and_reuses_nothing(build_dir, slim, flags):
    with serve(build_dir, slim, *CPU, *flags) as server:
        assert [cached_tokens(server.ask(COMPLETIONS, prompt=[1] * 200)) for _ in range(2)] == [0, 0]
        assert server.post(RESET).json() == {"success": True}
        assert not settled_stats(server)["enabled"] and "prefix cache: off" in server.log
        metrics = server.metrics()
    assert metrics["prefix_cache_queries_total"] == metrics["external_prefix_cache_queries_total"] == 0
    assert metrics['prompt_tokens_by_source_total{source="local_compute"}'] == 400


def test_a_model_without_state_needs_no_checkpoints(kaon, tmp_path):
    write_slim(tmp_path, layer_types=["full_attention"] * 2)
    assert "Prefix cache: on; no host tier." in kaon("plan", tmp_path, INTERVAL, 0)


@pytest.fixture(scope="module")
def server(build_dir, slim):
    with serve(build_dir, slim, *CPU, *HOST_TIER, "--max-num-seqs", 1) as running:
        yield running


def reused(server):
    return cached_tokens(server.ask(COMPLETIONS, prompt=[1] * 200, max_tokens=1))


def test_a_cpus_pool_is_bounded(server):
    assert 0 < float(re.search(r" cache: ([\d.]+) GiB", server.log)[1]) <= 4
    assert "host tier of 0.50 GiB" in server.log


def test_metrics_tell_the_sources_apart(server):
    reset(server)
    before = server.metrics()
    assert [reused(server) for _ in range(3)] == [0, 192, 192]
    reset(server, keep_host_tier=True)
    assert reused(server) == 192
    wanted = {
        "prompt_tokens_total": 800,
        "prefix_cache_queries_total": 800,
        "prefix_cache_hits_total": 384,
        "external_prefix_cache_queries_total": 416,
        "external_prefix_cache_hits_total": 192,
        'prompt_tokens_by_source_total{source="local_compute"}': 224,
        'prompt_tokens_by_source_total{source="local_cache_hit"}': 384,
        'prompt_tokens_by_source_total{source="external_kv_transfer"}': 192,
    }
    after = server.metrics()
    assert {name: after[name] - before[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("query", "body", "status", "tiers_left"),
    [
        ("", None, 200, []),
        ("", {}, 200, []),
        ("", {"keep_host_tier": True}, 200, ["host"]),
        ("?reset_external=true&reset_running_requests=True", None, 200, []),
        ("?reset_external=false", None, 200, ["host"]),
        ("?reset_external=0", {"keep_host_tier": True}, 200, ["host"]),
        ("?reset_external=true", {"keep_host_tier": True}, 400, ["device", "host"]),
        ("?reset_external=perhaps", None, 400, ["device", "host"]),
        ("?reset_external", None, 400, ["device", "host"]),
        ("", {"keep_host_tier": "yes"}, 400, ["device", "host"]),
    ],
)
def test_a_reset_empties_the_tiers_that_it_names(server, query, body, status, tiers_left):
    reused(server)
    settled_stats(server)
    assert server.post(RESET + query, body).status_code == status
    stats = settled_stats(server)
    assert [
        tier for tier in ("device", "host") if stats[tier]["pages"] + stats[tier]["checkpoints"]
    ] == tiers_left
    assert reused(server) == (192 if tiers_left else 0)


def test_the_caches_routes_need_the_key(build_dir, slim):
    with serve(build_dir, slim, *CPU, "--api-key", "secret") as server:
        assert server.get("/debug/cache_stats").status_code == server.post(RESET).status_code == 401
        assert server.post(RESET, headers={"x-api-key": "secret"}).status_code == 200
