"""What training a language model asks of the hardware."""

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from headrace.models import Model
from headrace.models.memory import Workload
from headrace.models.shape import ModelShape
from headrace.plugin.job_info import JobInfo
from headrace.plugins.language.kind import DEFAULT_SEQ_LEN

_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}


def describe_workload(job: JobInfo, model: Model) -> Workload | None:
    """Return the workload, or None if `transformers` cannot build the model from its configuration."""
    architecture = AutoModelForImageTextToText if "vision_config" in model.config else AutoModelForCausalLM
    shape = ModelShape.from_config(architecture, model)
    seq_len = job.seq_len or min(DEFAULT_SEQ_LEN, model.context_length or DEFAULT_SEQ_LEN)
    return Workload(shape, seq_len, seq_len, _PASS_TOKENS) if shape else None
