"""Measures one `kaon serve` with aiperf and with `kaon bench load`, in turns, and compares their figures.

    python tools/compare_aiperf.py MODEL_FOLDER [--kaon build/kaon] [--url URL | -- FLAGS OF KAON SERVE]

Both send streamed completions of fixed lengths in a closed loop, after the same number of warm-ups. The
prefix cache is off, since their prompts differ. Each figure is the median over the rounds, and the tool fails
if two differ by over 5 %. aiperf's processes need cores of their own, or they slow a server on the CPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from server_process import serving

LIMIT_PERCENT = 5
# Ours, and aiperf's.
FIGURES = {
    "mean_ttft_ms": "time_to_first_token",
    "mean_tpot_ms": "inter_token_latency",
    "mean_e2el_ms": "request_latency",
    "output_throughput": "output_token_throughput",
}


def run(command: list[Any], result: Path) -> Any:
    # With HF_HUB_OFFLINE, aiperf cannot load a tokenizer from a folder.
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return json.loads(result.read_text())


def with_kaon(args: argparse.Namespace, url: str, folder: Path) -> list[float]:
    command = [args.kaon, "bench", "load", "kaon", "--tokenizer", args.model, "--url", url]
    command += ["--random-input-len", args.isl, "--random-output-len", args.osl, "--random-range-ratio", 1]
    command += ["--max-concurrency", args.concurrency, "--num-prompts", args.requests]
    command += ["--num-warmups", args.concurrency, "--result-filename", folder / "raw.json"]
    result = run(command, folder / "raw.json")
    return [result[name] for name in FIGURES]


def with_aiperf(args: argparse.Namespace, url: str, folder: Path) -> list[float]:
    command = [args.aiperf, "profile", "-m", "kaon", "--tokenizer", args.model, "--url", url]
    command += ["--endpoint-type", "completions", "--streaming", "--isl", args.isl, "--osl", args.osl]
    command += ["--concurrency", args.concurrency, "--request-count", args.requests]
    command += ["--warmup-request-count", args.concurrency, "--use-server-token-count"]
    command += ["--extra-inputs", "ignore_eos:true", "--extra-inputs", "temperature:0"]
    command += ["--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none", "--artifact-dir", folder]
    result = run(command, folder / "profile_export_aiperf.json")
    return [result[name]["avg"] for name in FIGURES.values()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--kaon", default="build/kaon")
    parser.add_argument("--url", help="a running server whose model is named kaon, in place of a new one")
    parser.add_argument("--aiperf", help="default: the one that scripts/client-venv.sh installs")
    for name, default in {"isl": 512, "osl": 64, "concurrency": 1, "requests": 20, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:end])
    args.flags = sys.argv[end + 1 :]
    if not args.aiperf:
        script = Path(__file__).resolve().parents[1] / "scripts/client-venv.sh"
        args.aiperf = subprocess.check_output([script, "aiperf"], text=True).strip() + "/bin/aiperf"
    return args


def main() -> int:
    args = parse_arguments()
    command = [args.kaon, "serve", args.model, "--served-model-name", "kaon", "--no-enable-prefix-caching"]
    ours, theirs = [], []
    with nullcontext(args.url) if args.url else serving([*command, *args.flags]) as url:
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as folder:
                ours.append(with_kaon(args, url, Path(folder)))
                theirs.append(with_aiperf(args, url, Path(folder)))
            print("kaon", *(f"{x:.2f}" for x in ours[-1]), " aiperf", *(f"{x:.2f}" for x in theirs[-1]))
    print(f"{'':<20}{'kaon':>10}{'aiperf':>10}{'difference':>12}")
    worst = 0.0
    for i, name in enumerate(FIGURES):
        a, b = (statistics.median(figures[i] for figures in rounds) for rounds in [ours, theirs])
        worst = max(worst, abs(percent := 100 * (a / b - 1)))
        print(f"{name:<20}{a:10.2f}{b:10.2f}{percent:+10.1f} %")
    return 0 if worst <= LIMIT_PERCENT else 1


if __name__ == "__main__":
    sys.exit(main())
