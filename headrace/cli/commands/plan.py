"""`headrace plan JOB`: the memory that a run needs, from the model's configuration alone."""

import json
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout, as_converter

if TYPE_CHECKING:
    from headrace.cli.sizing import PlanResult

_DEVICE_NAMES = {"cpu": "the CPU", "cuda": "a GPU"}


def _parse_size(text: str) -> int:
    from headrace.settings.sizes import parse_size  # `--help` imports no part of the engine

    return parse_size(text)


def plan(
    job: JobFile,
    /,
    *,
    memory: Annotated[
        int | None,
        Parameter(
            converter=as_converter(_parse_size),
            metavar="SIZE",
            help="The memory of each device, such as 24GiB. Default: this machine's.",
        ),
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Print the memory of one rank by part, whether it fits, and what other settings would need."""
    from headrace.cli.sizing import plan_job

    result = plan_job(job, flags.overrides, flags.store, memory)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print(*_format(result), sep="\n", file=stdout)
        if memory and result["device"] == "cpu":
            print("\nThis plan is for the CPU. To plan for a GPU, add --set train.device=cuda.", file=stdout)


def _format(result: "PlanResult") -> list[str]:
    ranks = f"Each of {result['ranks']} ranks" if result["ranks"] > 1 else "The run"
    lengths = "in the prepared data" if result["is_prepared"] else "that `seq_len` allows"
    lines = [
        f"The model has {result['parameters']:,} parameters.",
        f"{ranks} computes on {_DEVICE_NAMES[result['device']]} in {result['precision']}, "
        f"in {result['passes']}.",
        f"The longest sample {lengths} has {result['sample_tokens']:,} tokens.",
        "",
        *(f"{_gib(size):>11}  {name}" for name, size in result["parts"].items()),
        f"{_gib(sum(result['parts'].values())):>11}  in all, for training",
        f"{_gib(result['scoring_bytes']):>11}  for scoring, before and after"
        + ", a layer at a time" * result["scores_by_layer"],
        "",
        f"The peak of {_gib(result['peak_bytes'])} {'fits' if result['fits'] else 'does not fit'} in "
        f"{_gib(result['memory_bytes'])}. With the smallest passes it needs {_gib(result['min_bytes'])}.",
    ]
    if result["alternatives"]:
        lines += ["", "The least that other settings need:"]
    for each in result["alternatives"]:
        flags = " ".join(f"--set {setting}" for setting in each["set"])
        lines.append(f"{_gib(each['min_bytes']):>11}  {'fits' if each['fits'] else 'too much':8}  {flags}")
    if not any(each["fits"] for each in (result, *result["alternatives"])):
        lines.append(
            "None of them fits. Use a smaller model, a larger device, or more with `parallel: fsdp`."
        )
    if result["device"] == "cuda":
        lines += ["", "These estimates have been checked only on the CPU."]
    return lines


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
