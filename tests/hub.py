"""A stand-in for the Hugging Face hub on loopback: the requests that `huggingface_hub` makes to publish.

It takes every file inline, where the real hub has large ones sent by LFS or Xet.
"""

import base64
import json
import re
from http.server import BaseHTTPRequestHandler

from tests.loopback import LoopbackServer

TOKEN = "hf_the_right_token"


class Hub(LoopbackServer):
    """Holds one repository. A commit is a dictionary of files, and its id is its number."""

    def __init__(self):
        self.commits, self.tags, self.is_private = [{}], {}, None
        super().__init__(_Handler)

    def answer(self, path, body):
        if path == "/api/repos/create":
            request, is_new = json.loads(body), self.is_private is None
            if is_new:
                self.is_private = request.get("private") or request.get("visibility") == "private"
            return 200 if is_new else 409, {"url": f"{self.url}/{request['organization']}/{request['name']}"}
        if path == "/api/validate-yaml":
            return 200, {}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {
                "files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]
            }
        if "/commit/" in path:
            files = dict(self.commits[-1])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            self.commits.append(files)
            oid = f"{len(self.commits) - 1:040}"
            return 200, {"commitOid": oid, "commitUrl": f"{self.url}/acme/bot/commit/{oid}"}
        if match := re.search(r"/tag/(\d+)", path):
            tag = json.loads(body)["tag"]
            status = 409 if tag in self.tags else 200
            self.tags.setdefault(tag, int(match[1]))
            return status, {}
        siblings = [{"rfilename": name} for name in self.commits[-1]]
        return 200, {"id": "acme/bot", "private": self.is_private, "siblings": siblings}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, answer = 401, {"error": "Invalid credentials"}
        if self.headers["Authorization"] == f"Bearer {TOKEN}":
            status, answer = self.server.owner.answer(self.path.partition("?")[0], body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
