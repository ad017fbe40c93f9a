"""The list of commands, and the parsing of a command line with cyclopts.

The command NAME is the function NAME in `headrace.cli.commands.NAME`. It is registered by its import path,
so a command line imports only its own command, and `headrace --help` imports none.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import BoundArguments
from typing import TextIO

from cyclopts import App, CycloptsError, Group, MissingArgumentError, Parameter, UnusedCliTokensError

from headrace.cli.flags import NO_FLAGS, VALUE_MARKER, convert_verbatim
from headrace.errors import JobError

COMMAND_GROUPS = {
    "Set up a job": {
        "init": "Look at data, and write a job file for it.",
        "inspect": "Show samples as the model sees them.",
        "plan": "Say how much memory a run needs, and which settings fit.",
        "schema": "Print the JSON Schema of job files, for an editor.",
        "plugins": "List the installed plugins.",
    },
    "Train": {
        "run": "Prepare, train, evaluate and promote, or continue an unfinished run.",
        "prepare": "Build the job's shards.",
        "train": "Train on prepared shards, without reading the sources.",
        "sweep": "Train a variant for each value in --set KEY=A,B, and rank them.",
        "join": "Lend this machine to the runs of a job with several nodes, until stopped.",
        "abandon": "Discard a job's unfinished run.",
    },
    "Try and check a model": {
        "evaluate": "Score a model or a server on the job's held-out data.",
        "generate": "Try a job's current model, or any other, on a prompt or in a chat.",
        "search": "Show the top passages for a question, under the base and the current model.",
    },
    "Look after the data": {
        "trace": "List the records of a step, or say what became of a record.",
        "suspects": "Rank the records that are probably wrong.",
        "erase": "Take records out of the store, and out of the models that learnt them.",
    },
    "Ship": {
        "promote": "Make an earlier model the current one, or pin it.",
        "export": "Deliver the current model to where it is served.",
    },
    "Run every night": {
        "serve": "Run jobs on their schedules on this machine, with the UI.",
        "deploy": "Create the work pools, deployments and automations for jobs.",
        "status": "Say what a run would rebuild and why, and list past runs.",
        "history": "List a job's nights and verdicts, and write them as a page.",
        "gc": "Free what no kept run needs, for all jobs of a store.",
    },
}
"""The summary of each command by its purpose, in the order of `headrace --help`."""

COMMANDS = {name: summary for group in COMMAND_GROUPS.values() for name, summary in group.items()}


class UsageError(JobError):
    """The command line is invalid."""


def _read_version() -> str:
    from importlib.metadata import version

    return f"headrace {version('headrace')}"


_PARAMETER_DEFAULTS = Parameter(
    converter=convert_verbatim,
    negative=(),  # no --no-json or --empty-set
    allow_repeating=True,  # the last value of a repeated flag wins
    show_default=False,  # the help texts give the defaults in words
)

app = App(
    name="headrace",
    help="From raw training data to a trained model.",
    version=_read_version,
    help_format="plaintext",  # the Markdown renderer is slow to import
    print_error=False,
    exit_on_error=False,
)
for _order, (_purpose, _commands) in enumerate(COMMAND_GROUPS.items()):
    _group = Group(_purpose, sort_key=_order)
    for _index, (_name, _summary) in enumerate(_commands.items()):
        app.command(
            f"headrace.cli.commands.{_name}:{_name}",
            help=_summary,
            group=_group,
            sort_key=_index,
            default_parameter=_PARAMETER_DEFAULTS,
            version_flags=(),
        )
_ABOUT = Group("About", sort_key=len(COMMAND_GROUPS))
app["--help"].group = app["--version"].group = _ABOUT


@dataclass(frozen=True)
class ParsedCommand:
    """A valid command line: the function that it calls, and the arguments to call it with."""

    function: Callable[..., None]
    bound: BoundArguments

    @property
    def is_help_or_version(self) -> bool:
        return self.function in (app.help_print, app.version_print)

    def print_help_or_version(self) -> None:
        from headrace.cli.console import PipedConsole

        self.bound.arguments["console"] = PipedConsole(file=sys.stdout)
        self.function(*self.bound.args, **self.bound.kwargs)

    def check_job(self) -> None:
        """Raise `JobError` if the command has a parameter `job`, and that file or an override is invalid."""
        if job := self.bound.arguments.get("job"):
            from headrace.job.file import load_job

            load_job(job, self.bound.arguments.get("flags", NO_FLAGS).overrides)

    def run(self, stdout: TextIO) -> None:
        self.function(*self.bound.args, **self.bound.kwargs, stdout=stdout)


def parse(argv: Sequence[str]) -> ParsedCommand:
    """Parse and validate a command line without running it. Raises `UsageError`."""
    if not argv:
        raise UsageError("A command is required. See `headrace --help`.")
    name, *arguments = argv
    if name in COMMANDS:
        tokens = [name, *(_mark_value(name, argument) for argument in arguments)]
    elif name in (*app.help_flags, *app.version_flags):
        tokens = [name]  # these ignore what follows
    else:
        raise UsageError(f"Unknown command '{name}'. The commands are {', '.join(COMMANDS)}.")
    try:
        function, bound, _ = app.parse_args(tokens)
    except CycloptsError as error:
        message = _describe_error(error).replace(VALUE_MARKER, "")
        raise UsageError(f"{message} See `headrace {name} --help`.") from None
    return ParsedCommand(function, bound)


def _mark_value(command: str, argument: str) -> str:
    """Put `VALUE_MARKER` before a value that cyclopts would take for a flag, such as the prompt "- a b".

    An argument that has a space is a value, unless it is a flag with its value attached.
    """
    if not (argument.startswith("-") and " " in argument):
        return argument
    flags = {name for parameter in app[command].assemble_argument_collection() for name in parameter.names}
    if argument.partition("=")[0] in flags or argument[:2] in flags:  # as in "--out=a b" and "-oa b"
        return argument
    return VALUE_MARKER + argument


def _describe_error(error: CycloptsError) -> str:
    """Return the message of a parsing error, reworded where cyclopts speaks of parameters and tokens."""
    if isinstance(error, MissingArgumentError) and error.argument:
        return f"{error.keyword} needs a value." if error.keyword else f"{error.argument.name} is required."
    if isinstance(error, UnusedCliTokensError):
        return f"Too many arguments: '{' '.join(error.unused_tokens or ())}'."
    return str(error)
