"""`kaon bench sweep` when things go wrong: failures, time limits, signals, and resuming."""

import os
import shutil
import signal

import pytest
from mock_server import Mock
from serving import growing_limits, wait_until
from sweeping import children, entry, fixed, is_alive, replayed, row


def endless(concurrency):
    """A point whose warm-up alone asks for millions of tokens."""
    return entry(fixed(row(concurrency, kaon={"load": {"warmups-per-client": 1000}}), osl=2000))


def find_children(process, concurrency):
    """The ids of the server and of the load, once both run."""

    def look():
        assert process.poll() is None, process.stderr.read()
        found = children(process)
        servers = [pid for pid, words in found.items() if "serve" in words]
        loads = [
            pid for pid, words in found.items() if f"--max-concurrency {concurrency} " in " ".join(words)
        ]
        return servers and loads and servers + loads

    return wait_until(look, "the load to start")


def concurrencies(results):
    return [result["conc"] for result in results]


def test_a_failed_point_is_recorded_and_tried_again(sweep):
    late = {"server": {"--chat-template": "./late.jinja"}}
    mistyped = {"server": {"--max-num-seq": 4}}
    sweep.write(a=entry(replayed(row(1, kaon=late), row(2, kaon=mistyped), row(3)))).run(status=1)
    assert "2 of 3 points failed" in sweep.stderr and concurrencies(sweep.read("agg")) == [3]
    missing, unknown = (failure["kaon"] for failure in sweep.read("failed"))
    assert "the server exited with status 1" in missing["error"] and "late.jinja" in missing["error"]
    assert "status 2: unknown option --max-num-seq" in unknown["error"]
    assert "see `kaon serve --help`" in unknown["server_log"][-1] and unknown["stage"] == "replay"
    assert "unknown option" in (sweep.out / "report.html").read_text()

    (sweep.folder / "late.jinja").write_text("{{ messages[0].content }}")
    assert "1 of 2 points to run" in sweep.run("--conc", 1, 3).stderr
    assert concurrencies(sweep.read("agg")) == [1, 3] and concurrencies(sweep.read("failed")) == [2]


def test_an_eval_that_cannot_run_keeps_the_load(sweep):
    questions = sweep.folder / "q.jsonl"
    questions.write_text("not JSON\n")
    settings = {"eval": {"at": [1], "data": "q.jsonl", "shots": 0, "threshold": 0}}
    sweep.write(a=entry(fixed(row(1)), settings)).run(status=1)
    (failure,), (measured,) = sweep.read("failed"), sweep.read("agg")
    assert failure["kaon"]["stage"] == "eval" and "q.jsonl" in failure["kaon"]["error"]
    questions.write_text('{"question": "Hello?", "answer": "#### 7"}\n')
    sweep.run()
    assert (sweep.read("agg"), sweep.read("failed"), len(sweep.read("eval"))) == ([measured], [], 1)


def test_an_eval_does_not_clear_the_failure_of_its_load(sweep):
    settings = {"server": {"--load-dummy": True, "--max-num-seq": 4}, "eval": {"at": [1]}}
    (failure,) = sweep.write(a=entry(fixed(row(1)), settings)).run(status=1).read("failed")
    sweep.run("--evals-only")
    assert (sweep.read("failed"), len(sweep.read("eval"))) == ([failure], 1)


def test_a_failed_eval_does_not_replace_the_failure_of_its_load(sweep):
    (sweep.folder / "q.jsonl").write_text("not JSON\n")
    settings = {"server": {"--max-num-seq": 4}, "eval": {"at": [1], "data": "q.jsonl", "threshold": 0}}
    (failure,) = sweep.write(a=entry(fixed(row(1)), settings)).run(status=1).read("failed")
    assert failure["kaon"]["stage"] != "eval"
    assert sweep.run("--evals-only", status=1).read("failed") == [failure]


@pytest.mark.parametrize(("victim", "name"), [(0, "server"), (1, "load")])
def test_a_child_that_dies_fails_only_its_point(sweep, victim, name):
    process = sweep.write(a=endless(1), b=entry(replayed(row(2)))).start()
    pids = find_children(process, 1)
    # The other one is then deaf to the death, so only the sweep can notice it.
    os.kill(pids[1 - victim], signal.SIGSTOP)
    os.kill(pids[victim], signal.SIGKILL)
    sweep.finish(process, status=1)
    assert sweep.read("failed")[0]["kaon"]["error"].startswith(f"the {name} was ended by signal 9")
    assert sweep.read("failed")[0]["kaon"]["stage"] == "load"
    assert concurrencies(sweep.read("agg")) == [2] and not any(map(is_alive, pids))


def test_a_load_has_a_time_limit(sweep):
    sweep.write(a=endless(1)).run("--point-timeout", 0.1, status=1)
    assert sweep.read("failed")[0]["kaon"]["error"] == "the load did not end within 0.1 s"


def test_a_start_has_a_time_limit(sweep):
    # Nobody writes to this pipe, so the server never gets past reading its template.
    os.mkfifo(sweep.folder / "never.jinja")
    stuck = {"server": {"--chat-template": "./never.jinja"}}
    sweep.write(a=entry(fixed(row(1, kaon=stuck)))).run("--startup-timeout", 0.3, status=1)
    assert sweep.read("failed")[0]["kaon"]["error"] == "the server was not listening after 0.3 s"
    sweep.write(a=entry(fixed(row(1))))
    with Mock(None) as mock:
        mock.unhealthy_polls = 10**9
        for seconds in growing_limits(0.1):
            sweep.run("--url", mock.url, "--startup-timeout", seconds, status=1)
            if "hung up on" not in (error := sweep.read("failed")[0]["kaon"]["error"]):
                break
        assert f"not healthy after {seconds} s: HTTP 503" in error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGABRT, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_loses_no_result(sweep, number):
    process = sweep.write(a=entry(replayed(row(1))), b=endless(2)).start()
    pids = find_children(process, 2)
    before = sweep.snapshot()
    assert "another sweep is using" in sweep.run(status=1).stderr
    process.send_signal(number)
    sweep.finish(process, status=-number)
    if number in (signal.SIGINT, signal.SIGTERM):
        assert "interrupted with 1 of 2 points left" in sweep.stderr and not any(map(is_alive, pids))
    wait_until(lambda: not any(map(is_alive, pids)), "the children to end")
    assert sweep.snapshot() == before and concurrencies(sweep.read("agg")) == [1]

    process = sweep.start()
    find_children(process, 2)
    process.terminate()
    assert "1 of 2 points to run" in sweep.finish(process, status=-signal.SIGTERM).stderr
    assert sweep.snapshot() == before


def test_only_what_changed_runs_again(sweep):
    sweep.write(a=entry(fixed(row(1))), b=entry(fixed(row(1), isl=20))).run()
    before, old = sweep.snapshot(), sweep.read("agg")
    sweep.write(a=entry(fixed(row(1, 2))), b=entry(fixed(row(1), isl=24))).run()
    assert "2 of 3 points to run" in sweep.stderr
    assert [(result["isl"], result["conc"]) for result in sweep.read("agg")] == [(16, 1), (16, 2), (24, 1)]
    assert all(sweep.snapshot()[name] == file for name, file in before.items() if "_a_" in name)
    assert sweep.read("agg", "superseded/1") == old[1:] and len(sweep.read("raw", "superseded/1")) == 1
    assert len(list(sweep.out.glob("superseded/1/logs/b_*/load.log"))) == 1

    assert "1 of 1 points to run" in sweep.run("--entry", "a", "--conc", 1, "--rerun").stderr
    assert sweep.read("agg", "superseded/2") == old[:1] and len(sweep.read("agg")) == 3


def test_a_new_row_does_not_overwrite_the_one_whose_name_it_takes(sweep):
    (old,) = sweep.write(a=entry(replayed(row(1)))).run().read("agg")
    sweep.write(a=entry(replayed(row(1, kaon={"server": {"--max-num-seqs": 1}}), row(1)))).run()
    assert "1 of 2 points to run" in sweep.stderr
    kept, new = sweep.read("agg")
    assert kept == old and new["recipe_fingerprint"] != old["recipe_fingerprint"]


def test_a_folder_that_cannot_be_resumed_is_left_as_it_is(sweep):
    before = sweep.write(a=entry(replayed(row(1)))).run().snapshot()
    (sweep.folder / "link").symlink_to(sweep.model)
    assert "0 of 1 points to run" in sweep.run("--model", "link").stderr
    assert "was measured with another" in sweep.run("--model", sweep.folder, status=1).stderr
    assert sweep.snapshot() == before
    (sweep.out / "agg_cut.json").write_text('{"conc":')
    assert "agg_cut.json" in sweep.run(status=1).stderr
    assert before.items() < sweep.snapshot().items()


def test_two_builds_never_share_a_curve(sweep):
    before = sweep.write(a=entry(replayed(row(1, 2)))).run("--conc", 1).snapshot()
    sweep.kaon = shutil.copy(sweep.kaon, sweep.folder)
    assert "0 of 1 points to run" in sweep.run("--conc", 1).stderr
    with open(sweep.kaon, "ab") as binary:
        binary.write(b"\0")
    assert "was measured with another build" in sweep.run("--conc", 2, status=1).stderr
    assert sweep.snapshot() == before
    (new,), (old,) = sweep.run("--conc", 2, "--rerun").read("agg"), sweep.read("agg", "superseded/1")
    assert new["kaon"]["build"] != old["kaon"]["build"]
