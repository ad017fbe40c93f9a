"""Has a job's scorers rate a model's replies, and saves them as replies.jsonl."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, islice
from statistics import fmean
from typing import Any

from headrace.errors import HeadraceError, JobError
from headrace.evaluation.examples import ExampleSet, identify
from headrace.job.scorers import JobScorer, compute_reward
from headrace.plugin import Reply
from headrace.plugin.reply import describe_reply
from headrace.plugin.scorer import Answer, ScorerContext
from headrace.runs.replies import FORMAT, REPLIES_FILE, ReplyLine
from headrace.scores import Metrics, Scores
from headrace.store.paths import StorePath, write_file
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class Rater:
    """The scorers of a job, for one set of examples.

    The constructor raises `JobError` for what would fail the scoring, so call it before generating.
    """

    def __init__(self, workspace: Workspace, examples: ExampleSet) -> None:
        self._examples = examples
        self._context = ScorerContext(workspace.job.folder, workspace.store)
        self._scorers = [(scorer, scorer.ref.create()) for scorer in workspace.job.all_scorers]
        self._is_sampled = bool(workspace.job.sampling)
        self._has_warned = False
        self._is_rated: dict[str, list[bool]] = {}
        """By scorer, whether it applies to each example."""
        for scorer, plugin in self._scorers:
            with _naming(scorer):
                records = list(map(self._build_record, range(len(examples.examples))))
                is_rated = self._is_rated[scorer.name] = list(map(plugin.applies_to, records))
                records = list(compress(records, is_rated))
                plugin.check_ready(records, self._context)
            if len(records) < len(is_rated):
                level = logging.INFO if records else logging.WARNING
                log.log(
                    level,
                    "%s applies to %d of %d held-out replies.",
                    scorer.name,
                    len(records),
                    len(is_rated),
                )

    def applies(self, scorer: JobScorer) -> bool:
        """Return whether a scorer rates any of the examples."""
        return any(self._is_rated[scorer.name])

    def rate(self, replies: Sequence[Reply], folder: StorePath, units: Scores) -> Metrics:
        """Return the metrics of one reply to each example. Add them to `units`, and save them in `folder`."""
        numbers = iter(range(len(replies)))
        lines: list[ReplyLine] = []
        by_source, summaries = {}, defaultdict[str, dict[str, Any]](dict)
        for source, examples in self._examples.by_source.items():
            indices = list(islice(numbers, len(examples)))
            lines += [self._start_line(source, index, replies[index]) for index in indices]
            for scorer, plugin in self._scorers:
                rated = [index for index in indices if self._is_rated[scorer.name][index]]
                answers = [Answer(self._build_record(index), replies[index]) for index in rated]
                with _naming(scorer):
                    ratings = plugin.rate_answers(answers, self._context) if answers else []
                for index, (score, subscores, reason) in zip(rated, ratings, strict=True):
                    lines[index]["scores"] |= {scorer.name: score} | _prefix(scorer, subscores)
                    lines[index]["reasons"] |= {scorer.name: reason} if reason else {}
                summaries[source] |= _prefix(scorer, plugin.summarize_answers(answers))
            for index in indices if self._is_sampled else ():
                reward = compute_reward([scorer for scorer, _ in self._scorers], lines[index]["scores"])
                if reward is not None:
                    lines[index]["scores"] = {"reward": reward, **lines[index]["scores"]}
            by_source[source] = self._average(lines[indices[0] :]) | summaries[source]

        for line in lines:
            for metric, score in line["scores"].items():
                units.add(metric, line["record"], score)
            if "reward" in line["scores"]:
                line["reward"] = line["scores"]["reward"]
        if lines:
            write_file(folder / REPLIES_FILE, "".join(json.dumps(line) + "\n" for line in lines).encode())
        overall = self._average(lines)
        if overall["truncated"] and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d of %d replies were cut off at `train.max_new_tokens`, and are scored as they are.",
                overall["truncated"],
                len(lines),
            )
        return (next(iter(by_source.values())) if len(by_source) == 1 else overall) | {"sources": by_source}

    def _build_record(self, index: int) -> dict[str, Any]:
        """Return a new copy each time, since a scorer may change it."""
        return self._examples.kind.build_record(self._examples.examples[index])

    def _start_line(self, source: str, index: int, reply: Reply) -> ReplyLine:
        example, record = self._examples.examples[index], self._build_record(index)
        reference = record.get("reference")
        return {
            "format": FORMAT,
            "source": source,
            "record": example.record_id,
            "example": identify(example),
            "messages": record["messages"],
            "tools": record.get("tools", []),
            "reference": describe_reply(reference) if isinstance(reference, Reply) else None,
            "reply": str(reply),
            "parsed": describe_reply(reply),
            "scores": {},
            "reasons": {},
        }

    def _average(self, lines: Sequence[ReplyLine]) -> dict[str, Any]:
        """Return each metric's mean. A scorer that rates no line gives None, and no submetrics."""
        means: dict[str, Any] = {}
        names = [["reward"]] * self._is_sampled + [scorer.metrics for scorer, _ in self._scorers]
        for metrics in names:
            means[metrics[0]] = None
            for metric in metrics:
                if scores := [line["scores"][metric] for line in lines if metric in line["scores"]]:
                    means[metric] = fmean(scores)
        return means | {
            "prompts": len(lines),
            "truncated": sum("truncated" in line["parsed"] for line in lines),
        }


def merge_metrics(rated: Metrics, others: Metrics) -> Metrics:
    """Return the scorers' metrics followed by the learner's, overall and for each source."""
    sources = {**rated["sources"], **others.get("sources", {})}
    merged = {name: {**rated["sources"].get(name, {}), **values} for name, values in sources.items()}
    overall = {name: value for name, value in {**rated, **others}.items() if name != "sources"}
    return overall | {"sources": merged}


def _prefix(scorer: JobScorer, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{scorer.name}/{name}": value for name, value in values.items()}


@contextmanager
def _naming(scorer: JobScorer) -> Iterator[None]:
    """Begin the message of an error with the scorer's key and name."""
    label = f"{scorer.key}: {scorer.ref.name}"
    try:
        yield
    except HeadraceError as error:
        separator = " " if str(error).startswith(("failed on", "gave ")) else ": "
        raise type(error)(f"{label}{separator}{error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"{label} failed on a record: {error!r}") from None
