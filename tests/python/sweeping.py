"""Writes small recipes, and runs `kaon bench sweep` on them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import weka
import yaml
from serving import PATIENCE_SECONDS, wait_until

ONE_THREAD = {"--device": "cpu", "--threads": 1, "--kv-cache-tokens": 4096}
QUICK_LOAD = {"prompts-per-client": 1, "warmups-per-client": 0}


def row(*concurrencies, kaon=None, **fields):
    fields = {name.replace("_", "-"): value for name, value in fields.items()}
    return {"tp": 1, "conc-list": list(concurrencies), **fields} | ({"kaon": kaon} if kaon else {})


def fixed(*rows, isl=16, osl=4):
    return {"fixed-seq-len": [{"isl": isl, "osl": osl, "search-space": list(rows)}]}


def replayed(*rows):
    """Quicker than fixed lengths, for whose floor each sweep measures the memory's bandwidth."""
    once = {"agentic": {"once": True, "traces": "turn.jsonl"}}
    rows = [one | {"kv-offloading": "none", "kaon": one.get("kaon", {}) | once} for one in rows]
    return {"agentic-coding": [{"search-space": rows}]}


def entry(scenarios, kaon=None, **fields):
    identity = {"image": "kaon:test", "model": "our/tiny", "model-prefix": "tiny", "precision": "bf16"}
    setup = {"framework": "kaon", "runner": "cluster:box", "multinode": False, "scenarios": scenarios}
    return identity | setup | {"kaon": {"server": ONE_THREAD, "load": QUICK_LOAD} | (kaon or {})} | fields


class Sweep:
    def __init__(self, build_dir, folder, model):
        self.kaon, self.folder, self.model = build_dir / "kaon", folder, model
        self.recipe, self.out = folder / "small.yaml", folder / "results/small"
        self.started = []
        hardware = {"cluster:box": {"available-cpu-dram-mib": 4096, "gpus-per-node": 8}}
        runners = {"labels": {"cluster:box": ["box"]}, "hardware": hardware}
        (folder / "runners.yaml").write_text(yaml.safe_dump(runners))
        weka.write(folder / "turn.jsonl", weka.trace(weka.chain([0])))

    def write(self, **entries):
        self.recipe.write_text(yaml.safe_dump(entries, sort_keys=False))
        return self

    def start(self, *flags, env=None):
        """Later flags win."""
        words = [self.kaon, "bench", "sweep", self.recipe, "--model", self.model, *flags]
        self.started.append(
            subprocess.Popen(
                list(map(str, words)),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                cwd=self.folder,
                env=os.environ | (env or {}),
            )
        )
        return self.started[-1]

    def finish(self, process, status=0):
        self.stdout, self.stderr = process.communicate(timeout=PATIENCE_SECONDS)
        assert process.returncode == status, self.stderr
        logs = [path.read_text(errors="replace") for path in self.out.rglob("*.log")]
        assert not any("Sanitizer" in text or "runtime error" in text for text in [self.stderr, *logs])
        return self

    def run(self, *flags, status=0, env=None):
        return self.finish(self.start(*flags, env=env), status)

    def measure(self, *flags):
        """Runs afresh until each point has an interactivity. Replies that arrive in one piece give none."""

        def run_afresh():
            shutil.rmtree(self.out, ignore_errors=True)
            return all(raw.get("median_tpot_ms") != 0 for raw in self.run(*flags).read("raw"))

        wait_until(run_afresh, "replies that arrive in pieces")

    def close(self):
        for process in self.started:
            process.kill()
            process.communicate()

    def read(self, kind, folder=""):
        """The results of one kind, in the order of their names."""
        return [json.loads(path.read_text()) for path in sorted((self.out / folder).glob(f"{kind}_*.json"))]

    def snapshot(self):
        """Tells a file that was kept from one that was written again."""
        return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in self.out.glob("*.json")}


def children(process):
    """The command line of each child, by its id."""
    found = {}
    for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        try:
            found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        except OSError:
            continue
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False
