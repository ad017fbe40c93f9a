"""Evaluates a loaded model on a manifest: by its learner's metrics, and by the job's scorers."""

from functools import cached_property
from typing import TYPE_CHECKING

from headrace.evaluation.examples import ExampleSet, load_examples
from headrace.evaluation.generation import complete_cached, complete_in_training
from headrace.evaluation.lengths import choose_for_length, measure_lengths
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
            job, completions = self._workspace.job, None
            if job.all_scorers and weights:
                self.check_ready()
                completions = self._complete_cached(weights, self._examples)
            elif job.all_scorers:
                completions = complete_in_training(builder, self._examples.prompts)
            units, lengths = Scores(), None
            if job.objective.plugin.measures_reply_length and weights:
                measured = choose_for_length(self._examples, is_generated=bool(job.all_scorers))
                lengths = measure_lengths(
                    measured, completions or self._complete_cached(weights, measured), units
                )
            return (
                self._score(folder, weights, completions, units, lengths) if builder.replicas.is_main else {}
            )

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

    def _complete_cached(self, weights: str, examples: ExampleSet) -> list[Completion]:
        return complete_cached(self._workspace, self._builder, self._manifest, weights, examples.prompts)

    def _score(
        self,
        folder: StorePath,
        weights: str | None,
        completions: list[Completion] | None,
        units: Scores,
        lengths: Metrics | None,
    ) -> Metrics:
        rated = None
        if completions is not None:
            rated = self._rater.rate(
                list(map(self._parse, self._examples.examples, completions)), folder, units
            )
        # Prompts that are only sampled from have no replies for the learner to score.
        metrics = (
            {}
            if self._workspace.job.sampling
            else self._builder.evaluate(self._manifest, folder, weights, units)
        )
        metrics = merge_metrics(metrics, lengths) if lengths else metrics
        units.save(folder)
        metrics = merge_metrics(rated, metrics) if rated else metrics
        return self._validation.without_seen(metrics, units) if self._validation else metrics
