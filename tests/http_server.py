"""A real HTTP server on loopback, with ranges, validators and faults on demand."""

import hashlib
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.loopback import LoopbackServer


class Site(LoopbackServer):
    def __init__(self):
        self.files = {}
        self.headers = {}
        self.redirects = {}
        self.targets = []
        """The path and query of each request, exactly as it arrived."""
        self.faults = []
        """One for each coming request: a status, "short", or a function to call first."""
        self.etags = self.ranges = True
        self.posted, self.log = [], []
        """(path, request headers, status)"""
        self.post_headers, self.post_faults = [], []
        super().__init__(_Handler)
        self._server.handle_error = lambda *_: None  # a client that has timed out is gone

    def add(self, path, content):
        self.files[path] = content.encode() if isinstance(content, str) else content
        return self.url + path

    @property
    def statuses(self):
        return [status for _, _, status in self.log]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server.owner, urlsplit(self.path).path
        fault = site.faults.pop(0) if site.faults else None
        if callable(fault):
            fault()
        body, status, headers = site.files.get(path), 200, dict(site.headers)
        if path in site.redirects:
            body, status, headers = b"", 302, {"Location": site.redirects[path]}
        elif body is None or isinstance(fault, int):
            body, status = b"<html>No.</html>", fault or 404
        elif site.etags:
            etag = headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
            if self.headers["If-None-Match"] == etag:
                body, status = b"", 304
            elif site.ranges and self.headers["Range"] and self.headers["If-Range"] == etag:
                start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
                headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
                body, status = body[start:], 206
        site.targets.append(self.path)
        site.log.append((path, self.headers, status))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "short" else body)

    def do_POST(self):
        site = self.server.owner
        status = site.post_faults.pop(0) if site.post_faults else 204
        site.posted.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        site.post_headers.append(dict(self.headers))
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
