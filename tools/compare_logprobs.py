"""Compares the log-probabilities of `kaon serve` with those of transformers in FP32.

    python tools/compare_logprobs.py FOLDER [-- FLAGS OF KAON SERVE]
    python tools/compare_logprobs.py CONFIG.json --layers 8 [-- FLAGS OF KAON SERVE]

A config gets random weights, in each of --formats. Prompts of several lengths are scored at once under a
small step budget, and continued greedily. It fails where the mean error is over twice the one that
transformers itself shows at that precision. Each side chooses its own experts and keys, so both errors
include flipped choices.
"""

import argparse
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import torch
from make_checkpoint import in_format, random_tensors, write_checkpoint
from model_configs import Config, Tensors, text_config, with_layers
from oracle import Oracle, read_tensors
from server_process import PATIENCE_SECONDS, serving


@dataclass(frozen=True)
class Scored:
    """A prompt and its continuation, with a log-probability for each token but the first."""

    n_prompt: int
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Errors:
    """Mean absolute differences from the reference."""

    prompt: float
    decode: float
    choice: float  # how far the chosen tokens fall below the reference's likeliest


def random_prompts(lengths: list[int], vocab_size: int) -> list[list[int]]:
    return [random.Random(length).choices(range(vocab_size), k=length) for length in lengths]


def complete(url: str, prompt: list[int], n_new: int, **options: Any) -> Scored:
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": n_new, "temperature": 0, "ignore_eos": True}
    body |= {"echo": True, "logprobs": 0, "return_token_ids": True, **options}
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(url + "/v1/completions", json=body, timeout=PATIENCE_SECONDS)
    if not reply.ok:
        raise RuntimeError(f"the server answered {reply.status_code}: {reply.text}")
    choice = reply.json()["choices"][0]
    scored = Scored(len(prompt), prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"][1:])
    if not len(scored.tokens) == len(scored.logprobs) + 1 == len(prompt) + n_new:
        raise RuntimeError(f"{len(prompt)} + {n_new} tokens got {len(scored.logprobs)} log-probabilities")
    return scored


def complete_together(url: str, prompts: list[list[int]], n_new: int, **options: Any) -> list[Scored]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: complete(url, prompt, n_new, **options), prompts))


def rescore(oracle: Oracle, results: list[Scored]) -> list[Scored]:
    return [Scored(r.n_prompt, r.tokens, oracle.score(r.tokens)[0].tolist()) for r in results]


def measure(reference: Oracle, *runs: list[Scored]) -> list[Errors]:
    """The errors of each run. All runs hold the same tokens."""
    own, best = map(torch.cat, zip(*(reference.score(r.tokens) for r in runs[0]), strict=True))
    decoded = torch.cat([torch.arange(1, len(r.tokens)) >= r.n_prompt for r in runs[0]])
    choice = (best - own)[decoded].mean().item()
    gaps = [(torch.tensor([value for r in run for value in r.logprobs]) - own).abs() for run in runs]
    return [Errors(gap[~decoded].mean().item(), gap[decoded].mean().item(), choice) for gap in gaps]


def cache_types(flags: list[str]) -> tuple[str, str]:
    """Those of the keys and values and of the index, as the server reads them from its flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--kv-cache-dtype", "--kv_cache_dtype", default="auto")
    parser.add_argument("--index-cache-dtype", "--index_cache_dtype", default="auto")
    given, _ = parser.parse_known_args(flags)
    has_fp8_index = given.index_cache_dtype.startswith(("auto", "fp8"))
    return "fp8" if given.kv_cache_dtype.startswith("fp8") else "bf16", "fp8" if has_fp8_index else "bf16"


def compare(args: argparse.Namespace, label: str, folder: Path, config: Config, tensors: Tensors) -> bool:
    prompts = random_prompts(args.lengths, text_config(config)["vocab_size"])
    longest = max(args.lengths) + args.new_tokens
    flags = [
        "--max-num-batched-tokens",
        args.step_tokens,
        "--max-num-seqs",
        8,
        "--max-model-len",
        longest + 64,
    ]
    flags += ["--kv-cache-tokens", len(prompts) * (longest + 128)]
    # PyTorch keeps the memory that it has freed, and the server needs some.
    torch.cuda.empty_cache()
    with serving([args.kaon, "serve", str(folder), *map(str, flags), *args.flags]) as url:
        results = complete_together(url, prompts, args.new_tokens)
    same_precision = rescore(Oracle(config, tensors, torch.bfloat16, *cache_types(args.flags)), results)
    ours, theirs = measure(Oracle(config, tensors), results, same_precision)
    rows = [("prompt", ours.prompt, theirs.prompt), ("decode", ours.decode, theirs.decode)]
    # A wrong choice costs no more than the errors of two tokens, and most choices are right.
    rows.append(("choice", ours.choice, theirs.decode))
    for positions, error, yardstick in rows:
        verdict = "ok" if error <= 2 * yardstick else "FAILED"
        print(
            f"{label:8}{positions:8}kaon {error:.5f}   transformers {yardstick:.5f}   {verdict}", flush=True
        )
    return all(error <= 2 * yardstick for _, error, yardstick in rows)


def compare_random(args: argparse.Namespace, device: str) -> bool:
    config = json.loads(args.model.read_text())
    config = with_layers(config, args.layers) if args.layers else config
    wide = random_tensors(config, torch.bfloat16, device=device)
    written, passed = None, True
    with tempfile.TemporaryDirectory() as folder:
        for label in args.formats:
            tensors = in_format(wide, config, label)
            write_checkpoint(Path(folder), config, tensors, replacing=written)
            written = tensors
            passed &= compare(args, label, Path(folder), config, tensors)
    return passed


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a checkpoint's folder, or a config file")
    parser.add_argument("--kaon", default="build/kaon", help="the binary")
    parser.add_argument("--layers", type=int, help="of a config, keep only the first so many")
    parser.add_argument("--formats", nargs="+", choices=["bf16", "fp8", "mxfp4"], default=["bf16", "fp8"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[130, 257, 400, 777, 1100, 2000])
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--step-tokens", type=int, default=300, help="the server's budget for one step")
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split], argparse.Namespace(flags=words[split + 1 :]))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not args.model.is_dir():
        return 0 if compare_random(args, device) else 1
    config = json.loads((args.model / "config.json").read_text())
    return 0 if compare(args, "stored", args.model, config, read_tensors(args.model, device)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
