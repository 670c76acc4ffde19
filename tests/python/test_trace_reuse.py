"""Real agents' traces through the real scheduler and cache: see drivers/replay_traces.c."""

import json
import subprocess

import pytest
from matrices import quick_and_full

BLOCK = 64
SLOT_PAGES = 41  # Qwen3.8-27B's
AMPLE_PAGES = 1 << 21
H100_PAGES = 11000


def flatten(items, start=0.0):
    for item in items:
        if item["type"] == "subagent":
            yield from flatten(item["requests"], start + item["t"])
        else:
            yield start + item["t"], item


@pytest.fixture(scope="module")
def traces(shared):
    """Each trace's requests in order of time, with the tokens that its block ids allow to be reused."""
    found = []
    for number, path in enumerate(sorted((shared / "bench/data/traces").glob("*.json"))):
        seen, requests = set(), []
        for _, item in sorted(flatten(json.loads(path.read_text())["requests"]), key=lambda pair: pair[0]):
            blocks = [number << 32 | block for block in item["hash_ids"]]
            path_id, reusable = None, 0
            for block in blocks:
                path_id = hash((path_id, block))
                reusable += BLOCK * (path_id in seen)
                seen.add(path_id)
            requests.append({"in": item["in"], "out": item["out"], "blocks": blocks, "reusable": reusable})
        found.append(requests)
    assert len(found) == 15
    return found


def share_reused(build_dir, tmp_path, requests, **job):
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"slot_pages": SLOT_PAGES, "requests": requests, **job}))
    printed = subprocess.run(
        [build_dir / "drive_replay_traces", path], capture_output=True, check=True
    ).stdout
    cached = [int(line) for line in printed.split()]
    # A prompt's opening, and the first tokens of a block, may match by chance.
    assert all(n < request["reusable"] + 8 for n, request in zip(cached, requests, strict=True))
    share = sum(cached) / sum(request["reusable"] for request in requests)
    print(f"{job}: {share:.2%}")
    return share


def in_turns(traces):
    """All the conversations at once, one request of each in turn."""
    return [trace[i] for i in range(max(map(len, traces))) for trace in traces if i < len(trace)]


@pytest.mark.parametrize(
    ("n_drafts", "as_chat"),
    quick_and_full([(3, True)], [(0, False), (3, False), (0, True)]),
)
def test_ample_memory_reuses_nearly_all_that_the_ids_allow(build_dir, tmp_path, traces, n_drafts, as_chat):
    job = {"n_pages": AMPLE_PAGES, "n_drafts": n_drafts, "as_chat": as_chat}
    assert share_reused(build_dir, tmp_path, in_turns(traces), **job) >= 0.98


@pytest.mark.full
def test_the_host_tier_makes_up_for_a_small_pool(build_dir, tmp_path, traces):
    job = {"n_pages": H100_PAGES, "n_drafts": 3, "as_chat": True}
    alone = share_reused(build_dir, tmp_path, in_turns(traces), **job)
    with_tier = share_reused(build_dir, tmp_path, in_turns(traces), n_host_pages=3 * H100_PAGES, **job)
    assert alone < 0.98 <= with_tier
