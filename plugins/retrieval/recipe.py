"""What a job and its model say of the inputs: the tokenizer, the length limits and the instructions."""

from typing import Any

from headrace.errors import JobError
from headrace.plugin.job_info import JobInfo
from headrace.plugins.retrieval.records import Frame
from headrace.plugins.retrieval.settings import RetrievalOptions, SearchSettings, format_instruction
from headrace.plugins.retrieval.tokenizer import Role, read_input_config
from headrace.store import Store
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import load_vocabulary

DEFAULT_SEQ_LEN = 512


def resolve_inputs(job: JobInfo, settings: SearchSettings, store: Store) -> dict[str, Any]:
    """Return the part of a recipe that embedders and rerankers share: the tokenizer and the limits."""
    model = job.base_model
    tokenizer = resolve_tokenizer(model, store, fast=settings.fast_tokenizer)
    vocabulary = load_vocabulary(store, tokenizer.vocabulary)
    config = read_input_config(model)
    seq_len = job.seq_len or min(
        DEFAULT_SEQ_LEN, config.max_length or DEFAULT_SEQ_LEN, vocabulary.context or DEFAULT_SEQ_LEN
    )
    limits = {"seq_len": seq_len, "query_len": settings.query_len or seq_len}
    for name, limit in limits.items():
        if vocabulary.context and limit > vocabulary.context:
            raise JobError(
                f"{name}: {limit} is more than the {vocabulary.context} positions that {job.model} has."
            )
        if limit <= len(vocabulary.prefix) + len(vocabulary.suffix):
            raise JobError(f"{name}: {limit} leaves no room beside the special tokens.")
    return {
        **settings.model_dump(include={"ignore_identical_ids", "trust_remote_code"}),
        **limits,
        "vocabulary": tokenizer.vocabulary,
        "fast": tokenizer.fast,
        "lower_case": config.needs_lower_case,
        "prompts": config.prompts,
    }


def choose_frames(
    options: RetrievalOptions, model_prompts: dict[Role, str], record_prompt: str | None
) -> tuple[Frame, Frame]:
    """Return the frames of a query and of its passages.

    A record's `prompt` overrides the source's query instruction, and a source's instruction overrides the
    model's prompt. The model's prompts are plain prefixes, to which the formats do not apply.
    """

    def choose(role: Role, instruction: str | None, template: str) -> Frame:
        return (
            Frame(model_prompts[role]) if instruction is None else format_instruction(instruction, template)
        )

    query_instruction = options.query_instruction if record_prompt is None else record_prompt
    return (
        choose("query", query_instruction, options.query_format),
        choose("passage", options.passage_instruction, options.passage_format),
    )
