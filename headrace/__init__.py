"""Headrace takes raw training data to a trained model.

The public names here are `load` and `JobError`. docs/reference/plugins.md lists the others.
Importing this package is cheap: pool workers do it, and they must not pay for torch.
"""

import os
from typing import TYPE_CHECKING, Any

from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.loader import load

__all__ = ["JobError", "load"]

# Dependencies read these when they are imported. A value that the user has set stays.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30",  # deployments/automations.yaml counts on it
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large tensors, which saves most page faults
    "WANDB_ERROR_REPORTING": "false",
}.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    if name == "load":
        from headrace.loader import load

        return load
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")
