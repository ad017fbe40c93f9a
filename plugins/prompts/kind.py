"""The prompts kind: from a raw record to a stored prompt, and from its sampled replies to a batch."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct, structs
from numpy.typing import NDArray
from pydantic import Field

from headrace.errors import JobError
from headrace.plans.batch import Collator
from headrace.plugin import Drop, Invalid, Notes, Tokenized, View
from headrace.plugin.examples import Completion, Example
from headrace.plugin.kind import Dialogue
from headrace.plugin.sampling import Draw, HasPrompts, SampledGroup, Sampling
from headrace.plugins.chat.context import add_context
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.dialogue import to_dialogue
from headrace.plugins.chat.examples import ReplyingKind
from headrace.plugins.chat.layouts import collect_scorer_values
from headrace.plugins.chat.masks import MaskedText
from headrace.plugins.chat.messages import holds_messages, parse_messages
from headrace.plugins.chat.openai_format import to_openai_message, to_openai_prompt
from headrace.plugins.chat.options import apply_options
from headrace.plugins.chat.placeholders import attach_images
from headrace.plugins.chat.prompts import PROMPT_FIELDS, read_prompt
from headrace.plugins.chat.settings import RenderingOptions
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import RawRecord, read_group
from headrace.plugins.rollouts.advantages import Baseline, filter_advantage
from headrace.plugins.rollouts.settings import AdvantageSettings
from headrace.shards.groups import GroupReader

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry
    from headrace.plans.plan import Row
    from headrace.plugin.job_info import JobInfo
    from headrace.store import Store

_REFERENCE_KEYS = ("reference", "completion", "answer", "ground_truth", "solution", "output")
_SCHEMA = pa.schema(
    {
        "input_ids": pa.large_list(pa.uint32()),
        "images": pa.list_(pa.string()),
        "values": pa.large_string(),
        "reference": pa.large_string(),
        "tokens": pa.uint32(),
        "length": pa.uint32(),
        "targets": pa.uint32(),
    }
)


class PromptSettings(AdvantageSettings):
    """The keys at the top of a job that samples its own rollouts."""

    sample: Sampling = Field(default_factory=Sampling)
    """How replies are [drawn](data/rollouts.md#sampling). In a job of the kind `rollouts`, this key makes the
    sources prompts."""


class PromptOptions(RenderingOptions):
    """The keys that each source of prompts may set."""

    field_names = (*PROMPT_FIELDS, "reference", "completion")


class Problem(Struct, array_like=True, gc=False):
    """A parsed record: a prompt, and what the scorers need to rate a reply to it."""

    prompt: Conversation
    values: str
    """The JSON of the record's other keys."""
    reference: str
    """Its right answer as a JSON message in OpenAI's format, or the empty string."""


class RenderedProblem(Struct, array_like=True, gc=False):
    """A sample. Its `values` also have the prompt's `messages` and `tools`."""

    text: MaskedText
    images: list[str]
    values: str
    reference: str


class Prompts(HasPrompts, ReplyingKind[Problem, RenderedProblem]):
    """Prompts whose sampled replies `scorers` reward. `kind: rollouts` with `sample` selects it."""

    Settings = PromptSettings
    Options = PromptOptions
    record_type = Problem
    sample_type = RenderedProblem
    objective = "grpo"
    batch_keys = frozenset({"advantages"})
    unit = "prompts"

    @classmethod
    def resolve(cls, job: JobInfo, settings: Any, store: Store) -> dict[str, Any]:
        return super().resolve(job, settings, store) | {"is_sampled": True}

    @property
    def seq_len(self) -> int:
        return int(self.recipe["seq_len"])

    @property
    def capacity(self) -> int:
        """A row is one prompt, since the length of its replies is not known yet."""
        return 1

    @classmethod
    def parse(cls, raw: object, options: PromptOptions, notes: Notes) -> Problem:
        raw = {"prompt": raw} if isinstance(raw, str) else raw
        with RawRecord(raw, options.fields, notes) as record:
            prompt = read_prompt(record, notes) or _read_plain_text(record)
            attach_images(prompt.messages, record)
            add_context(prompt, record, notes)
            reference = _read_reference(record, prompt, notes)
            record.clear()  # the scorers may read any other key
        apply_options(prompt, options, notes)
        values = msgspec.json.encode(collect_scorer_values(raw, options.fields), enc_hook=str).decode()
        problem = Problem(prompt, values, json.dumps(to_openai_message(reference)) if reference else "")
        cls.check_rewritten(problem, notes)
        return problem

    @classmethod
    def check_rewritten(cls, record: Problem, notes: Notes) -> None:
        validate(Conversation([*record.prompt.messages, Message("assistant", "?")]), notes)

    @classmethod
    def conversations(cls, record: Problem) -> Sequence[Conversation]:
        return [record.prompt]

    @classmethod
    def named_group(cls, raw: object, options: PromptOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def dialogue(cls, record: Problem) -> Dialogue:
        return to_dialogue(record.prompt.messages, record.prompt.tools)

    def convert(self, record: Problem, notes: Notes) -> list[RenderedProblem]:
        prompt = record.prompt
        (text,) = self.render(prompt, notes)
        images = [image.source for message in prompt.messages for image in message.images]
        values = json.loads(record.values) | to_openai_prompt(prompt.messages, prompt.tools)
        return [RenderedProblem(text, images, json.dumps(values), record.reference)]

    def tokenize(self, samples: list[RenderedProblem], notes: Notes, *, exact: bool) -> Tokenized:
        encoded = self.encode([sample.text.text for sample in samples], exact=exact)
        rows, kept = [], []
        drops: dict[int, Drop | JobError] = {}
        for index, (sample, ids) in enumerate(
            zip(samples, np.split(encoded.ids, encoded.offsets[1:-1]), strict=False)
        ):
            if len(ids) >= self.seq_len:
                cause = f"its {len(ids)} tokens leave no room for a reply, since seq_len is {self.seq_len}"
                is_error = self.options.overlong == "error"
                drops[index] = JobError(f"{cause}. Raise `seq_len`.") if is_error else Drop("too long", cause)
                continue
            kept.append(index)
            rows.append(
                structs.asdict(sample) | {"input_ids": ids, "tokens": len(ids), "length": 1, "targets": 1}
            )
        return Tokenized(pa.Table.from_pylist(rows, _SCHEMA), kept, drops, encoded.has_mismatch)

    def make_examples(self, record_id: str, record: Problem, raw: object) -> Iterator[Example]:
        for example in self.iter_examples(record_id, record.prompt, json.loads(record.values)):
            yield structs.replace(example, reference=record.reference)

    def collator(self, manifest: Manifest) -> Collator:
        """Build batches of prompts, in which nothing is trained."""
        from headrace.plugins.prompts.collate import collate_prompts  # pool workers must not import torch

        return partial(collate_prompts, kind=self, store=self.store, pad_token_id=self.encoder.vocabulary.pad)

    def lengths(self, source: SourceEntry) -> NDArray[np.int64]:
        return self.count_lengths(source, "tokens")

    def token_counts(self, source: SourceEntry) -> tuple[int, int]:
        return sum(int(GroupReader(self.store, group).column("tokens").sum()) for group in source.train), 0

    def loss_mask(self, row: Row) -> NDArray[np.bool_]:
        return np.zeros(len(self.read_prompt(row).prompt_ids), bool)

    def show(self, source: SourceEntry, row: Row) -> View:
        """Show the prompt, and the reference that the scorers get."""
        view, example = super().show(source, row), self.read_prompt(row)
        reference = json.loads(example.reference or "{}").get("content")
        ending = [(f"\nreference: {reference}", False)] if reference else []
        return View(view.segments + ending, view.fields | {"reference": reference})

    # Sampling

    @classmethod
    def sampling(cls, settings: PromptSettings) -> Sampling:
        return settings.sample

    @classmethod
    def compute_advantages(cls, settings: PromptSettings, rewards: Sequence[float]) -> list[float | Drop]:
        baseline = Baseline(rewards)
        advantages = (baseline.advantage(reward, settings) for reward in rewards)
        return [filter_advantage(settings, each or 0.0, each is None) or each or 0.0 for each in advantages]

    @property
    def stop_ids(self) -> list[int]:
        return [self.encoder.vocabulary.added[token] for token in self.recipe["stops"]]

    def read_prompt(self, row: Row) -> Example:
        ((shard, index),) = row.samples
        return Example(
            shard.value("record_id", index).hex(),
            shard.tokens("input_ids", index).tolist(),
            shard.strings("images", index),
            shard.value("values", index),
            shard.value("reference", index),
        )

    def decode(self, draw: Draw) -> Completion:
        has_stop = not draw.is_truncated and draw.ids[-1] in self.stop_ids
        return Completion(self.encoder.decode(draw.ids[:-1] if has_stop else draw.ids), draw.is_truncated)

    def collate_sampled(
        self, local_groups: Sequence[SampledGroup], global_groups: Sequence[SampledGroup], policy_step: int
    ) -> Mapping[str, Any]:
        from headrace.plugins.prompts.collate import collate_groups

        return collate_groups(
            local_groups, global_groups, policy_step, self.store, self.encoder.vocabulary.pad
        )


def _read_plain_text(record: RawRecord) -> Conversation:
    """Return a record that is only a text as a user's message."""
    if record.keys() != {"text"}:
        raise Invalid(
            "unknown layout", f"{record.describe()}. Name its prompt, as in `fields: {{prompt: task}}`"
        )
    return Conversation([Message("user", record.pop_text("text"))])


def _read_reference(record: RawRecord, prompt: Conversation, notes: Notes) -> Message | None:
    """Return the record's right answer. A reply that ends the prompt is taken off it."""
    last_reply = (
        prompt.messages.pop() if prompt.messages and prompt.messages[-1].role == "assistant" else None
    )
    notes["records whose last reply is not part of the prompt"] += last_reply is not None
    record.discard(*(key for key in _REFERENCE_KEYS if record.get(key) == ""))
    key = record.find_mapped_first(_REFERENCE_KEYS)
    if key is None:
        return last_reply
    notes[f"records whose `{record.spell(key)}` is the scorers' reference"] += (
        key != "reference" and key not in record.fields
    )
    value = record[key]
    if value and holds_messages(value) and (isinstance(value, str) or "role" in str(value[0])):
        return parse_messages(record, key, notes)[-1]
    return Message(
        "assistant", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )
