"""Refuses to build from a clone without links: its wheel would lack three subpackages."""

from pathlib import Path

from setuptools import setup

for name in ("flows", "tasks", "plugins"):
    if not (Path(__file__).parent / "headrace" / name / "__init__.py").is_file():
        raise SystemExit(
            f"headrace/{name} must be a link to ../{name}. Clone with `git clone -c core.symlinks=true`."
        )

setup()
