"""Refuses to build from a clone without links: its wheel would lack the linked folders."""

from pathlib import Path

from setuptools import setup

for name in ("flows", "tasks", "plugins", "deployments"):
    if not (Path(__file__).parent / "headrace" / name).is_dir():
        raise SystemExit(
            f"headrace/{name} must be a link to ../{name}. Clone with `git clone -c core.symlinks=true`."
        )

setup()
