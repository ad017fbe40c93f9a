"""The inputs that benchmarks make from public data, laid out as docs/reference/performance.md says."""

import gzip
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Record = dict[str, Any]


def template(name: str) -> Path:
    spec = find_spec("trl")
    assert spec is not None
    return Path(str(spec.origin)).parent / "chat_templates" / f"{name}.jinja"


def gsm8k(data: Path) -> list[Record]:
    with gzip.open(data / "chat/gsm8k/train.jsonl.gz") as lines:
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, lines)]
    return [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs
    ]


def tau_bench(data: Path) -> list[Record]:
    with gzip.open(data / "rollouts/tau-bench-airline/gpt-4o-airline.json.gz") as file:
        return [_as_trl_reads({"messages": each["traj"]}) for each in json.load(file)]


def drone(data: Path) -> list[Record]:
    lines = (data / "chat/openai-cookbook/drone_training.jsonl").read_text().splitlines()
    return [_as_trl_reads(json.loads(line)) for line in lines]


def prose(data: Path) -> list[Record]:
    """Web pages, articles and a novel, in documents of at most 2,000 bytes, so that no tool cuts one."""
    texts = [path.read_text("utf-8-sig") for path in sorted(data.glob("text/*/*.txt"))]
    texts += [json.loads(line)["text"] for line in (data / "text/c4-sample/c4_demo.part.jsonl").open()]
    pieces = (piece for text in texts for piece in re.findall(rb"(?s).{1,2000}(?:\s|\Z)", text.encode()))
    return [{"text": piece.decode(errors="ignore").strip()} for piece in pieces if piece.strip()]


def distinct_lines(records: list[Record], count: int) -> Iterator[str]:
    """Repeats the records with a number before every text, so that no cache finds one twice."""
    for number, record in enumerate(islice(cycle(records), count)):
        if "text" in record:
            yield json.dumps({"text": f"{number}. {record['text']}"}) + "\n"
        else:
            messages = [
                m | {"content": m["content"] and f"{number}. {m['content']}"} for m in record["messages"]
            ]
            yield json.dumps(record | {"messages": messages}) + "\n"


def _as_trl_reads(record: Record) -> Record:
    """With arguments as objects, tools as text and a reply at the end, so that TRL renders it rightly."""
    messages = [message | {"content": message.get("content") or ""} for message in record["messages"]]
    while messages[-1]["role"] != "assistant":
        messages.pop()
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {"messages": messages} | ({"tools": json.dumps(record["tools"])} if "tools" in record else {})
