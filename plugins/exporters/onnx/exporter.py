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
    """The largest [difference](exporters.md#the-check) from the trained model's vectors that passes."""


class Onnx(ConvertingExporter):
    """Converts an embedder, with its pooling, for onnxruntime, and checks its vectors there."""

    Settings: ClassVar[type[OnnxSettings]] = OnnxSettings
    file_name = "model.onnx"
    packages = ("onnx", "onnxruntime", "onnxscript")

    def check_kind(self, kind: str) -> None:
        if kind != "retrieval":
            raise JobError(f"it converts embedders, and this job's kind is {kind}.")

    def check_model(self, model: Model) -> None:
        if not model.read_json("1_Pooling/config.json").get("include_prompt", True):
            raise JobError("it cannot convert a model whose pooling leaves out the prompt.")

    def convert(self, model: Model, held_out: HeldOut, folder: Path) -> None:
        from headrace.plugins.exporters.onnx.writer import write_onnx

        write_onnx(model, held_out, folder / self.file_name)

    def measure_agreement(self, model: Model, held_out: HeldOut, folder: Path) -> float:
        from headrace.plugins.exporters.onnx.check import check_onnx

        return check_onnx(folder / self.file_name, model, held_out, self.settings.tolerance)
