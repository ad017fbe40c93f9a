"""Reads the command line, and turns faults into messages and exit codes. It imports little."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from headrace.errors import HeadraceError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from headrace.cli import commands, terminal

        with terminal.logging_to_stderr(), terminal.reserved_stdout() as output:
            getattr(commands, arguments.command)(arguments, output)
            output.flush()
    except HeadraceError as error:
        print(f"error: {terminal.printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="headrace", description="From raw training data to a trained model."
    )
    parser.add_argument("--version", action="version", version=f"headrace {version('headrace')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, job: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if job:
            sub.add_argument("job", metavar="JOB", help="the job's YAML file")
            sub.add_argument("--store", metavar="PATH", help="default: .headrace beside the job file")
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY.PATH=VALUE",
                help="override a key of the job",
            )
            sub.add_argument("--workers", type=_positive, metavar="N", help="default: one for each core")
            sub.add_argument("--direct", action="store_true", help="run the steps without a Prefect server")
        return sub

    amount = command("inspect", "show samples as the model sees them").add_mutually_exclusive_group()
    amount.add_argument("--limit", type=_positive, default=5, metavar="N", help="default: 5")
    amount.add_argument("--all", action="store_true", help="show every sample")
    command("prepare", "build the job's shards")
    command("run", "prepare, train and evaluate; continues an unfinished run")
    scoring = command("evaluate", "score a model on the job's held-out data")
    scoring.add_argument("--model", metavar="M", help="a folder or hub name; default: the job's model")
    command("plugins", "list the installed plugins", job=False)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not '{text}'")
    return int(text)
