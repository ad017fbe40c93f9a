"""A real S3 server on loopback, behind a relay that counts requests, and can refuse writes or go down."""

import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import fsspec

from headrace.orchestration.server import free_port

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_BODY = b"<Error><Code>AccessDenied</Code><Message>Access Denied.</Message></Error>"
_DENIED = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)


def find_weed():
    return shutil.which("weed", path=os.pathsep.join([os.environ["PATH"], f"{sys.prefix}/seaweedfs/bin"]))


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        s3 = self.server.s3
        with suppress(OSError), socket.create_connection(("127.0.0.1", s3.port)) as server:
            for each in (server, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for ready in select.select([server, self.request], [], [])[0]:
                    data = ready.recv(1 << 16)
                    if not data or time.monotonic() < s3.down_until:
                        return None
                    if s3.read_only and re.match(rb"(PUT|POST|DELETE) /", data):
                        return self.request.sendall(_DENIED)
                    if found := re.match(rb"GET /\S+/objects/../(\w+) ", data):
                        s3.fetched[found[1].decode()] += 1
                    (server if ready is self.request else self.request).sendall(data)


class S3:
    def __init__(self, folder):
        self._folder, self.port, self.fetched, self.down_until = folder, free_port(), Counter(), 0
        self.read_only = False

    def __enter__(self):
        ports = [
            f"-{part}.port{grpc}={free_port()}"
            for part in ("master", "volume", "filer")
            for grpc in ("", ".grpc")
        ]
        ports += [f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.raftHashicorp"]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [find_weed(), "server", "-s3", f"-dir={self._folder}", *ports, *options],
                stderr=log,
                stdout=log,
                env=os.environ | CREDENTIALS,
            )
        self._relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay)
        self._relay.s3, self._relay.daemon_threads = self, True
        self._relay.socket.listen(128)
        threading.Thread(target=self._relay.serve_forever, daemon=True).start()
        self.environment = CREDENTIALS | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._relay.server_address[1]}"
        }
        self.files = fsspec.filesystem(
            "s3",
            key="test",
            secret="test",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            use_listings_cache=False,
        )
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.1)
        self.files.mkdir("bucket")
        return self

    def __exit__(self, *_):
        self._relay.shutdown()
        self._relay.server_close()
        self._process.kill()
        self._process.wait()
