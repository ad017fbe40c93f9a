"""What training an embedder asks of the hardware."""

from transformers import AutoModel

from headrace.models import Model
from headrace.models.memory import Workload
from headrace.models.shape import ModelShape
from headrace.plugin.job_info import JobInfo
from headrace.plugins.retrieval.micro_batches import PASS_TOKENS
from headrace.plugins.retrieval.recipe import DEFAULT_SEQ_LEN
from headrace.plugins.retrieval.settings import ContrastiveSettings
from headrace.plugins.retrieval.tokenizer import read_input_config


def describe_workload(settings: ContrastiveSettings, job: JobInfo, model: Model) -> Workload | None:
    """Return the workload if every text is as long as it may be, or None if the model brings its own code."""
    shape = ModelShape.from_config(AutoModel, model)
    seq_len = find_seq_len(job, model)
    texts = 1 + max(source.options["group_size"] for source in job.sources)
    return (
        Workload(shape, seq_len, texts * seq_len, PASS_TOKENS, not settings.gradient_cache) if shape else None
    )


def find_seq_len(job: JobInfo, model: Model) -> int:
    """Return the job's `seq_len`, or its default as far as the model's configuration tells it."""
    limits = read_input_config(model).max_length, model.context_length
    return job.seq_len or min(filter(None, (DEFAULT_SEQ_LEN, *limits)))
