"""Runs training as another deployment, such as one on a GPU pool."""

import logging
from typing import Any

from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment

from headrace.errors import HeadraceError
from headrace.orchestration.crashes import MAX_CRASHES

log = logging.getLogger(__name__)


class TrainingCancelled(BaseException):
    """Someone cancelled the training run. It is no `Exception`, so that no failure is announced."""


def run_training_deployment(deployment: str, parameters: dict[str, Any]) -> None:
    """Run the deployment and wait for it. A run that crashes is started again, and resumes."""
    for _ in range(MAX_CRASHES):
        child = run_deployment(deployment, parameters=parameters, poll_interval=2)
        assert isinstance(child, FlowRun)
        assert child.state is not None
        if child.state.is_completed():
            return
        if child.state.is_cancelled():
            raise TrainingCancelled(f"The training run '{child.name}' was cancelled.")
        if not child.state.is_crashed():
            raise HeadraceError(f"The training run '{child.name}' failed: {child.state.message}")
        log.warning("The training run '%s' crashed: %s", child.name, child.state.message)
    raise HeadraceError(f"Training has crashed {MAX_CRASHES} times in a row, so it is not started again.")
