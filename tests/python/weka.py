"""Writes small weka traces."""

import json

BLOCK = 64


def turn(t, ids, out=1, api_time=0, tail=0, model="big"):
    ids = list(ids)
    fields = {"t": t, "type": "n", "model": model, "in": BLOCK * len(ids) + tail, "out": out}
    return fields | {"hash_ids": ids, "api_time": api_time}


def chain(times, first_id=1, **fields):
    """Turns that each add a block to the one before."""
    return [turn(t, range(first_id, first_id + i + 1), **fields) for i, t in enumerate(times)]


def subagent(t, seconds, requests, **fields):
    duration = None if seconds is None else 1000 * seconds
    return {"type": "subagent", "t": t, "duration_ms": duration, "requests": requests, **fields}


def trace(requests, name="a", **fields):
    return {"id": name, "block_size": BLOCK, "requests": requests, **fields}


def write(path, *traces):
    path.write_text("".join(json.dumps(one) + "\n" for one in traces))
    return path


def all_turns(owner):
    """In the order in which the reader numbers them."""
    markers = [item for item in owner["requests"] if item["type"] == "subagent"]
    own = [item for item in owner["requests"] if item["type"] != "subagent"]
    return own + [inner for marker in markers for inner in all_turns(marker)]
