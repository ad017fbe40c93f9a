"""The entry point of `headrace`: runs a command, and turns errors into messages and exit codes.

Pool workers import this module again with the console script, so it imports little at the top.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from headrace.errors import HeadraceError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of this process, and return its exit code."""
    atexit.register(gc.freeze)  # the final collection of all that was imported takes up to a second
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except HeadraceError as error:
        from headrace.strings.escape import escape_control_chars

        print(f"error: {escape_control_chars(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
    return 0


def _run(argv: Sequence[str]) -> None:
    with _gc_disabled():
        from headrace.cli.app import parse

        command = parse(argv)
        if command.is_help_or_version:
            command.print_help_or_version()
            return
        from headrace.cli import terminal

    with terminal.log_to_stderr(), terminal.reserve_stdout() as stdout:
        with _gc_disabled():
            command.check_job()  # first, so that a typo in the job does not wait for the engine's imports
            import_module("headrace.flows.run")  # this brings in most of what any command imports
        command.run(stdout)
        stdout.flush()


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause Python's garbage collector, which slows imports: they make many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
