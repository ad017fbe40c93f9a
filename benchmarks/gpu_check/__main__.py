"""Checks each CUDA path against the CPU, and measures speed and memory beside a plain `transformers` loop.

    python -m benchmarks.gpu_check [--device cpu] [--only paths|runs|speed]

It needs no network, no Prefect and no weights, and Headrace need not be installed. `--device cpu` rehearses
it with a tiny model, which shows only that the program works with these versions of the libraries.
"""

import argparse
import os
import sys
import tempfile
import time
import tomllib
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

ROOT = Path(__file__).parents[2]
PARTS = ("paths", "runs", "speed")


def register_plugins(folder: Path) -> None:
    """Give this process and its children the entry points that installing Headrace would."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    sections = ([f"[{group}]", *map("=".join, names.items())] for group, names in groups.items())
    (metadata := folder / "headrace-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: headrace\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(line for lines in sections for line in lines))
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.getenv("PYTHONPATH"), str(ROOT), str(folder)])
    )


def attempt(name: str, check: Callable[[], str]) -> bool:
    """Print a check's outcome. A failure does not keep the others from running."""
    from benchmarks.gpu_check.jobs import NotCheckedError
    from headrace.models.lifetime import release_memory

    start = time.perf_counter()
    try:
        verdict, detail = "ok", check()
    except NotCheckedError as reason:
        verdict, detail = "not run", str(reason)
    except Exception:
        verdict, detail = "FAILED", traceback.format_exc(-6)
    release_memory()
    print(f"{verdict:8}{name}: {detail} ({time.perf_counter() - start:.0f} s)", flush=True)
    return verdict != "FAILED"


def main() -> Iterator[bool]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=PARTS)
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    import headrace  # noqa: F401  It sets the variables that torch reads.

    torch, transformers = map(import_module, ("torch", "transformers"))
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device, so nothing was checked. `make gpu-check DEVICE=cpu` rehearses.")
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else "A rehearsal on the CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(sys.stdout):
        if not entry_points(group="headrace.kinds"):
            register_plugins(Path(folder))
        for part in [arguments.only] if arguments.only else PARTS:
            for name, check in import_module(f"benchmarks.gpu_check.{part}").checks(
                Path(folder), arguments.device
            ):
                yield attempt(name, check)


if __name__ == "__main__":
    failures = list(main()).count(False)
    sys.exit(f"{failures} of the checks failed." if failures else 0)
