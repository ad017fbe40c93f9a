"""The `onnx` exporter's keys, and the order of its work."""

from pathlib import Path
from typing import ClassVar

from pydantic import PositiveFloat

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugin import Settings
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.converting import ConvertingExporter


class OnnxSettings(Settings):
    """The keys of an `onnx` export."""

    tolerance: PositiveFloat = 1e-4
    """The largest [difference](exporters.md#the-check) from the trained model's outputs that passes."""


class Onnx(ConvertingExporter):
    """Converts an embedder with its pooling, or a reranker, for onnxruntime, and checks its outputs there."""

    Settings: ClassVar[type[OnnxSettings]] = OnnxSettings
    file_name = "model.onnx"
    packages = ("onnx", "onnxruntime", "onnxscript")

    def check_kind(self, kind: str) -> None:
        if kind not in ("retrieval", "reranking"):
            raise JobError(f"it converts embedders and rerankers, and this job's kind is {kind}.")

    def check_model(self, model: Model) -> None:
        if not model.read_json("1_Pooling/config.json").get("include_prompt", True):
            raise JobError("it cannot convert a model whose pooling leaves out the prompt.")

    def convert(self, model: Model, held_out: HeldOut, folder: Path) -> None:
        from headrace.plugins.exporters.onnx.embedder import write_onnx
        from headrace.plugins.exporters.onnx.reranker import write_reranker

        write = write_reranker if held_out.manifest.kind == "reranking" else write_onnx
        write(model, held_out, folder / self.file_name)

    def measure_agreement(self, model: Model, held_out: HeldOut, folder: Path) -> float:
        from headrace.plugins.exporters.onnx.check import check_onnx
        from headrace.plugins.exporters.onnx.reranker import check_reranker

        check = check_reranker if held_out.manifest.kind == "reranking" else check_onnx
        return check(folder / self.file_name, model, held_out, self.settings.tolerance)
