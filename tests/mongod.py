"""A real `mongod` on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pymongo

from headrace.orchestration.server import free_port


def find_mongod():
    return shutil.which("mongod", path=os.pathsep.join([os.environ["PATH"], f"{sys.prefix}/mongodb/bin"]))


class Mongod:
    def __init__(self, folder, *flags):
        self._folder, self._flags, self._port = Path(folder), flags, free_port()
        self.uri = f"mongodb://127.0.0.1:{self._port}"
        self.client = pymongo.MongoClient(self.uri)

    def start(self):
        places = [
            "--dbpath",
            self._folder,
            "--bind_ip",
            "127.0.0.1",
            "--port",
            str(self._port),
            "--nounixsocket",
        ]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen([find_mongod(), *places, *self._flags], stdout=log)
        with pymongo.MongoClient(self.uri, serverSelectionTimeoutMS=60_000) as probe:
            probe.admin.command("ping")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        if self._process.poll() is None:
            self.client.close()
        self.kill()
