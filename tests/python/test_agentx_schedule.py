"""The replay's reader and schedule on a made-up clock, where a turn takes `out` seconds."""

import json
import random
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
from conftest import ROOT
from weka import all_turns, chain, subagent, trace, turn, write

# While this plays, the system is never idle.
BUSY = trace([turn(0, [1], out=100_000)], "busy")


@pytest.fixture
def drive(build_dir):
    def run(path, lanes=1, warmups=None, scale=1, duration="inf", grace=0, seed=42):
        words = [path, lanes, int(warmups is None), warmups or 0, scale, duration, grace, seed]
        command = [build_dir / "drive_agentx_schedule", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)

    return run


@pytest.fixture
def play(drive, tmp_path):
    """Plays each trace once, unless `warmups` is given."""

    def run(*traces, path=None, **options):
        done = drive(path or write(tmp_path / "t.jsonl", *traces), **options)
        assert done.returncode == 0, done.stderr
        result = SimpleNamespace(sent=[])
        for line in map(json.loads, done.stdout.splitlines()):
            if "at" in line:
                result.sent.append(SimpleNamespace(**line))
            else:
                vars(result).update(line)
        return result

    return run


def times(run, agent=0, name="a"):
    return [sent.at for sent in run.sent if (sent.trace, sent.agent) == (name, agent)]


def agents(run):
    """The turns of each agent, by their places in the file."""
    numbers = sorted({sent.agent for sent in run.sent})
    return [[sent.place for sent in run.sent if sent.agent == number] for number in numbers]


@pytest.mark.parametrize(("scale", "expected"), [(1, [0, 8, 13]), (0.5, [0, 6, 10.5]), (0, [0, 4, 8])])
def test_a_turn_follows_the_end_of_the_last_by_the_recorded_gap(play, scale, expected):
    assert times(play(trace(chain([100, 106, 109], out=4, api_time=2)), scale=scale)) == expected


def test_an_idle_system_waits_ten_seconds_and_keeps_the_distance_between_timers(play):
    run = play(trace(chain([0, 100])), trace(chain([0, 104]), "b"), lanes=2)
    assert (times(run), times(run, name="b")) == ([0, 11], [0, 15])


def test_a_gap_is_not_capped_while_others_run_until_its_tree_has_idled_300_seconds(play):
    requests = [*chain([0, 250, 1300]), subagent(1250, 1, chain([0], 100))]
    run = play(trace(requests), BUSY, lanes=2)
    assert (times(run), times(run, 1)) == ([0, 251, 602], [552])


def test_a_tree_with_a_running_child_is_not_idle(play):
    requests = [*chain([0, 1000]), subagent(1, 5000, chain([0], 100, out=5000))]
    assert times(play(trace(requests))) == [0, 1001]


@pytest.mark.parametrize("origin", [0, 3], ids=["relative", "absolute"])
def test_siblings_overlap_and_the_first_turn_after_their_end_waits(play, origin):
    slow = subagent(3, 6, chain([origin, origin + 4], 100, out=20))
    quick = subagent(4, 1, chain([0], 200))
    first, *rest = chain([0, 6, 9, 10], api_time=1, out=2)
    run = play(trace([first, slow, quick, *rest]))
    assert (times(run, 1), times(run, 2)) == ([4, 28], [5])
    assert times(run) == [0, 7, 48, 50]


def test_a_join_does_not_shorten_the_think_time(play):
    run = play(trace([*chain([0, 9]), subagent(1, 2, chain([0], 100))]))
    assert times(run) == [0, 10]


@pytest.mark.parametrize(("api_time", "expected"), [(1, [0, 52, 55]), (3, [0, 4, 52])])
def test_a_child_without_a_duration_ends_with_its_last_request(play, api_time, expected):
    child = subagent(1, None, chain([0], 100, out=50, api_time=api_time))
    assert times(play(trace([*chain([0, 3, 5]), child]))) == expected


def test_a_child_that_began_during_a_turn_does_not_wait_for_its_end(play):
    run = play(trace([turn(0, [1], out=30, api_time=5), subagent(2, 1, chain([0], 100))]))
    assert times(run, 1) == [2]


def test_a_lane_waits_for_a_child_in_the_background_and_drops_one_with_no_earlier_turn(play):
    requests = [subagent(1, 1, chain([0], 200)), *chain([5, 7]), subagent(6, 99, chain([0], 100, out=40))]
    run = play(trace(requests), trace(chain([0]), "b"))
    assert (times(run), times(run, 1), times(run, name="b"), len(run.sent)) == ([0, 3], [2], [42], 4)


def test_a_child_may_have_children(play):
    inner = subagent(1, 1, chain([0], 200, out=9))
    run = play(trace([*chain([0, 8]), subagent(2, 5, [*chain([0, 3], 100), inner])]))
    assert [times(run, agent) for agent in range(3)] == [[0, 15], [3, 14], [5]]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([turn(5, [1, 2, 3, 4, 5]), turn(6, [1, 2, 3, 4, 5, 6])], [[0, 1, 2, 3]]),
        ([turn(5, [1, 2, 3, 4, 5], model="small"), turn(6, [1, 2, 3, 4, 6])], [[0, 1, 3], [2]]),
        ([turn(2, [1, 2, 3, 4, 5]), turn(6, [1, 2, 3, 4, 6])], [[0, 1, 3], [2]]),
        ([turn(5, [1, 9]), turn(6, [1, 9, 10])], [[0, 1, 2, 3]]),
        ([turn(5, [1, 9]), turn(6, [1, 2, 3, 4, 5]), turn(7, [1, 9, 10])], [[0, 1, 3], [2, 4]]),
        ([turn(5, [1, 2, 7], model="small"), turn(6, [1, 2, 7, 8])], [[0, 1], [2], [3]]),
        ([turn(5, [8, 9])], [[0, 1], [2]]),
        ([turn(5000, [1, 9])], [[0, 1], [2]]),
        ([turn(5, [], tail=7), turn(6, [1, 2, 3, 4, 5])], [[0, 1, 2, 3]]),
    ],
    ids=["extends", "model", "overlaps", "compacts", "forks", "closer", "unrelated", "much-later", "no-ids"],
)
def test_a_flat_list_is_split_into_agents(play, later, expected):
    assert agents(play(trace([turn(0, [1, 2]), turn(1, [1, 2, 3, 4], api_time=3), *later]))) == expected


def test_an_opening_request_for_a_title_does_not_become_the_root(play):
    assert agents(play(trace([turn(0, [99], model="small"), *chain([1, 2])]))) == [[0, 1, 2]]


def test_lanes_start_in_the_middle_half_and_restore_the_turn_before(play):
    traces = [trace(chain(range(101)))]
    run = play(*traces, lanes=200, warmups=3, duration=2)
    starts = []
    for lane in range(200):
        sent = [(s.turn, s.warmup, s.at) for s in run.sent if s.lane == lane]
        starts.append(first := sent[0][0])
        assert sent == [*((first + i, True, i) for i in range(4)), (first + 4, False, 5)]
    assert (run.measuring, min(starts), max(starts)) == (4, 25, 74)
    assert 45 < sum(starts) / 200 < 55
    assert play(*traces, lanes=200, warmups=3, duration=2) == run
    assert play(*traces, lanes=200, warmups=3, duration=2, seed=1) != run


def test_only_the_agents_alive_at_the_instant_are_restored(play):
    over, alive = subagent(2, 1, chain([0], 100)), subagent(3, 90, chain([0, 1, 80], 200))
    run = play(
        trace([*chain([0, 1, 100]), over, alive, subagent(90, 1, chain([0], 300))]), warmups=0, duration=30
    )
    assert sorted((s.agent, s.turn) for s in run.sent if s.warmup) == [(0, 1), (2, 1)]
    measured = [(s.agent, s.turn, s.at) for s in run.sent if not s.warmup and s.play == 0]
    start = measured[0][2]
    assert measured == [(2, 2, start), (3, 0, pytest.approx(start + 7)), (0, 2, pytest.approx(start + 17))]


def test_a_warm_up_goes_on_into_the_next_trace_and_traces_repeat(play):
    run = play(trace(chain([0, 1])), trace(chain([0]), "b"), warmups=2, duration=4)
    warm = [("a", 0, 0, True), ("a", 0, 1, True), ("b", 1, 0, True)]
    measured = [("a", 2, 0, False), ("a", 2, 1, False), ("b", 3, 0, False)]
    assert [(s.trace, s.play, s.turn, s.warmup) for s in run.sent] == warm + measured


def test_the_warm_up_is_awaited_for_1800_seconds_at_most(play):
    assert play(trace(chain([0, 1], out=5000)), warmups=0, duration=1).measuring == 1800


@pytest.mark.parametrize(("grace", "over", "cut_off"), [(30, 17, 0), (2, 12, 1)])
def test_nothing_is_sent_after_the_duration_and_the_drain_is_bounded(play, grace, over, cut_off):
    run = play(trace(chain([0, 1, 2], out=8)), duration=10, grace=grace)
    assert (times(run), run.over, run.cut_off) == ([0, 9], over, cut_off)


def random_list(rng, depth):
    items = []
    for _ in range(rng.randint(1, 7)):
        ids = [rng.randint(1, 2) for _ in range(rng.randint(0, 4))]
        items.append(turn(rng.randint(0, 500), ids, rng.randint(1, 9), rng.choice([0, 5, 200])))
    items[0]["t"] = 0
    for _ in range(rng.randint(0, depth)):
        items.append(subagent(rng.randint(1, 500), rng.choice([None, 0, 90]), random_list(rng, depth - 1)))
    return items


@pytest.mark.parametrize("warmups", [None, 0, 5])
def test_tangled_traces_never_stall_or_skip_a_turn(play, warmups):
    rng = random.Random(warmups or 9)
    traces = [trace(random_list(rng, 2), str(i)) for i in range(40)]
    run = play(*traces, lanes=5, warmups=warmups, duration="inf" if warmups is None else 20_000)
    for number in range(0 if warmups is None else 5, 40):
        places = [sent.place for sent in run.sent if sent.play == number]
        assert sorted(places) == list(range(len(all_turns(traces[number]))))
    assert max(Counter((sent.play, sent.place) for sent in run.sent).values()) == 1


TWO = [trace([*chain([0, 4]), subagent(1, 1, chain([0], 100))]), trace(chain([0, 2]), "b")]
SAVED = {
    "pretty-crlf-bom": "\ufeff" + "\n".join(json.dumps(one, indent=2) for one in TWO).replace("\n", "\r\n"),
    "blank-lines": "\n\n" + "\n \n".join(map(json.dumps, TWO)) + "\n\n",
    "joined-files": "".join("\ufeff" + json.dumps(one) for one in TWO),
    "array": json.dumps(TWO),
    "reals": json.dumps(json.loads(json.dumps(TWO), parse_int=float)),
}


@pytest.mark.parametrize("form", SAVED)
def test_traces_read_the_same_however_they_were_saved(play, tmp_path, form):
    (tmp_path / "saved").write_bytes(SAVED[form].encode())
    assert play(path=tmp_path / "saved") == play(*TWO)


def test_a_folder_is_read_in_the_order_of_its_names(play, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    write(folder / "2.JSON", TWO[1])
    write(folder / "1.jsonl", TWO[0])
    for stray in ["README.md", "._1.json"]:
        (folder / stray).write_text("not a trace")
    assert play(path=folder) == play(*TWO)


def second(**changes):
    inner = [turn(0, [7]), turn(1, [7, 8]) | changes]
    return json.dumps(TWO[1]) + "\n\n" + json.dumps(trace([turn(0, [1]), subagent(1, 1, inner)]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (second(out=None), ':3: requests[1]: requests[1]: "out" is missing'),
        (second(out="5"), ":3: requests[1]: requests[1]: out must be an integer, not a string"),
        (second(t=-1), ":3: requests[1]: requests[1]: t must be from 0"),
        (second(type="x"), ':3: requests[1]: requests[1]: type must be "n", "s" or "subagent", not "x"'),
        (second(hash_ids=[7, "8"]), ":3: requests[1]: requests[1]: hash_ids[1] must be an integer"),
        (second(**{"in": 1 << 30}), ":3: requests[1]: requests[1]: in must be from 0 to 16777216"),
        (second()[:-5], ":3: not valid JSON"),
        ('\n{"id": "a",\n// why\n}', ":3: not valid JSON"),
        (json.dumps(TWO[1]) * 2, ':1: an earlier trace has the id "b" too'),
        (json.dumps(trace([])), ":1: the trace has no request of its own"),
        ('{"id": "a"}', ":1: requests must be an array"),
        ("[3]", ":1: [0]: a trace must be an object"),
        ("[]", " holds no trace"),
        ("\r\n", " is empty"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_error_names_the_file_the_place_and_the_cause(drive, tmp_path, text, message):
    (path := tmp_path / "bad.json").write_text(text)
    done = drive(path)
    assert done.returncode == 1
    assert f"{path}{message}" in done.stderr


AIPERF_SPLIT = """
import json, sys
from aiperf.dataset.loader.weka_agent_chains import detect_agent_chains
from aiperf.dataset.loader.weka_trace import _split_off_preamble
from aiperf.dataset.loader.weka_trace_models import WekaNormalRequest
for turns in json.load(sys.stdin):
    opening, rest = _split_off_preamble([(i, WekaNormalRequest(**turn)) for i, turn in enumerate(turns)])
    found = detect_agent_chains(rest)
    main, *others = (found.chains[c].requests for c in [found.main_index, *found.worker_indices])
    print([[i for i, _ in requests] for requests in [opening + main, *others]])
"""


@pytest.mark.full
def test_the_real_lists_split_as_in_aiperf(play, shared):
    lists = []
    for path in sorted(shared.glob("bench/data/traces*/*.json")):
        whole = json.loads(path.read_text())
        for owner in [whole, *(item for item in whole["requests"] if item["type"] == "subagent")]:
            turns = [item for item in owner["requests"] if item["type"] != "subagent"]
            lists.append([turn(t["t"], t["hash_ids"], 1, t.get("api_time", 0), 0, t["model"]) for t in turns])
    venv = subprocess.check_output([ROOT / "scripts/client-venv.sh", "aiperf"], text=True).strip()
    theirs = subprocess.check_output(
        [f"{venv}/bin/python", "-c", AIPERF_SPLIT], input=json.dumps(lists).encode()
    )
    assert len(lists) == 28
    assert [agents(play(trace(turns))) for turns in lists] == list(map(json.loads, theirs.splitlines()))
