"""Runs the comparisons with peers, and writes their lines into the table in docs/reference/performance.md.

python -m benchmarks.table DATA [COMPARISON [WORK...]]
"""

import sys
from importlib import import_module
from pathlib import Path

from benchmarks.comparing import Line

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "performance.md"
HEAD = "| Work | Peer | Headrace | Result | Target |\n|---|---|---|---|---|\n"


def write(lines: list[Line]) -> None:
    """A line replaces the one for the same work."""
    before, _, rest = PAGE.read_text().partition(HEAD)
    table, _, after = f"\n{rest}".partition("\n\n")
    rows = {row.split("|")[1].partition(",")[0]: row for row in [*table.split("\n")[1:], *map(str, lines)]}
    PAGE.write_text(before + HEAD + "\n".join(rows.values()) + "\n\n" + after)


if __name__ == "__main__":
    data, *chosen = sys.argv[1:]
    met = True
    for name in chosen[:1] or (
        "prepare",
        "loading",
        "training",
        "contention",
        "idle_night",
        "preferences",
        "loop",
        "encoders",
    ):
        lines = import_module(f"benchmarks.{name}").compare(data, *chosen[1:])
        print(*lines, sep="\n", flush=True)
        write(lines)
        met &= all(line.met for line in lines)
    sys.exit(0 if met else "A target was missed.")
