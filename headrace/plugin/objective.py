"""The contract of an objective, which chooses the model and the loss that a job trains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from headrace.plugin.base import Plugin
from headrace.settings.plugin_spec import PluginSpec

if TYPE_CHECKING:  # they import torch
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class Objective(Plugin, ABC):
    """Describes what training minimises, and creates the `Learner` that holds the model and its loss.

    A job names it under `train.objective`, and sets the keys of its `Settings` under `train`. The class is
    never instantiated. Its module is imported whenever the job file is read, so it should import torch only
    inside `learner`. tests/releases/points.py has a complete example.
    """

    lr: ClassVar[float | None] = None
    """The default of `train.lr` for this objective, in place of the engine's."""

    needs: ClassVar[frozenset[str]] = frozenset()
    """The batch keys that the loss reads. A job is refused unless its kind's `batch_keys` has all of them."""

    @classmethod
    def metrics(cls, settings: Any) -> dict[str, Literal["higher", "lower"]]:
        """Return the metrics that a gate can compare, and which direction is better for each.

        The learner must add each of them to `Scoring.units`. The first is the gate's default.
        """
        return {"loss": "lower"}

    @classmethod
    def scoring_inputs(cls, settings: Any, folder: Path) -> object:
        """Return JSON values for whatever else decides an evaluation, such as the code of a scorer.

        They join the settings, the data and the weights in the evaluation's cache key. `folder` is the job's.
        """
        return None

    @classmethod
    @abstractmethod
    def learner(cls, settings: Any, setup: Setup) -> Learner:
        """Load `setup.model` onto `setup.device`, and return its learner.

        This is called on every rank for training, and once for each evaluation. torch is seeded first.
        """

    # The remaining members are for built-in objectives only, and may change.

    lora_lr: ClassVar[float | None] = None
    """What takes the place of `lr` under LoRA."""
    relative_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that measure a model against the job's reference, or else against the job's `model`."""
    measures_reply_length: ClassVar[bool] = False
    """Whether the engine is to report `reply_length`, from replies that it generates."""

    @classmethod
    def reference(cls, settings: Any) -> str | None:
        """Return the model that `train.reference` names."""
        return None

    @classmethod
    def workload(cls, settings: Any, job: JobInfo, model: Model) -> Workload | None:
        """Return what training `model` asks of the hardware, from its configuration, or None if unknown."""
        return None

    @classmethod
    def reward_scorer(cls, settings: Any) -> PluginSpec | None:
        """Return the scorer that `train.scorer` names. The engine reports its mean as `reward`."""
        return None
