import os
import runpy
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path

# Before Prefect is imported: the suite must not touch the developer's own server or profile.
_HOME = tempfile.mkdtemp(prefix="headrace-prefect-")
for _name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[_name]
os.environ |= {"PREFECT_HOME": _HOME, "HEADRACE_RETRY_DELAYS": "0.1,0.2"}
os.environ["PATH"] += f"{os.pathsep}{sys.prefix}/llama.cpp/bin"

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
runpy.run_path(os.path.join(_STARTUP, "sitecustomize.py"))

# A background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from headrace.strings import references  # noqa: E402
from tests import tiny  # noqa: E402
from tests.http_server import Site  # noqa: E402
from tests.mongod import Mongod, find_mongod  # noqa: E402
from tests.rounds.queues import TRAIN  # noqa: E402
from tests.s3 import S3, find_weed  # noqa: E402
from tests.support import Project, sums  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These start early, so that neither process is left alone with a long file at the end.
_SLOW = ("test_launch", "test_ray", "test_remote")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the suite's two processes, one gets all tests of the Prefect server, and starts with them."""
    items.sort(key=lambda item: ("prefect" not in item.fixturenames, item.path.stem not in _SLOW))
    for item in items:
        group = "prefect" if "prefect" in item.fixturenames else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of ids, which both processes must agree on. An archive holds the time it was made."""
    return argname if isinstance(val, bytes) else None


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """A tiny Llama with SmolLM2's tokenizer and template."""
    return tiny.save_model(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tiny Llama with a vocabulary of a few hundred tokens."""
    return tiny.save_model(tmp_path_factory.mktemp("small"), tokenizer=tiny.small_tokenizer())


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return tiny.save_encoder(
        tmp_path_factory.mktemp("cross"), "AutoModelForSequenceClassification", num_labels=1
    )


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A tiny BERT with MiniLM's tokenizer."""
    return tiny.save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.save_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    return tiny.save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def mongod(tmp_path_factory):
    if not find_mongod():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no mongod, and no conda to install one")
    with Mongod(tmp_path_factory.mktemp("mongod")) as running:
        yield running


@pytest.fixture
def database(mongod):
    return mongod.client[uuid.uuid4().hex]


@pytest.fixture
def queued(fresh, mongod, database):
    """Writes a rollouts job that trains from the test's database."""

    def job(train=None, **source):
        source = {"path": f"{mongod.uri}/{database.name}", "round_size": 4, **source}
        return fresh.job(kind="rollouts", sources=[source], seq_len=48, train=TRAIN | (train or {}))

    return job


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not find_weed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no SeaweedFS, and no conda to install it")
    with S3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def llama_cpp():
    if not shutil.which("llama-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no llama-server, and no conda to install it")


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """The address of an empty folder, with an empty cache."""
    for name, value in (s3.environment | {"HEADRACE_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def project(tmp_path, shared_store, smol):
    """Uses the real tokenizer. The store is shared, so that it is loaded once."""
    return Project(tmp_path, shared_store, smol)


@pytest.fixture
def fresh(tmp_path, small):
    """Has a store of its own, and the small vocabulary."""
    return Project(tmp_path, tmp_path / ".headrace", small)


@pytest.fixture
def growing(fresh, monkeypatch):
    """A chat job whose folder of data has several small parts."""
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 2000)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 2000)
    fresh.write("d/a.jsonl", sums(60))
    fresh.write("d/b.jsonl", sums(2, 100))
    fresh.write("t.jinja", tiny.CHATML)
    train = {"steps": 3, "rows_per_step": 2, "checkpoint_every": 1, "device": "cpu"}
    return fresh.job(sources=["d"], chat_template="t.jinja", seq_len=96, holdout=0.2, train=train)


@pytest.fixture
def search(tmp_path, shared_store, bert):
    """A retrieval job."""
    return Project(tmp_path, shared_store, bert, "retrieval")


@pytest.fixture
def music(tmp_path, shared_store, t5):
    return Project(tmp_path, shared_store, t5, "music")


@pytest.fixture
def site():
    with Site() as running:
        yield running


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])
        opened = browser.new_page(viewport={"width": 1280, "height": 900})
        opened.set_default_timeout(90_000)
        yield opened
        browser.close()


@pytest.fixture(scope="session")
def prefect():
    """The suite's server, with its UI, scheduler and automations."""
    from headrace.orchestration import server

    with server.private_server(
        Path(os.environ["PREFECT_HOME"]), server.free_port(), with_services=True
    ) as url:
        yield url
        server.wait_until_recorded()


@pytest.fixture
def client(prefect):
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as opened:
        yield opened


@pytest.fixture(autouse=True)
def _forget_references():
    """A process conceals the values that any job has read, and this one runs many."""
    yield
    references._references.clear()
