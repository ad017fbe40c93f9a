"""An OpenAI-compatible server on loopback, which answers as the test tells it to."""

import json
import threading
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from tests.loopback import LoopbackServer


class Raw(NamedTuple):
    status: int
    body: str = ""
    headers: tuple = ()


class ChatServer(LoopbackServer):
    def __init__(self):
        self.models = ["only"]
        self.answer = lambda request: "Verdict: pass"
        """Gives a request's text, its whole message, a `Raw` response, or None to hang up."""
        self.requests, self.keys = [], []
        self.open = self.most_open = 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        super().__init__(_Handler)
        self._server.handle_error = lambda *_: None  # a client that has timed out is gone
        self.url += "/v1"

    def stall(self, request=None):
        self.closing.wait()

    def __exit__(self, *_):
        self.closing.set()
        super().__exit__()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listed = json.dumps({"data": [{"id": name} for name in self.server.owner.models]})
        self._send(Raw(200, listed) if self.path == "/v1/models" else Raw(404, "Not here."))

    def do_POST(self):
        server, request = self.server.owner, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        answer = server.answer(request)
        with server.lock:
            server.open -= 1
        if isinstance(answer, str):
            answer = {"role": "assistant", "content": answer}
        if isinstance(answer, dict):
            answer = Raw(200, json.dumps({"choices": [{"message": answer, "finish_reason": "stop"}]}))
        if answer:
            self._send(answer)

    def _send(self, raw):
        self.send_response(raw.status)
        for name, value in (*raw.headers, ("Content-Length", len(raw.body.encode()))):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(raw.body.encode())

    def log_message(self, *_):
        pass
