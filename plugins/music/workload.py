"""What training the music model asks of the hardware."""

from transformers import AutoConfig

from headrace.models import Model
from headrace.models.memory import Workload
from headrace.models.shape import ModelShape
from headrace.plugin.job_info import JobInfo
from headrace.plugins.music.kind import DEFAULT_SEQ_LEN
from headrace.plugins.music.model import MusicConfig, MusicModel
from headrace.plugins.music.settings import DecoderSettings, NextEventSettings

_PASS_TOKENS = {"cpu": 4096, "cuda": 65536}


def describe_workload(settings: NextEventSettings, job: JobInfo, model: Model) -> Workload | None:
    """Return the workload, or None if `model` is neither a music model nor a text encoder."""

    def build() -> MusicModel:
        config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
        if not isinstance(config, MusicConfig):
            config = MusicConfig(config.to_dict(), **dict(settings.decoder or DecoderSettings()))
        music_model = MusicModel(config)
        music_model.text_encoder.requires_grad_(False)
        return music_model

    shape, seq_len = ModelShape.count(build), job.seq_len or DEFAULT_SEQ_LEN
    return Workload(shape, seq_len, seq_len, _PASS_TOKENS, takes_lora=False) if shape else None
