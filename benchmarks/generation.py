"""Times greedy generation on Banking77 beside `generate` and `generate_batch` of `transformers`.

python -m benchmarks.generation DATA MODEL

MODEL is the one that `benchmarks.banking77 --folder` has trained.
"""

import csv
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from headrace.plugin.examples import Prompt
from headrace.plugins.language.generation import generate

MAX_NEW_TOKENS = 24
Replies = list[list[int]]


class Questions:
    """Every `stride`th question of a file, and three ways to answer them with one model."""

    def __init__(self, model: str, table: Path, stride: int = 1) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        with table.open(newline="", encoding="utf-8") as file:
            self.texts, self.labels = zip(*list(csv.reader(file))[1::stride], strict=True)
        chats = [[{"role": "user", "content": text}] for text in self.texts]
        self.prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        self.stop = self.tokenizer.eos_token_id
        self.config = partial(
            GenerationConfig, max_new_tokens=MAX_NEW_TOKENS, eos_token_id=self.stop, pad_token_id=self.stop
        )

    def with_headrace(self) -> Replies:
        prompts = [Prompt(tuple(ids), MAX_NEW_TOKENS) for ids in self.prompts]
        return [each.ids for each in sorted(generate(self.model, prompts, [self.stop], lambda *_: {}))]

    def with_generate(self, batch_size: int) -> Replies:
        """The prompts are sorted by length, which leaves the least padding."""
        order = sorted(range(len(self.prompts)), key=lambda index: len(self.prompts[index]))
        replies = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            prompts = {"input_ids": [self.prompts[index] for index in batch]}
            inputs = self.tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
            output = self.model.generate(**inputs, generation_config=self.config(do_sample=False))
            replies |= zip(batch, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True)
        return [self._cut(replies[index]) for index in range(len(order))]

    def with_generate_batch(self, batch_size: int, page_size: int) -> Replies:
        """Only whole pages of a prompt are shared. The default of 256 tokens shares nothing here."""
        batching = ContinuousBatchingConfig(
            page_size=page_size,
            num_blocks=32768 // page_size,
            max_batch_tokens=max(8 * batch_size, 128),
            max_requests_per_batch=batch_size,
        )
        outputs = self.model.generate_batch(self.prompts, self.config(do_sample=False), batching)
        replies = {tuple(each.prompt_ids): each.generated_tokens for each in outputs.values()}
        return [self._cut(replies[tuple(ids)]) for ids in self.prompts]

    def _cut(self, ids: list[int]) -> list[int]:
        return list(takewhile(lambda token: token != self.stop, ids))


def timed(name: str, answer: Callable[[], Replies]) -> tuple[float, Replies]:
    start = time.perf_counter()
    replies = answer()
    seconds = time.perf_counter() - start
    print(f"{name}: {seconds:.1f} s", flush=True)
    return seconds, replies


def list_peers(questions: Questions) -> dict[str, Callable[[], Replies]]:
    peers = {f"generate, batches of {n}": partial(questions.with_generate, n) for n in (16, 32, 64)}
    return peers | {
        f"generate_batch, batches of {n}, pages of {page}": partial(questions.with_generate_batch, n, page)
        for page in (256, 8)
        for n in (16, 32, 64)
    }


def measure(model: str, table: Path) -> bool:
    """Find the fastest peer on a 16th of the questions. It then takes turns with Headrace on a quarter."""
    peers = list_peers(Questions(model, table, stride=16))
    best = min(peers, key=lambda name: timed(name, peers[name])[0])
    questions = Questions(model, table, stride=4)
    turns = [
        (timed(best, list_peers(questions)[best]), timed("Headrace", questions.with_headrace))
        for _ in range(3)
    ]
    theirs, ours = (median(seconds for seconds, _ in side) for side in zip(*turns, strict=True))
    same = fmean(a == b for a, b in zip(turns[0][0][1], turns[0][1][1], strict=True))
    print(f"{len(questions.prompts)} prompts. {best}: {theirs:.1f} s. Headrace: {ours:.1f} s.")
    print(f"That is {theirs / ours:.2f} times as fast, with the same reply on {same:.2%}.")
    return theirs / ours >= 2 and same >= 0.99


if __name__ == "__main__":
    data, model = sys.argv[1:]
    met = measure(model, Path(data) / "chat/banking77/test.csv")
    sys.exit(0 if met else "A target was missed.")
