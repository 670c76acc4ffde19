"""A Hugging Face hub on the loopback interface, with a CDN on a second port, and faults on demand."""

import hashlib
import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_ENTRIES = 4


def git_sha1(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".gguf", ".bin"))


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if is_large(name) else git_sha1(data)


@dataclass
class Repo:
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    token: str | None = None  # if set, the repo is gated
    hides_hashes: bool = False
    listed: dict = field(default_factory=dict)  # file name -> fields that replace the true ones


@dataclass
class Seen:
    at_cdn: bool
    path: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def reply(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut_at])
        self.close_connection = cut_at is not None

    def refuse(self, status, code):
        self.reply(status, b'{"error": "refused"}', {"X-Error-Code": code})

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        at_cdn = self.server is hub.cdn
        hub.seen.append(Seen(at_cdn, unquote(path), dict(self.headers)))
        parts = [unquote(part) for part in path.split("/")[1:]]
        if at_cdn:
            name = "/".join(parts[1:])
            return self.send_file(name, hub.large_files[parts[0]], {})
        if hub.hub_faults:
            return hub.hub_faults.pop(0)(self)
        is_api = parts[0] == "api"
        owner, model, verb, revision, *rest = parts[2:] if is_api else parts
        repo_id = f"{owner}/{model}"
        if repo_id in hub.renamed:
            return self.reply(307, headers={"Location": self.path.replace(repo_id, hub.renamed[repo_id])})
        repo = hub.repos.get(repo_id)
        if not repo:
            return self.refuse(404 if "Authorization" in self.headers else 401, "RepoNotFound")
        commit = repo.refs.get(revision) or next((c for c in repo.commits if c.startswith(revision)), None)
        if not commit:
            return self.refuse(404, "RevisionNotFound")
        if verb == "revision":
            return self.reply(200, json.dumps({"id": repo_id, "sha": commit}).encode())
        if verb == "tree":
            return self.send_listing(repo, commit)
        return self.resolve(repo, commit, "/".join(rest))

    do_HEAD = do_GET

    def has_access(self, repo):
        return not repo.token or self.headers["Authorization"] == f"Bearer {repo.token}"

    def send_listing(self, repo, commit):
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": "figures"}]
        for name, data in repo.commits[commit].items():
            entry = {"type": "file", "oid": git_sha1(data), "size": len(data), "path": name}
            if is_large(name):
                oid = "*" * 64 if repo.hides_hashes and not self.has_access(repo) else etag(name, data)
                entry |= {
                    "oid": git_sha1(b"pointer"),
                    "lfs": {"oid": oid, "size": len(data), "pointerSize": 7},
                }
            entries.append(entry | repo.listed.get(name, {}))
        url = urlsplit(self.path)
        end = int(parse_qs(url.query).get("cursor", [0])[0]) + PAGE_ENTRIES
        link = {"Link": f'<{self.server.url}{url.path}?cursor={end}>; rel="next"'} if entries[end:] else {}
        self.reply(200, json.dumps(entries[end - PAGE_ENTRIES : end]).encode(), link)

    def resolve(self, repo, commit, name):
        if not self.has_access(repo):
            return self.refuse(403 if "Authorization" in self.headers else 401, "GatedRepo")
        data = repo.commits[commit].get(name)
        if data is None:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = etag(name, data)
        if not is_large(name):
            return self.send_file(name, data, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'})
        hub = self.server.hub
        hub.large_files[tag] = data
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{tag}"', "X-Linked-Size": len(data)}
        self.reply(302, b"Found", headers | {"Location": f"{hub.cdn.url}/{tag}/{quote(name)}?signed=1"})

    def send_file(self, name, data, headers):
        faults = self.server.hub.file_faults.get(name)
        if faults and self.command == "GET":
            return faults.pop(0)(self, data)
        self.send_range(data, headers)

    def send_range(self, data, headers=None, cut_at=None):
        if "Range" not in self.headers:
            return self.reply(200, data, headers, cut_at)
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        content_range = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        self.reply(206, data[start:], (headers or {}) | content_range, cut_at)


class MockHub:
    """`hub_faults` answer the hub's next requests, and `file_faults[name]` those for a file's bytes."""

    def __init__(self, home, tls=None):
        self.home = home
        self.repos, self.renamed, self.large_files = {}, {}, {}
        self.hub_faults, self.file_faults, self.seen = [], {}, []
        self.closing = threading.Event()
        self.front, self.cdn = self.serve("127.0.0.1", tls), self.serve("localhost", None)

    def serve(self, host, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.hub = self
        server.url = f"{'https' if tls else 'http'}://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        return server

    def close(self):
        if not self.closing.is_set():
            self.closing.set()
            for server in (self.front, self.cdn):
                server.shutdown()
                server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def publish(self, repo_id, files, ref="main"):
        repo = self.repos.setdefault(repo_id, Repo())
        commit = git_sha1(f"{repo_id} {len(repo.commits)}".encode())
        repo.commits[commit], repo.refs[ref] = dict(files), commit
        return commit

    def environment(self, **variables):
        """This process's, with nothing that could lead to the real hub, its cache or a real token."""
        foreign = ("HF_", "HUGGING", "XDG_", "TRANSFORMERS_")
        kept = {k: v for k, v in os.environ.items() if not k.startswith(foreign) and "proxy" not in k.lower()}
        return kept | {"HOME": str(self.home), "HF_ENDPOINT": self.front.url} | variables

    def downloads(self, name):
        """The requests that were answered with this file's bytes."""
        return [s for s in self.seen if s.path.endswith(f"/{name}") and s.at_cdn == is_large(name)]
