"""The `gguf` exporter's keys, and the order of its work."""

import shutil
import subprocess
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from headrace.errors import HeadraceError, JobError
from headrace.models import Model
from headrace.plugin import Settings
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.converting import ConvertingExporter

Quantization = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_0"]

_MIN_AGREEMENT = 0.9
_MIN_AGREEMENT_BELOW_8_BITS = 0.75


class GgufSettings(Settings):
    """The keys of a `gguf` export."""

    quantize: Annotated[Quantization, BeforeValidator(lambda value: str(value).lower())] | None = None
    """The type of the weights: `f32`, `f16`, `bf16`, `q8_0`, `q6_k`, `q5_k_m`, `q5_0`, `q4_k_m` or `q4_0`.
    Default: that of the saved model."""
    min_agreement: Annotated[float, Field(gt=0, le=1)] | None = None
    """The least [agreement](exporters.md#the-check) with the gated model that passes. Default: 0.9; below 8
    bits, 0.75."""


class Gguf(ConvertingExporter):
    """Converts a Llama, Mistral or Qwen model for llama.cpp and Ollama, and checks it in llama-server."""

    Settings: ClassVar[type[GgufSettings]] = GgufSettings
    file_name = "model.gguf"
    packages = ("gguf",)

    def check_kind(self, kind: str) -> None:
        if kind in ("retrieval", "reranking", "music"):
            raise JobError(f"it converts language models, and this job's kind is {kind}.")

    def check_model(self, model: Model) -> None:
        from headrace.plugins.exporters.gguf.architecture import read_config
        from headrace.plugins.exporters.gguf.vocabulary import find_tokenizer_type, load_tokenizer

        read_config(model)
        find_tokenizer_type(load_tokenizer(model))
        for program in ("llama-server", *["llama-quantize"] * bool(self.settings.quantize)):
            if not shutil.which(program):
                raise JobError(f"{program} is not on PATH. Install llama.cpp, which conda-forge has.")

    def convert(self, model: Model, held_out: HeldOut, folder: Path) -> None:
        from headrace.plugins.exporters.gguf.modelfile import write_modelfile
        from headrace.plugins.exporters.gguf.writer import write_gguf

        file, recipe = folder / self.file_name, held_out.manifest.recipes[held_out.manifest.kind]
        write_gguf(model, recipe.get("stops", []), file)
        if self.settings.quantize:
            _quantize(file, self.settings.quantize)
        write_modelfile(model, recipe, file)

    def measure_agreement(self, model: Model, held_out: HeldOut, folder: Path) -> float:
        from headrace.plugins.exporters.gguf.check import check_gguf

        is_coarse = (self.settings.quantize or "").startswith(("q4", "q5", "q6"))
        limit = self.settings.min_agreement or (_MIN_AGREEMENT_BELOW_8_BITS if is_coarse else _MIN_AGREEMENT)
        return check_gguf(folder / self.file_name, model, held_out, limit)


def _quantize(file: Path, quantization: str) -> None:
    source = file.rename(file.with_name("unquantized.gguf"))
    command = ["llama-quantize", str(source), str(file), quantization]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    source.unlink()
    if process.returncode:
        raise HeadraceError(f"llama-quantize has failed: {' '.join(process.stderr.splitlines()[-3:])}")
