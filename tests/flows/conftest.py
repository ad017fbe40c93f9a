import os
from pathlib import Path

import pytest

from headrace.cli import server


@pytest.fixture(scope="session")
def prefect():
    """The suite's server, with its UI, scheduler and automations."""
    with server.private_server(Path(os.environ["PREFECT_HOME"]), server.free_port(), whole=True) as url:
        yield url
        server.wait_until_recorded()
