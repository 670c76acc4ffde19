"""A real agent, the scripted server with Qwen3.8's template and vocabulary, and a recorder between them.

Replies come from the server's option "rules", or from the prompt's last [[...]]. In the second way the first
goes into the agent's task, and each later one into a file that the call before it prints: see Session.plant.
"""

import fcntl
import gzip
import http.client
import json
import os
import signal
import socket
import struct
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import serving
from tokenizers import Tokenizer

MODEL = "kaon"
CONTEXT_TOKENS = 131072
# The scripted model is cached in whole pages. A reply that is longer than one completes its prompt's last.
LONG_THOUGHT = "Let me think." + " Hm." * 64


def require_isolation():
    with socket.socket() as probe:
        others = [name for _, name in socket.if_nameindex() if name != "lo" and is_up(probe, name)]
    assert not others, f"agents run only under `make test-agents`, and here {others} could reach a network"


def is_up(probe, interface):
    """Some kernels put tunnels that are down into every new namespace."""
    get_flags, up = 0x8913, 1
    return (
        struct.unpack_from("16sH", fcntl.ioctl(probe, get_flags, struct.pack("40s", interface.encode())))[1]
        & up
    )


def program(path):
    """An installed agent, by its path below site-packages."""
    require_isolation()
    (found,) = Path(os.environ["KAON_AGENTS"]).resolve().glob(f"lib/python*/site-packages/{path}")
    return found


def reply(thought, text="", *calls):
    """What Qwen writes after the prompt has opened its reasoning. A call is (name, {key: text})."""

    def markup(name, arguments):
        values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"

    answer = [text, "\n".join(markup(*call) for call in calls)]
    return f"[[{thought}\n</think>\n\n" + "\n\n".join(filter(None, answer)) + "]]"


@dataclass
class Exchange:
    path: str
    request: dict
    status: int
    reply: bytes

    @property
    def events(self):
        lines = self.reply.splitlines()
        return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]


class Recorder(BaseHTTPRequestHandler):
    """Passes a POST on unchanged, and keeps it with its reply."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        upstream = http.client.HTTPConnection(*self.server.upstream, timeout=serving.PATIENCE_SECONDS)
        with closing(upstream):
            upstream.request("POST", self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            data = answer.read()
        self.server.exchanges.append(
            Exchange(self.path.partition("?")[0], json.loads(body), answer.status, data)
        )
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


@dataclass
class Session:
    url: str  # for the agent
    server: serving.Server
    exchanges: list[Exchange]
    folder: Path

    @property
    def home(self):
        return self.folder / "home"

    @property
    def project(self):
        return self.folder / "project"

    @property
    def prompts(self):
        """The token ids of each prompt that reached the runner."""
        return [json.loads(line) for line in (self.folder / "prompts.jsonl").read_text().splitlines()]

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    @cached_property
    def tokenizer(self):
        return Tokenizer.from_file(str(self.folder / "model/tokenizer.json"))

    def plant(self, name, script):
        """Leaves a later reply in the project, and gives the command that prints it."""
        (self.project / name).write_text(script)
        return f"cat {name}"

    def run(self, command, **variables):
        """Runs an agent in the project with only these variables. It must succeed; gives what it printed."""
        require_isolation()
        env = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(self.folder / "tmp"),
            **variables,
        }
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=self.project, env=env, text=True, start_new_session=True, **pipes
        ) as agent:
            try:
                printed, complaints = agent.communicate(timeout=serving.PATIENCE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(agent.pid, signal.SIGKILL)
        refusals = [exchange.reply for exchange in self.exchanges if exchange.status != 200]
        assert agent.returncode == 0, (printed, complaints, refusals)
        return printed


def write_model(folder, shared):
    configs = shared / "models/configs"
    spec = gzip.decompress((configs / "Qwen3.5-tokenizer.reconstructed.json.gz").read_bytes())
    (end,) = [token["id"] for token in json.loads(spec)["added_tokens"] if token["content"] == "<|im_end|>"]
    (folder / "tokenizer.json").write_bytes(spec)
    (folder / "chat_template.jinja").symlink_to(configs / "Qwen3.8-27B.jinja")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))


@contextmanager
def recording(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as recorder:
        recorder.upstream, recorder.exchanges = (server.host, server.port), []
        threading.Thread(target=recorder.serve_forever, args=(0.02,)).start()
        try:
            yield recorder
        finally:
            recorder.shutdown()


@contextmanager
def session(build_dir, shared, folder, **options):
    """`options` are those of the scripted server."""
    require_isolation()
    for name in ("model", "home", "project", "tmp"):
        (folder / name).mkdir()
    write_model(folder / "model", shared)
    defaults = {
        "names": [MODEL],
        "max_model_len": CONTEXT_TOKENS,
        "token_log": str(folder / "prompts.jsonl"),
    }
    command = [build_dir / "drive_scripted_server", folder / "model", json.dumps(defaults | options)]
    with serving.start(command) as server, recording(server) as recorder:
        yield Session(f"http://127.0.0.1:{recorder.server_port}", server, recorder.exchanges, folder)
