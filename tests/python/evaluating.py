"""Runs `kaon eval gsm8k`, and gives it a mock server and problems of our own."""

import copy
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import mock_hub

INSTRUCTION = "\nEnd your response with the answer on the last line, formatted as: #### [number]\nAnswer:"

# A reply, the reference, and what the strict and the flexible pattern extract, each with its mark.
REPLIES = [
    ("9 + 9 = 18\n#### 18", "18", ("18", True), ("18", True)),
    ("#### 7\nNo, wait.\n#### 18", "18", ("18", True), ("18", True)),
    ("#### 18\nThat took 3 steps", "18", ("18", True), ("3", False)),
    ("#### 18 and so on...", "18", ("18", True), ("...", False)),
    ("#### 18.", "18", ("18.", True), ("18.", True)),
    ("#### 18..", "18", ("18..", False), ("18..", False)),
    ("#### 18.,", "18", ("18.,", True), ("18.,", True)),
    ("#### 18.0", "18", ("18.0", False), ("18.0", False)),
    ("#### 018", "18", ("018", False), ("018", False)),
    ("#### 1,234,567", "1234567", ("1,234,567", True), ("1,234,567", True)),
    ("#### 1234", "$1,234.", ("1234", True), ("1234", True)),
    ("#### 2.5", "9\n#### 2.5", ("2.5", True), ("2.5", True)),
    ("#### $18", "18", (None, False), ("$18", True)),
    ("#### [18]", "18", (None, False), ("18", True)),
    ("####18", "18", (None, False), ("18", True)),
    ("####  18", "18", (None, False), ("18", True)),
    ("##### 18", "18", ("18", True), ("18", True)),
    ("#### 18\n#### none", "18", ("18", True), ("18", True)),
    ("#### -3", "-3", ("-3", True), ("-3", True)),
    ("#### -3", "3", ("-3", False), ("-3", False)),
    ("It is 10-3", "3", (None, False), ("-3", False)),
    ("It is -$5.", "-5", (None, False), ("-$5.", True)),
    ("#### 1/2", "1", ("1", True), ("2", False)),
    ("#### .", "0", (".", False), (None, False)),
    ("#### \u0661\u0668", "18", (None, False), (None, False)),
    ("🦩\0 é\r\n#### 18\r\n", "18", ("18", True), ("18", True)),
    ("I do not know.", "18", (None, False), (None, False)),
    ("", "18", (None, False), (None, False)),
]


def problem(index, reference=None):
    reference = index if reference is None else reference
    return {"question": f'What is "é"\nnumber {index}?', "answer": f"It is <<{index}>>.\n#### {reference}"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def write_problems(path, indices):
    return write_rows(path, map(problem, indices))


def write_edge_cases(path):
    return write_rows(path, (problem(i, case[1]) for i, case in enumerate(REPLIES)))


def index_of(message):
    """The number of the problem that a user's message asks; 0 if it is not one of ours."""
    found = re.search(r"\nnumber (\d+)\?", message["content"])
    return int(found[1]) if found else 0


class Handler(mock_hub.Handler):
    def say(self, content, finish_reason="stop", **more):
        message = {"role": "assistant", "content": content, **more}
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        self.reply(200, json.dumps({"choices": [choice]}).encode(), {"Content-Type": "application/json"})

    def answer_rightly(self):
        self.say(f"#### {self.index}")

    def stay_silent(self):
        """Until the client hangs up."""
        self.rfile.read()

    def do_GET(self):
        self.server.gets.append(self)
        page = self.server.pages.get(self.path, 404)
        page = page.pop(0) if isinstance(page, list) else page
        if isinstance(page, int):
            self.reply(page)
        else:
            self.reply(200, page if isinstance(page, bytes) else json.dumps(page).encode())

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.index = index_of(self.body["messages"][-1])
        self.n_earlier_tries = sum(earlier.index == self.index for earlier in self.server.posts)
        # A client that keeps its connection sends its next request to this same handler.
        self.server.posts.append(copy.copy(self))
        self.server.behave(self)


class Mock(ThreadingHTTPServer):
    """A page is bytes, a JSON object, a status, or a list of those to give in turn."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {"/v1/models": {"data": [{"id": "kaon"}]}}
        self.gets, self.posts, self.behave = [], [], Handler.answer_rightly

    def take_bodies(self):
        """In the order of their problems."""
        posts, self.posts = self.posts, []
        return [post.body for post in sorted(posts, key=lambda post: post.index)]


@contextmanager
def mock_server():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        yield server
        server.shutdown()


def evaluate(build_dir, folder, url, *flags, **variables):
    """The finished process carries the result and the records, if any. Downloads go to the same server."""
    output, records = folder / "out/eval.json", folder / "out/eval.records.jsonl"
    output.unlink(missing_ok=True)
    records.unlink(missing_ok=True)
    command = [build_dir / "kaon", "eval", "gsm8k", "--url", url, "--data-url", f"{url}/mirror"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    words = [str(word) for word in [*command, "--output", output, *flags]]
    done = subprocess.run(words, capture_output=True, text=True, env=env, cwd=folder, timeout=1800)
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
    done.result = json.loads(output.read_text()) if output.exists() else None
    done.records = list(map(json.loads, records.read_bytes().splitlines())) if records.exists() else None
    return done
