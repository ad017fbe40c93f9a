"""The rules of the layout that import-linter cannot state. docs/architecture.md gives their reasons."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.parallel.pool import PRELOAD
from tests.support import ROOT

SOURCES = [path for top in ("headrace", "flows", "tasks", "plugins") for path in (ROOT / top).rglob("*.py")]
TASKS = sorted(path for path in ROOT.glob("tasks/*.py") if path.stem != "__init__")


def package_of(path):
    parts = path.parent.relative_to(ROOT).parts
    return ".".join(parts if parts[0] == "headrace" else ("headrace", *parts))


def test_the_top_of_the_package_holds_at_most_ten_modules():
    assert len(list(ROOT.glob("headrace/*.py"))) <= 10


@pytest.mark.parametrize("path", TASKS, ids=lambda path: path.stem)
def test_a_task_file_holds_one_task_of_its_name(path):
    functions = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    tasks = [f.name for f in functions if any(ast.unparse(d).startswith("task(") for d in f.decorator_list)]
    assert tasks == [path.stem]


def test_no_package_and_no_direct_run_imports_a_slow_library():
    packages = {package_of(path) for path in SOURCES if path.name == "__init__.py"}
    modules = sorted({*packages, *PRELOAD, "headrace.flows.run", "headrace.flows.evaluate"})
    program = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert {"torch", "transformers", "prefect"}.isdisjoint(loaded.stdout.split())


def test_the_files_that_the_architecture_page_names_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 30
    assert [
        name for name in names if not any(Path(ROOT, top, name).exists() for top in ("", "headrace"))
    ] == []
