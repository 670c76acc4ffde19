"""Checkpoints in which one token's embedding is NaN, and prompts with and without it."""

import math
import random

from cache_checks import settled_stats
from caching import REQUEST
from make_checkpoint import write_checkpoint
from safetensors.torch import load_file
from scripted import COMPLETIONS

POISON = 900
SMALL = "--max-model-len", 512, "--max-num-seqs", 4, "--kv-cache-tokens", 1024
CLEAN = random.Random(0).choices(range(100, POISON), k=200)


def tainted_at(position, length=None):
    return [*CLEAN[:position], POISON, *CLEAN[position + 1 : length]]


def poison(folder, config, token):
    tensors = {key: t for path in folder.glob("*.safetensors") for key, t in load_file(path).items()}
    table = next(key for key in tensors if key.endswith("embed_tokens.weight") or key == "embed.weight")
    poisoned = tensors[table].clone()
    poisoned[token] = math.nan
    write_checkpoint(folder, config, tensors | {table: poisoned}, replacing=tensors)


def assert_fails(server, prompt, **fields):
    reply = server.post(COMPLETIONS, {"prompt": prompt, **REQUEST, **fields})
    assert reply.status_code == 500 and "not finite" in reply.text, reply.text[:200]


def held(server):
    stats = settled_stats(server)
    return [stats[tier][kind] for tier in ("device", "host") for kind in ("pages", "checkpoints")]
