"""The `rich` consoles and tables that commands print with."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table

_PIPE_WIDTH = 160


class PipedConsole(Console):
    """A console that leaves a closed pipe to `main`. `rich` would exit with 1, but `| head` is no error."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def create_console(stdout: TextIO) -> Console:
    """Return a console that prints text as it is, with no markup, highlighting or emoji."""
    width = None if stdout.isatty() else _PIPE_WIDTH
    return PipedConsole(file=stdout, markup=False, highlight=False, emoji=False, width=width)


def create_table(label_column: str, *number_columns: str) -> Table:
    """Return an empty table with one column of labels, followed by right-aligned columns."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(label_column, overflow="fold")
    for name in number_columns:
        table.add_column(name, justify="right", no_wrap=True)
    return table
