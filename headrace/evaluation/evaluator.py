"""Evaluates a loaded model on a manifest: by its learner's metrics, and by the job's scorers."""

from functools import cached_property
from typing import TYPE_CHECKING

from headrace.evaluation.examples import ExampleSet, load_examples
from headrace.evaluation.generation import complete_cached, complete_in_training
from headrace.evaluation.rating import Rater, merge_metrics
from headrace.evaluation.validation import Validation
from headrace.plugin.examples import Completion, ParseReply
from headrace.scores import Metrics, Scores
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

if TYPE_CHECKING:
    from headrace.training.builder import RunBuilder


class Evaluator:
    """Scores the model of `builder` on the held-out split of `manifest`, and saves the details.

    Pass `validation` if that split is one.
    """

    def __init__(
        self,
        workspace: Workspace,
        builder: "RunBuilder",
        manifest: StorePath,
        validation: Validation | None = None,
    ) -> None:
        self._validation = validation
        self._workspace = workspace
        self._builder = builder
        self._manifest = manifest

    def evaluate(self, folder: StorePath, weights: str | None = None) -> Metrics:
        """Evaluate the model. All ranks must call this, and all get the metrics.

        `weights` is the digest of a saved model, whose replies are cached. Without it, the weights are those
        of this moment in training.
        """
        builder = self._builder

        def evaluate_replica() -> Metrics:
            completions = None
            if self._workspace.job.all_scorers and weights:
                self.check_ready()
                completions = complete_cached(
                    self._workspace, builder, self._manifest, weights, self._examples.prompts
                )
            elif self._workspace.job.all_scorers:
                completions = complete_in_training(builder, self._examples.prompts)
            return self._score(folder, weights, completions) if builder.replicas.is_main else {}

        return builder.setup.ranks.broadcast(builder.run_on_replicas(evaluate_replica) or {})

    def check_ready(self) -> None:
        """Raise `JobError` if the replies could not be parsed or scored."""
        _ = self._rater, self._parse

    @cached_property
    def _examples(self) -> ExampleSet:
        return load_examples(self._workspace, self._manifest)

    @cached_property
    def _rater(self) -> Rater:
        return Rater(self._workspace, self._examples)

    @cached_property
    def _parse(self) -> ParseReply:
        return self._examples.kind.create_parser(self._builder.setup.model, self._examples.examples)

    def _score(self, folder: StorePath, weights: str | None, completions: list[Completion] | None) -> Metrics:
        units, rated = Scores(), None
        if completions is not None:
            rated = self._rater.rate(
                list(map(self._parse, self._examples.examples, completions)), folder, units
            )
        metrics = self._builder.evaluate(self._manifest, folder, weights, units)
        units.save(folder)
        metrics = merge_metrics(rated, metrics) if rated else metrics
        return self._validation.without_seen(metrics, units) if self._validation else metrics
