"""The commands and their flags."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command == "promote" and not arguments.run and rest and not rest[0].startswith("-"):
        arguments.run = rest.pop(0)  # argparse misses an optional positional that follows a flag
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="headrace", description="From raw training data to a trained model."
    )
    parser.add_argument("--version", action="version", version=f"headrace {version('headrace')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, purpose: str, *, job: bool = True, nargs: str | None = None
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper() + purpose[1:]}.", allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if job:
            sub.add_argument(
                "jobs" if nargs in ("*", "+") else "job",
                nargs=nargs,
                metavar="JOB",
                help="the job's YAML file",
            )
            sub.add_argument("--store", metavar="PATH_OR_URL", help="default: .headrace beside the job file")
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

    drafting = command("init", "look at data, and write a job file for it", job=False)
    drafting.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder, glob, archive or URL")
    drafting.add_argument(
        "--out",
        "--output",
        "-o",
        type=Path,
        default=Path("job.yaml"),
        metavar="FILE",
        help="default: job.yaml",
    )
    drafting.add_argument("--kind", help="default: what the data looks like")
    drafting.add_argument(
        "--model", metavar="M", help="a folder or hub name; default: a small one for the kind"
    )
    drafting.add_argument(
        "--chat-template", metavar="FILE", help="default: the model's, if it shows all the data"
    )
    drafting.add_argument("--store", metavar="PATH_OR_URL", help="default: .headrace beside the job file")
    drafting.add_argument("--workers", type=_positive, metavar="N", help="default: one for each core")
    showing = command("inspect", "show samples as the model sees them")
    showing.add_argument("--write", type=Path, metavar="FOLDER", help="also save them, if they are not text")
    amount = showing.add_mutually_exclusive_group()
    amount.add_argument("--limit", type=_positive, default=5, metavar="N", help="default: 5")
    amount.add_argument("--all", action="store_true", help="show every sample")
    command("prepare", "build the job's shards")
    command("run", "prepare, train, evaluate and promote; continues an unfinished run")
    training = command("train", "train on prepared shards, without reading the sources")
    training.add_argument("--manifest", metavar="M", help="default: that of the job's last preparation")
    joining = command("join", "lend this machine to the runs of a job with several nodes, until stopped")
    joining.add_argument("--node", type=_positive, required=True, metavar="N", help="from 1; the leader is 0")
    scoring = command("evaluate", "score a model on the job's held-out data")
    scoring.add_argument("--model", metavar="M", help="a folder or hub name; default: the job's model")
    trying = command("generate", "try a model: JOB is a job, for its current model, or a folder or hub name")
    trying.add_argument("prompt", metavar="PROMPT", help="a message, the start of a text, or a description")
    trying.add_argument("--model", metavar="M", help="a folder or hub name, in place of the job's current")
    trying.add_argument(
        "--with",
        "--accompaniment",
        "--image",
        dest="given",
        type=Path,
        metavar="FILE",
        help="goes with the prompt",
    )
    trying.add_argument(
        "--out", "--output", "-o", type=Path, metavar="FILE", help="where to write the result"
    )
    trying.add_argument("--max-tokens", type=_positive, metavar="N")
    trying.add_argument("--temperature", type=_temperature, metavar="T", help="0 takes the likeliest token")
    trying.add_argument("--seed", type=int, default=0)
    tracing = command("trace", "list the records of a step, or say what became of a record")
    asked = tracing.add_mutually_exclusive_group(required=True)
    asked.add_argument("--step", type=_positive, metavar="N", help="counted from 1, as in the log")
    asked.add_argument(
        "--record", metavar="FILE[:LINE]", help="or FILE#ROW; a file alone gives all its records"
    )
    tracing.add_argument("--run", metavar="RUN", help="its id or folder; default: the newest")
    command("status", "say what a run would rebuild and why, and list past runs")
    choosing = command("promote", "make an earlier model the current one")
    choosing.add_argument(
        "run", nargs="?", metavar="RUN", help="its id or folder; default: the one promoted before"
    )
    serving = command("serve", "run jobs on their schedules on this machine, with the UI", nargs="*")
    serving.add_argument("--port", type=_port, help="default: 4200, or else a free one")
    team = command("deploy", "create the pools, deployments and automations for jobs", nargs="+")
    for pool in ("cpu", "gpu"):
        team.add_argument(f"--{pool}-pool", default=pool, metavar="NAME", help=f"default: {pool}")
    freeing = command("gc", "free what no kept run needs, for all jobs of a store", nargs="?")
    freeing.add_argument(
        "--keep", type=_positive, default=3, metavar="N", help="runs of each job; default: 3"
    )
    freeing.add_argument("--dry-run", action="store_true", help="only say what would be freed")
    command("plugins", "list the installed plugins", job=False)
    command("schema", "print the JSON Schema of job files, for an editor", job=False)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not '{text}'")
    return int(text)


def _port(text: str) -> int:
    if _positive(text) > 65535:
        raise argparse.ArgumentTypeError(f"there is no port {text}")
    return int(text)


def _temperature(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number from 0 up, not '{text}'")
    return float(text)
