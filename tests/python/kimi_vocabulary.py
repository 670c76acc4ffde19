"""Tokenizer folders in Kimi's layout, and the `tiktoken` package as their judge."""

import base64
import json
import random
import re

import tiktoken

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
K3_CONTROLS = {
    "[BOS]": True,
    "[EOS]": True,
    "<|end_of_msg|>": True,
    "<|open|>": False,
    "<|close|>": False,
    "<|sep|>": False,
}


def seeded_tokens(texts, count, seed=0):
    """Stretches of the texts, in random order: many span two pieces, and no merge makes many others."""
    rng = random.Random(seed)
    sources = [text.encode() for text in texts if text]
    tokens = {bytes([byte]) for byte in range(256)}
    while len(tokens) < count:
        source = rng.choice(sources)
        start = rng.randrange(len(source))
        tokens.add(source[start : start + rng.choice([2, 2, 3, 3, 4, 5, 6, 9])])
    return rng.sample(sorted(tokens), count)


def write_folder(folder, tokens, controls=K3_CONTROLS, **config):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    listed = {
        len(tokens) + index: {"content": name, "special": special}
        for index, (name, special) in enumerate(controls.items())
    }
    usual = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": listed, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return folder


class Reference:
    def __init__(self, folder):
        rows = [line.split() for line in (folder / "tiktoken.model").read_bytes().splitlines()]
        ranks = {base64.b64decode(token): int(rank) for token, rank in rows}
        listed = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        self.controls = {
            listed.get(str(token), {}).get("content", f"<|reserved_token_{token}|>"): token
            for token in range(len(ranks), len(ranks) + 256)
        }
        self.model = tiktoken.Encoding(
            "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=self.controls
        )

    def plain(self, text):
        """The ids of text in which nothing is a control token, cut where Kimi's tokenizer cuts it."""
        ids = []
        for start in range(0, len(text), 400_000):
            part = text[start : start + 400_000]
            runs = re.finditer(r"\s+|\S+", part)
            cuts = [0, *(at for run in runs for at in range(run.start() + 25_000, run.end(), 25_000)), None]
            for begin, end in zip(cuts, cuts[1:], strict=False):
                ids += self.model.encode_ordinary(part[begin:end])
        return ids
