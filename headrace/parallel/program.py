"""Runs a program that is not Python, so that it can go under the watchdog with `to_group`."""

import subprocess
import sys

if __name__ == "__main__":
    sys.exit(subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL))
