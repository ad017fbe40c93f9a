"""Says in a few sentences what a night has done, for the log, the state and the notification of its run."""

from datetime import timedelta

from headrace.reports.results import ExportFigures, PrepareResult, ScoreFigures, TrainResult
from headrace.runs.metrics import TrainingTotals
from headrace.store.paths import to_store_path


def identify_run(result: TrainResult) -> str:
    return to_store_path(result["model"]).parent.name


def describe_data(prepared: PrepareResult, new_records: int) -> str:
    records = prepared["records"]
    return (
        f"Records: {records['read']:,} read, {records['held_out']:,} held out, "
        f"{sum(records['dropped'].values()):,} dropped and {records['kept']:,} to train on, of which "
        f"{new_records:,} are new to the current model."
    )


def describe_training(result: TrainResult) -> str:
    totals = result["training"]
    time = timedelta(seconds=round(totals["seconds"]))
    cost = f"Training: {result['steps']:,} steps on {totals['tokens']:,} tokens, in {time}."
    return cost + describe_replay(totals)


def describe_replay(totals: TrainingTotals) -> str:
    """Return a sentence to append, if the run has trained on records that its starting model had seen."""
    new, replayed = totals["new_records"], totals["replayed_records"]
    return f" Records: {new:,} new and {replayed:,} replayed." if replayed else ""


def describe_score(row: ScoreFigures) -> str:
    scores = {"base": row["base"], "current": row["current"], "new": row["new"]}
    shown = ", ".join(f"{name} {score:.4f}" for name, score in scores.items() if score is not None)
    source = f" of {row['source']}" if row["source"] else ""
    return f"Score: {row['metric']} on {row['records']:,} held-out records{source}: {shown}."


def describe_outcome(result: TrainResult) -> str:
    """Return why the night has ended as it has."""
    if result["outcome"] != "unchanged":
        return result["verdict"]
    if result["skipped"]:
        return f"{result['skipped']}, so nothing was trained. The model of {identify_run(result)} stands."
    standing = "is the current one" if result["promoted"] else "is not current"
    return (
        f"Nothing has changed, so nothing was trained. The data and the settings are those of the run "
        f"{identify_run(result)}, whose model {standing}."
    )


def describe_export(export: ExportFigures) -> str:
    if export["error"]:
        return f"The export {export['name']} has failed: {export['error']}"
    agreement = "" if export["agreement"] is None else f" (agreement {export['agreement']:.4g})"
    return f"Export {export['name']}{agreement}: {export['path']}"
