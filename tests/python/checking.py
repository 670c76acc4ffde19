"""`kaon recipe check` on small recipes and changelogs, and its report as Python values."""

import os
import re
import subprocess

from expanding import RUNNERS, agentic, dram_row, dump, fixed, row
from serving import PATIENCE_SECONDS

PULL = "https://github.com/SemiAnalysisAI/InferenceX/pull/"
FIVE = (1, 2, 4, 8, 16)
KIMI_DRAFT = {
    "method": "dspark",
    "k": 2,
    "draft-variant": "kimi-k3-dspark",
    "draft-sampling": "probabilistic-block",
}


def plain(*concs, **fields):
    return fixed(row(*(concs or FIVE)), **fields)


def served(flags, **fields):
    return plain(kaon={"server": flags}, **fields)


def speculating(speculation=None, server=None, load=None, **fields):
    kaon = {"speculation": {"k": 3} | (speculation or {}), "server": server, "load": load}
    return fixed(row(*FIVE, spec_decoding="mtp"), kaon=kaon, **fields)


def kimi(utilization=0.086, **kaon):
    """With a golden length of 2.51, and 257 GB of DRAM over eight ranks."""
    rows = dram_row(*FIVE, tp=8, spec_decoding="draft_model")
    kaon = {"speculation": KIMI_DRAFT} | kaon
    return agentic(rows, utilization=utilization, model="moonshotai/Kimi-K3", kaon=kaon)


def log_entry(text="Tune it.", link=PULL + "7", keys=("key",), more=""):
    listed = "".join(f'    - "{key}"\n' for key in keys)
    return f'- config-keys:\n{listed}  description:\n    - "{text}"\n  pr-link: {link}\n{more}'


HISTORY = log_entry("Add it.", PULL + "1") + "\n" + log_entry("Retire it.", PULL + "2", ["gone"])


class Report:
    def __init__(self, done):
        self.text, self.outcomes, self.notes = done.stdout, {}, {}
        topic = None
        for line in done.stdout.splitlines():
            if heading := re.fullmatch(r"([a-z-]+): (passed|failed|waived|skipped)", line):
                topic = heading[1]
                self.outcomes[topic], self.notes[topic] = heading[2], []
            elif line.startswith("  "):
                self.notes[topic].append(line.strip())
        assert len(self.outcomes) == 12, done.stderr
        assert all(self.notes.values()), done.stdout
        self.failed = [topic for topic, outcome in self.outcomes.items() if outcome == "failed"]
        assert done.returncode == (1 if self.failed else 0), done.stderr
        assert ", ".join(self.failed) in done.stderr

    def errors(self, topic):
        return [note.removeprefix("error: ") for note in self.notes[topic] if note.startswith("error: ")]

    def only_error(self, topic):
        assert self.failed == [topic], self.text
        (error,) = self.errors(topic)
        return error

    def says(self, topic, outcome, words):
        return self.outcomes[topic] == outcome and any(words in note for note in self.notes[topic])


class Checker:
    def __init__(self, build_dir, folder):
        self.kaon, self.folder = build_dir / "kaon", folder
        self.write("runners.yaml", RUNNERS)

    def write(self, name, content):
        text = content if isinstance(content, str | bytes) else dump(content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    def place(self, words, name="r.yaml"):
        """FILE:LINE: of the last line that has the words."""
        lines = (self.folder / name).read_text().splitlines()
        return f"{name}:{max(i for i, line in enumerate(lines, 1) if words in line)}: "

    def run(self, *words):
        return subprocess.run(
            [self.kaon, "recipe", "check", *words],
            cwd=self.folder,
            env=os.environ | {"HF_HUB_CACHE": str(self.folder / "hub"), "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def check(self, recipe, *flags):
        """`recipe` is one entry, or a mapping of them."""
        self.write("r.yaml", {"key": recipe} if "image" in recipe else recipe)
        return Report(self.run("r.yaml", *flags))

    def change(self, changelog, *flags, recipe=None, base=HISTORY):
        logs = [
            "--changelog",
            self.write("new.yaml", changelog),
            "--base-changelog",
            self.write("old.yaml", base),
        ]
        return self.check(recipe or plain(), *logs, *flags)

    def add(self, entries, *flags, recipe=None):
        return self.change(HISTORY + "\n" + entries, *flags, recipe=recipe)
