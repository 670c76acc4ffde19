"""How ranks start, refuse to, and stop."""

import json
import os
import pty
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from matrices import quick_and_full
from mock_hub import MockHub
from ranking import MPIRUN, descendants, run, serve_ranks, wait_until_gone
from serving import PATIENCE_SECONDS, start

ASK = "hi", "--temperature", 0, "--max-tokens", 4, "--dtype", "float32", "--kv-cache-tokens", 1024
full = pytest.mark.full


@pytest.fixture
def kaon(build_dir):
    return build_dir / "kaon"


def errors(done):
    return [line for line in done.stderr.splitlines() if line.startswith("kaon: error: ")]


def check_refused(done, cause, status=1):
    [line] = errors(done)
    assert cause in line
    assert done.returncode == status


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_missing_library_or_mpirun_is_named_and_one_rank_needs_neither(kaon, fourfold, tmp_path):
    (tmp_path / "libmpi.so.40").touch()
    lacking = {"libmpi.so.40": {"LD_LIBRARY_PATH": tmp_path}, "mpirun": {"PATH": tmp_path}}
    for name, variables in lacking.items():
        done = run(kaon, "run", fourfold, *ASK, "-tp", 2, env=os.environ | variables)
        check_refused(done, f"several ranks need {name}")
        assert "apt-get install openmpi-bin" in done.stderr
        assert run(kaon, "run", fourfold, *ASK, "-tp", 1, env=os.environ | variables).returncode == 0


def test_one_rank_of_several_is_timed_without_mpi(kaon, fourfold, tmp_path):
    def state_and_output(*flags):
        sizes = "--decode", "1x8", "--steps", 1, "--kv-cache-tokens", 64, "--max-model-len", 32
        command = kaon, "bench", "step", fourfold, "--device", "cpu", "--no-profile", *sizes, *flags
        done = run(*command, env=os.environ | {"PATH": tmp_path})
        assert done.returncode == 0 and "decode, 1 x 8 tokens" in done.stdout, done.stderr
        return float(re.search(r"([\d.]+) MiB of state", done.stderr)[1]), done.stdout

    whole, _ = state_and_output()
    share, output = state_and_output("-tp", 2, "--no-peers")
    assert share == pytest.approx(whole / 2, abs=0.1) and "rank 0 of 2 with no peers" in output


@full
def test_what_mpirun_refuses_is_passed_on(kaon, fourfold):
    done = run(kaon, "run", fourfold, *ASK, "-tp", 2, env=os.environ | {"OMPI_MCA_rmaps": "unheard-of"})
    check_refused(done, "mpirun did not start the ranks")
    assert "unheard-of" in done.stderr


@pytest.mark.parametrize("setting", quick_and_full(["pml=unheard-of"], ["btl=self"]))
def test_ranks_that_cannot_start_mpi_do_not_end_in_silence(kaon, fourfold, setting):
    """Open MPI 4.1 often garbles its own explanation, so that is not checked."""
    name, value = f"OMPI_MCA_{setting}".split("=")
    done = run(kaon, "run", fourfold, *ASK, "-tp", 2, env=os.environ | {name: value})
    assert done.returncode != 0 and any("while Open MPI was starting" in line for line in errors(done))


@pytest.mark.parametrize("marks", quick_and_full([], ["tag", "timestamp", "xml"]))
def test_ranks_start_though_mpirun_is_told_to_mark_its_output(kaon, fourfold, marks):
    done = run(kaon, "run", fourfold, *ASK, "-tp", 2, env=os.environ | {f"OMPI_MCA_orte_{marks}_output": "1"})
    assert done.returncode == 0, done.stderr


@full
def test_ranks_that_mpi_does_not_know_are_told_what_to_check(kaon, fourfold, tmp_path):
    """Another Open MPI's library ignores what mpirun has set, and starts alone."""
    place = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "TMPDIR": tmp_path}
    check_refused(run(kaon, "run", fourfold, *ASK, env=os.environ | place), "must be of one Open MPI")


REFUSALS = quick_and_full(
    [
        ("plan -tp 4 -dcp 3", "3 does not divide 4"),
        ("bench acceptance -tp 2 --method mtp --prompts {prompts}", "only kaon serve, kaon run and"),
    ],
    [("serve -tp 2 -dcp 4", "4 does not divide 2")],
)


@pytest.mark.parametrize(("line", "cause"), REFUSALS)
def test_sizes_that_cannot_be_honoured_are_refused(kaon, fourfold, tmp_path, line, cause):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "hi"}\n')
    check_refused(run(kaon, *line.format(prompts=prompts).split(), "--model", fourfold, cwd=tmp_path), cause)


HOST_TIERS = [
    ({"kv_connector": "OffloadingConnector"}, {"cpu_bytes_to_use": 1 << 29}),
    ({"kv_connector": "OffloadingConnector"}, {"cpu_bytes_to_use_per_rank": 1 << 28}),
    ({"kv_connector": "lmcache_offload"}, {"lmcache.max_local_cpu_size": 0.25}),
]


@pytest.mark.parametrize(("connector", "size"), HOST_TIERS)
def test_a_host_tier_is_sized_for_the_server_or_for_each_rank(kaon, fourfold, connector, size):
    config = json.dumps(connector | {"kv_connector_extra_config": size})
    done = run(kaon, "plan", fourfold, "-tp", 2, "--kv-offloading-size", 0.5, "--kv-transfer-config", config)
    assert "host tier of 0.25 GiB" in done.stdout, done.stderr


def run_apart(kaon, fourfold, folder, spoil=lambda model: None, flags=()):
    """Runs two ranks under mpirun, each with a copy of the model. Rank 1 has it spoiled, or more flags."""
    for rank in "01":
        shutil.copytree(fourfold, folder / rank / "m")
    spoil(folder / "1/m")
    first, second = (("-n", 1, "--wdir", folder / rank, kaon, "run", "m", *ASK) for rank in "01")
    return run(*MPIRUN, *first, ":", *second, *flags)


def remove_weights(model):
    for path in model.glob("*.safetensors*"):
        path.unlink()


def change_config(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


DIFFERENCES = quick_and_full(
    [],
    [
        ({"spoil": remove_weights}, "kaon: error: rank 1: "),
        ({"spoil": change_config}, "ranks 0 and 1 differ in the model's config.json"),
        ({"flags": ["--max-num-seqs", 3]}, "ranks 0 and 1 differ in --max-num-seqs"),
        ({"flags": ["-tp", 4]}, "rank 1: --tensor-parallel-size is 4, and the launcher has started 2 ranks"),
    ],
)


@pytest.mark.parametrize(("difference", "cause"), DIFFERENCES)
def test_a_rank_that_differs_is_reported_once(kaon, fourfold, tmp_path, difference, cause):
    check_refused(run_apart(kaon, fourfold, tmp_path, **difference), cause)


@full
def test_ranks_of_mpirun_join_and_followers_need_no_tokenizer(kaon, fourfold, tmp_path):
    done = run_apart(kaon, fourfold, tmp_path, lambda m: (m / "tokenizer.json").unlink(), ["--threads", 2])
    # mpirun gives its ranks a terminal, to which no control character is written.
    wanted = re.sub(r"[\x00-\x08\x0b-\x1f]", "", run(kaon, "run", fourfold, *ASK).stdout)
    assert (done.returncode, done.stdout) == (0, wanted), done.stderr
    assert "2 ranks" in done.stderr


def test_a_failure_of_every_rank_is_reported_once_with_its_status(kaon, tmp_path):
    with MockHub(tmp_path) as hub:
        done = run(kaon, "serve", "our/absent", "-tp", 2, "--port", 0, env=hub.environment())
    check_refused(done, "our/absent", os.EX_UNAVAILABLE)


@full
def test_a_host_downloads_once_and_a_long_load_is_no_stall(kaon, fourfold, tmp_path):
    def dawdle(handler, data):
        time.sleep(6)
        handler.send_range(data)

    with MockHub(tmp_path) as hub:
        files = files_of(fourfold)
        hub.publish("our/tiny", files)
        for name in "config.json", "tokenizer.json", "model.safetensors.index.json":
            hub.file_faults[name] = [dawdle]
        done = run(kaon, "run", "our/tiny", *ASK, "-tp", 4, env=hub.environment())
        assert done.returncode == 0, done.stderr
        assert all(len(hub.downloads(name)) == 1 for name in files if name.endswith("safetensors"))
        assert "another process" not in done.stderr


@full
def test_ranks_that_find_different_commits_are_refused(kaon, fourfold, tmp_path):
    with MockHub(tmp_path) as hub:
        old = "env", f"HF_HOME={tmp_path}/old"
        hub.publish("our/tiny", files_of(fourfold))
        assert run(*old, kaon, "download", "our/tiny", env=hub.environment()).returncode == 0
        hub.publish("our/tiny", files_of(fourfold))
        command = kaon, "run", "our/tiny", *ASK
        stale = *old, "HF_HUB_OFFLINE=1", *command
        done = run(*MPIRUN, "-n", 1, *command, ":", "-n", 1, *stale, env=hub.environment())
    check_refused(done, "differ in the model's commit")


@full
def test_a_chat_keeps_its_terminal(kaon, fourfold):
    ours, theirs = pty.openpty()
    os.write(ours, b"hi\n\x04")
    done = run(kaon, "run", fourfold, *ASK[1:], "-tp", 2, stdin=theirs)
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, done.stdout) == (0, run(kaon, "run", fourfold, *ASK).stdout), done.stderr
    assert done.stderr.count("> ") == 2


@full
def test_steps_are_timed_on_all_ranks_and_printed_once(kaon, fourfold):
    done = run(kaon, "bench", "step", fourfold, "-tp", 2, "--decode", "2x8", "--steps", 2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("decode, 2 x 8 tokens") == 1
    assert "sum_ranks" in done.stdout


@full
def test_ranks_share_the_cores(kaon, fourfold):
    n_cores = int(run(kaon, "run", fourfold, *ASK).stderr.partition("AVX2, ")[2].split()[0])
    assert f"AVX2, {max(n_cores // 2, 1)} thread" in run(kaon, "run", fourfold, *ASK, "-tp", 2).stderr


@full
def test_ctrl_c_reaches_every_rank_and_ends_them_in_order(kaon, fourfold):
    with start(["setsid", kaon, "serve", fourfold, "--port", 0, "-tp", 2]) as server:
        started = descendants(server.process.pid)
        os.killpg(server.process.pid, signal.SIGINT)
        server.process.wait(PATIENCE_SECONDS)
        assert not any(Path(f"/proc/{pid}").exists() for pid in started)
        assert server.log.endswith("shutting down\n")


def busy_seconds(pids):
    ticks = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids)
    return sum(int(user) + int(system) for user, system in ticks) / os.sysconf("SC_CLK_TCK")


@full
def test_an_idle_group_is_idle(build_dir, fourfold):
    with serve_ranks(build_dir, fourfold, 2) as server:
        pids = descendants(server.process.pid)
        before, began = busy_seconds(pids), time.monotonic()
        time.sleep(3)
        assert busy_seconds(pids) - before < 0.1 * (time.monotonic() - began)


@full
def test_a_pause_of_all_ranks_is_no_stall(kaon, fourfold):
    with start(["setsid", kaon, "serve", fourfold, "--port", 0, "-tp", 2]) as server:
        os.killpg(server.process.pid, signal.SIGSTOP)
        time.sleep(17)
        os.killpg(server.process.pid, signal.SIGCONT)
        server.ask("/v1/completions", prompt=[1, 2], max_tokens=2)


def test_nothing_outlives_a_killed_rank_0(kaon, fourfold, tmp_path):
    command = kaon, "serve", fourfold, "--port", 0, "-tp", 2
    with start(command, os.environ | {"TMPDIR": tmp_path}, -signal.SIGKILL) as server:
        started = descendants(server.process.pid)
        assert any(tmp_path.iterdir())
        server.process.kill()
        wait_until_gone(started)
    assert not any(tmp_path.iterdir())
