"""A folder with a job in it, and the data and models that tests put there."""

import contextlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from headrace.cli.main import main

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real(name):
    """A file of the public data sets beside the checkout."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the real data set {name} is not at {path}")
    return path


def fault(name):
    """One of the small inputs beside the checkout that release 0.1.0 misread."""
    return real(f"../faults/{name}")


def stock_templates():
    from importlib.util import find_spec

    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path for path in sorted(folder.glob("*.jinja")) if "_training" not in path.stem}


def chat(*texts, **keys):
    """A record whose messages alternate between the user and the assistant. A dict is a whole message."""
    roles = ("user", "assistant")
    messages = [
        t if isinstance(t, dict) else {"role": roles[n % 2], "content": t} for n, t in enumerate(texts)
    ]
    return {"messages": messages, **keys}


def sums(count, start=0):
    """Distinct chats of varied length."""
    return [chat(f"{n}+{n}?" + " Please." * (n % 7), f"It is {2 * n}.") for n in range(start, start + count)]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@dataclass
class Result:
    code: int
    out: str
    err: str


class Project:
    def __init__(self, folder, store, model, kind="chat"):
        self.folder, self.store, self.model, self.kind = folder, store, model, kind
        self.file = folder / "job.yaml"

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def job(self, records=None, **keys):
        if records is not None:
            self.write("data.jsonl", records)
        defaults = {"kind": self.kind, "model": self.model, "sources": ["data.jsonl"], "holdout": 0}
        self.file.write_text(yaml.safe_dump(json.loads(json.dumps(defaults | keys, default=str))))
        return self

    def arguments(self, command, *flags):
        return [command, str(self.file), "--store", str(self.store), *map(str, flags)]

    def cli(self, command, *flags, direct=True):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main(self.arguments(command, "--workers", 1, *["--direct"] * direct, *flags))
        return Result(code, out.getvalue(), err.getvalue())

    def report(self, command, *flags, direct=True):
        result = self.cli(command, "--json", *flags, direct=direct)
        assert result.code == 0, result.err
        return json.loads(result.out)

    def prepare(self, *flags):
        return self.report("prepare", *flags)

    def manifest(self):
        return self.prepare()["manifest"]

    def inspect(self):
        result = self.cli("inspect", "--all", "--json")
        assert result.code == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    def texts(self):
        """The text of each sample by its split, for a job with the small vocabulary."""
        from tests import tiny  # which imports this module

        tokenizer, texts = tiny.small_tokenizer(), {"train": [], "held_out": []}
        for sample in self.inspect():
            texts[sample["split"]].append(tokenizer.decode(sample["input_ids"]))
        return texts

    def trained(self):
        return [sample["trained"] for sample in self.inspect()]

    def ids(self):
        return [sample["input_ids"] for sample in self.inspect()]

    def drops(self):
        return [json.loads(line) for line in Path(self.prepare()["drops"]).read_text().splitlines()]

    def refusal(self, command="prepare", *flags):
        """The message of a fault in the job or its data."""
        result = self.cli(command, *flags)
        assert result.code == 2, result.err + result.out
        assert result.err.count("error: ") == 1
        assert "Traceback" not in result.err
        return result.err
