"""What a flow returns, and `--json` prints."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec

from headrace.manifest import Manifest, SourceEntry, drops_file, read_manifest
from headrace.runs.history import History, RunRecord
from headrace.runs.metrics import sum_metrics
from headrace.shards import accounting
from headrace.shards.accounting import Account
from headrace.steps.select import PreparedData
from headrace.steps.train import TrainedModel

Report = dict[str, Any]


def preparation_report(prepared: PreparedData) -> Report:
    manifest = read_manifest(prepared.manifest)[1]
    parts = sum(len(source.shards) for source in manifest.sources)
    return {
        "manifest": str(prepared.manifest),
        **_figures(manifest, manifest.sources),
        "parts": {"built": prepared.built, "reused": parts - prepared.built},
        "drops": str(drops_file(prepared.manifest)),
        "sources": {source.name: _figures(manifest, [source]) for source in manifest.sources},
        "excluded": manifest.excluded,
    }


def _figures(manifest: Manifest, sources: Sequence[SourceEntry]) -> Report:
    account = accounting.sum_accounts(source.account for source in sources)
    train = [group for source in sources for group in source.train]
    return {
        "records": _records(account),
        "samples": sum(group.samples for group in train),
        "tokens": sum(source.tokens for source in sources),
        "trained_tokens": sum(source.trained_tokens for source in sources),
        "fill": manifest.fill(sources),
        "notes": account.notes,
    }


def training_report(history: History, trained: TrainedModel, metrics: Report, record: RunRecord) -> Report:
    verdict = (
        f"The gate {'passed' if record.promoted else 'refused'} it: {record.verdict}."
        if record.verdict
        else None
    )
    promoted = history.current == record.run
    if promoted != record.promoted:
        verdict = f"`headrace promote` has chosen {'it' if promoted else 'another model since'}."
    report = {
        "model": str(trained.model),
        "steps": trained.steps,
        "training": sum_metrics(trained.model.parent),
        "metrics": metrics,
        "promoted": promoted,
        "gate": msgspec.json.decode(msgspec.json.encode(record.verdict)),
        "verdict": verdict
        or ("No gate has compared it." if record.promoted else "Its scores are not finite."),
        "current": history.current and str(history.link),
    }
    if trained.rounds:
        count, account = trained.rounds
        report["rounds"] = {"count": count, "records": _records(account), "notes": account.notes}
    return report


def training_line(totals: Report) -> str:
    line = (
        f"Trained on {totals['tokens']:,} tokens in {timedelta(seconds=round(totals['seconds']))}, "
        f"of which {totals['data_wait']:.2%} was spent waiting for data."
    )
    if saved := totals["tokens"] - totals["computed_tokens"]:
        line += f" Shared prefixes saved {saved / totals['tokens']:.0%} of the tokens from being computed."
    return line


def _records(account: Account) -> Report:
    return {name: getattr(account, name) for name in ("read", "kept", "held_out", "dropped")}
