"""Headrace as users get it: installed outside the checkout, and with a package of plugins beside it."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import ROOT, sums


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "headrace"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call(*git, *command)
    return folder


def installed(folder, *packages):
    """Runs Python in `folder`, with these packages ahead of the checkout and its dependencies."""
    flags = "--no-deps", "--no-build-isolation", "--no-index", "--target", folder / "site"
    call(sys.executable, "-m", "pip", "install", *flags, *packages)
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": f"{folder}/site:{ROOT}/tests/startup"}}
    assert call(sys.executable, "-c", "import headrace.flows as f; print(f.__file__)", **options).startswith(
        str(folder / "site")
    )
    return lambda *arguments: call(
        sys.executable, folder / "site/bin/headrace", *arguments, "--json", **options
    )


def test_a_wheel_trains_a_model_with_the_plugins_of_another_package(fresh, source):
    call(
        sys.executable,
        "-c",
        f"from setuptools import build_meta as b; b.build_wheel({str(fresh.folder)!r})",
        cwd=source,
    )
    (wheel,) = fresh.folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"headrace"}
    assert {"headrace/deployments/prefect.yaml", "headrace/plugins/chat/chatml.jinja"} <= set(names)

    headrace = installed(fresh.folder, wheel, source / "examples/plugin")
    shutil.copy(source / "examples/plugin/job.yaml", fresh.file)
    with closing(sqlite3.connect(fresh.folder / "shop.db")) as database, database:
        database.execute("CREATE TABLE parts (name, size)")
        database.executemany(
            "INSERT INTO parts VALUES (?, ?)", [*(("gear", n) for n in range(30)), (None, None)]
        )
    flags = "job.yaml", "--set", f"model={fresh.model}", "--set", "holdout=0", "--direct", "--workers", 1
    report = json.loads(headrace("run", *flags))
    assert (report["records"]["dropped"], report["samples"], report["steps"]) == ({"empty row": 1}, 60, 4)
    assert "sqlite://shop.db/parts#31" in Path(report["report"]).read_text()


def test_a_git_url_trains_a_model(fresh, source):
    headrace = installed(fresh.folder, f"git+{source.as_uri()}")
    fresh.job(sums(20), seq_len=96, train={"steps": 2})
    report = json.loads(headrace("run", "job.yaml", "--direct", "--workers", 1))
    assert Path(report["model"], "model.safetensors").exists()
