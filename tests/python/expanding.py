"""Small recipes as Python values, and `kaon recipe expand` on them."""

import json
import subprocess

import yaml
from conftest import ROOT
from serving import PATIENCE_SECONDS

RECIPES = ROOT / "recipes"
SHIPPED = sorted(set(RECIPES.glob("*.yaml")) - {RECIPES / "runners.yaml"})
RUNNERS = {
    "labels": {"cluster:big": ["big_0"]},
    "hardware": {"cluster:big": {"available-cpu-dram-mib": 3_095_781, "gpus-per-node": 8}},
}


def entry(scenario, item, rows, **fields):
    identity = {"image": "kaon:1", "model": "Qwen/Qwen3.8-27B-FP8", "model-prefix": "q", "precision": "fp8"}
    machine = {"framework": "kaon", "runner": "cluster:big", "multinode": "prefill" in rows[0]}
    return identity | machine | {"scenarios": {scenario: [item | {"search-space": list(rows)}]}} | fields


def fixed(*rows, isl=8192, **fields):
    return entry("fixed-seq-len", {"isl": isl, "osl": 1024}, rows or [row()], **fields)


def agentic(*rows, utilization=0.5, **fields):
    return entry("agentic-coding", {"dram-utilization": utilization}, rows, **fields)


def row(*concs, **fields):
    layout = {} if "prefill" in fields else {"tp": 1}
    return layout | {"conc-list": list(concs or [4])} | {k.replace("_", "-"): v for k, v in fields.items()}


def dram_row(*concs, **fields):
    return row(*concs, kv_offloading="dram", kv_offload_backend={"name": "kaon"}, **fields)


def worker(tp=8):
    return {"num-worker": 1, "tp": tp, "ep": 1, "dp-attn": False}


def dump(value):
    """Without anchors, so that each value has a line of its own."""
    return yaml.safe_dump(json.loads(json.dumps(value)), sort_keys=False)


class Expander:
    def __init__(self, build_dir, folder):
        self.kaon, self.folder = build_dir / "kaon", folder
        (folder / "runners.yaml").write_text(dump(RUNNERS))

    def run(self, *words):
        command = [self.kaon, "recipe", "expand", *words]
        return subprocess.run(command, cwd=self.folder, capture_output=True, timeout=PATIENCE_SECONDS)

    def run_on(self, recipe, *flags):
        """`recipe` is a file's bytes or text, or one entry."""
        text = dump({"key": recipe}) if isinstance(recipe, dict) else recipe
        (self.folder / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.run("r.yaml", *flags)

    def points(self, recipe, *flags):
        return points_of(self.run_on(recipe, *flags))

    def error(self, recipe, *flags):
        return error_of(self.run_on(recipe, *flags))


def points_of(done):
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def error_of(done):
    assert (done.returncode, done.stdout) == (1, b""), done.stderr.decode()
    return done.stderr.decode()
