"""A server on the loopback interface whose replies a test writes, for the benchmark clients."""

import json
import threading
from http.server import ThreadingHTTPServer

import mock_hub


def event(payload):
    return b"data: %s\n\n" % json.dumps(payload).encode()


class Handler(mock_hub.Handler):
    """Takes the hub's quiet handling and its plain `reply`, and answers other routes."""

    def stream(self, parts, end=b"0\r\n\r\n"):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for part in parts:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(end)

    def do_GET(self):
        self.server.gets.append(self.path)
        if self.path in self.server.pages:
            return self.reply(200, self.server.pages[self.path]().encode())
        self.reply(200 if len(self.server.gets) > self.server.unhealthy_polls else 503)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.index = len(self.server.posts)
            self.server.posts.append(self)
        self.server.behave(self)


class Mock(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, behave):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.posts, self.gets, self.unhealthy_polls = [], [], 0
        self.pages = {}  # path -> a function that gives the text
        self.behave = behave

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()
        return self

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()
