import os
import uuid

import pytest

from tests.s3 import S3, find_weed


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not find_weed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no SeaweedFS, and no conda to install it")
    with S3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """The address of an empty folder, with an empty cache."""
    for name, value in (s3.environment | {"HEADRACE_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"
