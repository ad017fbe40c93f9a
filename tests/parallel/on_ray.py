"""Prepares jobs on a Ray cluster of two nodes, for test_ray.py, which gives it a network of its own."""

import json
import os
import socket
import subprocess
import sys
import time

from ray.cluster_utils import Cluster

from headrace.cli.main import main

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl", "ip6"))] == [
        "lo"
    ]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    cluster = Cluster()
    for os.environ["NODE"] in ("first", "second"):
        cluster.add_node(num_cpus=2, object_store_memory=10**8, include_dashboard=False)
    del os.environ["NODE"]
    for arguments in json.loads(sys.argv[1]):
        began = time.monotonic()
        assert main([*arguments, "--json", "--set", f"ray={cluster.address}"]) == 0
        print(f"It took {time.monotonic() - began:.0f} s.", file=sys.stderr)
    os._exit(0)  # the namespace ends Ray's processes with this one
