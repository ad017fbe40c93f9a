"""`headrace generate JOB PROMPT`: a model's answer to a prompt or to conversations."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from cyclopts import ArgumentCollection, Group, Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFlags, Stdout, as_converter
from headrace.errors import JobError
from headrace.strings.urls import scheme

if TYPE_CHECKING:
    from headrace.job import Job
    from headrace.models import Model
    from headrace.plugin import Kind


class GenerateResult(TypedDict):
    """The result of `headrace generate`. A kind may add keys, as docs/reference/commands.md lists."""

    model: str
    """The model's location. For the link to a job's current model, the folder that it points to."""
    text: str


def _parse_temperature(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"expected a number from 0 up, not '{text}'.")
    return float(text)


def _parse_seed(text: str) -> int:
    """Parse any integer, and wrap it into the non-negative 64-bit range."""
    try:
        return int(text) % 2**63
    except ValueError:
        raise ValueError(f"expected a whole number, not '{text}'.") from None


def _require_any(arguments: ArgumentCollection) -> None:
    if not any(argument.has_tokens for argument in arguments):
        raise ValueError("PROMPT is required, or else --conversation or --interactive.")


_WHAT_TO_ANSWER = Group(validator=_require_any)


def generate(
    job_or_model: Annotated[
        str, Parameter(name="JOB", help="A job file, for its current model, or a model's folder or hub name.")
    ],
    prompt: Annotated[
        str | None, Parameter(group=_WHAT_TO_ANSWER, help="A message, the start of a text, or a description.")
    ] = None,
    /,
    *,
    model: Annotated[
        str | None,
        Parameter(metavar="M", help="A folder, hub name or checkpoint, in place of the job's current model."),
    ] = None,
    system: Annotated[str | None, Parameter(metavar="TEXT", help="The system prompt.")] = None,
    tools: Annotated[
        Path | None, Parameter(metavar="FILE", help="A JSON file with the tools that the model may call.")
    ] = None,
    conversation: Annotated[
        Path | None,
        Parameter(
            group=_WHAT_TO_ANSWER,
            metavar="FILE",
            help="One conversation or many to reply to, in place of PROMPT.",
        ),
    ] = None,
    interactive: Annotated[
        bool, Parameter(group=_WHAT_TO_ANSWER, alias="-i", help="Chat, with a line of input for each turn.")
    ] = False,
    attachment: Annotated[
        Path | None,
        Parameter(
            name=("--with", "--accompaniment", "--image"),
            metavar="FILE",
            help="An image or MIDI file that goes with the prompt.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Parameter(alias=("--output", "-o"), metavar="FILE", help="Where to write the result.")
    ] = None,
    max_tokens: Annotated[int | None, POSITIVE, Parameter(help="The most tokens to generate.")] = None,
    temperature: Annotated[
        float | None,
        Parameter(
            converter=as_converter(_parse_temperature),
            metavar="T",
            help="The sampling temperature. 0 takes the likeliest token.",
        ),
    ] = None,
    seed: Annotated[
        int,
        Parameter(converter=as_converter(_parse_seed), metavar="N", help="The sampling seed. Default: 0."),
    ] = 0,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Find the model and the kind that can generate with it, and print what that kind generates."""
    from headrace.plugin import Generation
    from headrace.plugins.chat.rendering import RenderingKind
    from headrace.store.paths import resolve_link, to_store_path
    from headrace.strings.escape import escape_control_chars

    if conversation and (prompt is not None or attachment):
        raise JobError(
            "--conversation holds all that the model is to see, so it takes no PROMPT and no image."
        )
    if interactive and (out or flags.as_json):
        raise JobError("--interactive prints each reply as text, so it takes neither --out nor --json.")
    resolved, kind, job = _find_model_and_kind(job_or_model, model, flags)
    precision = job.training.precision if job else None
    request = Generation(resolved, prompt or "", attachment, out, max_tokens, temperature, seed, precision)
    if issubclass(kind, RenderingKind):
        from headrace.cli.chat import Chat, ChatFlags

        settings: Any = job.kinds[job.kind].settings if job else kind.Settings()
        sources = [source for source in job.sources if source.kind == job.kind] if job else []
        options: Any = kind.Options.model_validate(sources[0].options if sources else {})
        chat = Chat(request, ChatFlags(system, tools, conversation, interactive), settings, options)
        if interactive:
            chat.talk(stdout)
            return
        answer, text = chat.answer()
    elif system or tools or conversation or interactive:
        raise JobError("--system, --tools, --conversation and --interactive need a chat model.")
    else:
        answer = kind.generate(request)
        text = answer.get("text", "")
    location = str(resolve_link(to_store_path(resolved.name))) if scheme(resolved.name) else resolved.location
    result: GenerateResult = {"model": location, **answer}  # type: ignore[typeddict-item]
    print(json.dumps(result) if flags.as_json else escape_control_chars(text), file=stdout)


def _find_model_and_kind(
    job_or_model: str, model_name: str | None, flags: JobFlags
) -> tuple["Model", type["Kind[Any, Any]"], "Job | None"]:
    """Return the model, the job's kind and the job. Without a job, take the first kind that fits."""
    from headrace.models.resolve import find_model
    from headrace.plugin.registry import list_installed
    from headrace.runs.history import history_of
    from headrace.runs.model_files import verify_if_trained
    from headrace.steps.checkpoint_model import export_checkpoint, is_checkpoint

    job = None
    if Path(job_or_model).is_file() or Path(job_or_model).suffix in (".yaml", ".yml"):
        with flags.open_workspace(job_or_model, protect_from_gc=False) as workspace:
            job, history = workspace.job, history_of(workspace)
            if not (model_name or history.current):
                raise JobError(
                    f"{job.name} has no current model yet. Run `headrace run`, or name one with --model."
                )
            name = model_name or str(history.link)
            name = str(export_checkpoint(workspace, name)) if is_checkpoint(name) else name
            kinds = [job.kinds[job.kind].plugin]
    else:
        name = model_name or job_or_model
        if is_checkpoint(name):
            raise JobError(f"A checkpoint needs its job: headrace generate JOB PROMPT --model {name}")
        kinds = [entry_point.load() for entry_point in list_installed("kind").values()]
    model = find_model(name, Path.cwd())
    verify_if_trained(model)
    for kind in kinds:
        if kind.generates(model):
            return model, kind, job
    raise JobError(f"{name} is not a model that generates, or not one of this kind.")
