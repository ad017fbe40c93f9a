"""Runs a command, and turns faults into messages and exit codes. It imports little."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from headrace.cli.arguments import parse
from headrace.errors import HeadraceError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    atexit.register(gc.freeze)  # a last collection of all that was imported takes up to a second
    from headrace.cli import terminal
    from headrace.strings.escape import escape_control_chars

    try:
        with terminal.logging_to_stderr(), terminal.reserved_stdout() as output:
            with _without_collecting():
                if arguments.command != "generate" and getattr(arguments, "job", None):
                    from headrace.job.file import load_job

                    # A fault in it shows before the steps are imported.
                    load_job(arguments.job, arguments.set)
                from headrace.cli import commands
            getattr(commands, arguments.command)(arguments, output)
            output.flush()
    except HeadraceError as error:
        print(f"error: {escape_control_chars(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make many objects and next to no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
