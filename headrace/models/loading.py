"""`load_model`, through which every model is loaded: to train, to score, to generate or to be saved."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.errors import JobError
from headrace.models.lifetime import track_model
from headrace.models.placement import autocast_experts, place_all_but_layers, stream_layers
from headrace.models.precision import DTYPES, choose_precision, device_memory, pick_device
from headrace.models.quantization import is_stored_in_4_bits, keep_trainable, quantization_arguments
from headrace.models.resolve import Model
from headrace.models.rounding import choose_move
from headrace.settings.job import PrecisionSetting

log = logging.getLogger(__name__)

Purpose = Literal["train", "infer", "save"]

MAX_RESIDENT_SHARE = 0.8
"""For inference, a model whose weights need more of the device's memory has its layers streamed."""

_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

Architecture = Any
"""A class such as `AutoModelForCausalLM`, or an object that has its `from_pretrained` and `from_config`."""


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model."""

    device: torch.device
    dtype: torch.dtype
    """The precision to compute in, which is also that of frozen weights."""
    purpose: Purpose = "infer"
    """To `save` a model, its weights are mapped from their files as they are, and take no memory."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Whether to load the stored weights, or to initialize new ones from the configuration."""
    has_adapter: bool = False
    """Whether the caller will add a LoRA adapter, which freezes the weights."""
    quantize: bool = False
    """Whether the job has `train.quantize`. Only training quantizes, so that scores are the saved model's."""
    is_sharded: bool = False
    """Whether the caller will apply FSDP. The layers are then left in their files, for that to move."""

    @classmethod
    def for_inference(cls, precision: PrecisionSetting | None = None, device_name: str = "auto") -> Self:
        """Return the options for a `train.precision` and a `train.device`."""
        device = pick_device(device_name)
        return cls(device, DTYPES[choose_precision(precision, device.type)])

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.purpose == "train" and not self.has_adapter else self.dtype


def load_model(
    architecture: Architecture, source: Model, options: LoadOptions, trust_remote_code: bool | None = None
) -> Any:
    """Load `source` onto the device. The caller adds any LoRA adapter.

    `trust_remote_code` is None for a kind without that key. A failure that a retry cannot fix raises
    `JobError`.
    """
    transformers.utils.logging.disable_progress_bar()
    kwargs = {"trust_remote_code": bool(trust_remote_code)}
    try:
        if options.init == "random":
            config = transformers.AutoConfig.from_pretrained(source.folder, **kwargs)
            model = architecture.from_config(config, dtype=torch.float32, **kwargs)
            if options.is_sharded:
                place_all_but_layers(model, options.device, torch.float32)
            else:
                model.to(options.device)
        else:
            model = _load_weights(architecture, source, options, kwargs)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and source.revision and "does not appear to have" not in cause:
            raise  # the hub may be unreachable for now, so let the task retry
        if "trust_remote_code" in str(error) and trust_remote_code is False:
            cause = "it brings its own code. Read it, and then set `trust_remote_code: true`."
        raise JobError(f"model: cannot load {source.name}: {cause}") from None
    track_model(model)
    if options.purpose == "infer":
        model.requires_grad_(False).eval()
    elif options.weight_dtype != options.dtype:
        autocast_experts(model)
    return model


def _load_weights(
    architecture: Architecture, source: Model, options: LoadOptions, kwargs: dict[str, Any]
) -> Any:
    device = options.device
    stored_dtype, count = inspect_weights(source)
    to_nf4 = options.quantize and options.purpose == "train"
    kwargs |= quantization_arguments(source, to_nf4=to_nf4)
    kwargs["use_kernels"] = False  # they are code from the hub, and some have no fp32 for the probes
    load = partial(architecture.from_pretrained, source.location, revision=source.revision, **kwargs)

    if is_stored_in_4_bits(source) and options.purpose == "save":
        model = load(device_map={"": "cpu"}).dequantize()
        # Otherwise transformers 5.17 tries to undo the loading of 4 bits as it saves.
        model._weight_conversions = None
        return model
    if is_stored_in_4_bits(source) or to_nf4:
        if options.is_sharded:
            raise JobError(f"train.parallel: fsdp cannot shard the 4-bit weights of {source.name}. Use ddp.")
        model = load(dtype=options.dtype, device_map={"": device})
        keep_trainable(model)
        return _detach_from_files(model, stored_dtype, options)

    is_streamed = options.purpose == "infer" and not options.is_sharded and _must_stream(count, options)
    move = choose_move(source) if stored_dtype.itemsize > options.weight_dtype.itemsize else Tensor.to
    if move is Tensor.to and not (is_streamed or options.is_sharded or options.purpose == "save"):
        model = load(dtype=options.weight_dtype, device_map={"": device} if device.type != "cpu" else None)
        return _detach_from_files(model, stored_dtype, options)

    # In the precision of its files, a model is only mapped into memory.
    model = load(dtype=stored_dtype)
    if options.purpose == "save":
        return model
    place_all_but_layers(model, device, options.weight_dtype, move)
    if is_streamed:
        stream_layers(model, device, options.dtype, move)
    elif not options.is_sharded:
        for weight in model.parameters():
            weight.data = move(weight.data, device, options.weight_dtype)
    return model


def _detach_from_files(model: Any, stored_dtype: torch.dtype, options: LoadOptions) -> Any:
    """Copy the weights that are still mapped. One of them would keep a whole file in memory for the run."""
    for weight in model.parameters() if options.purpose == "train" else ():
        if weight.is_cpu and weight.dtype == stored_dtype:
            weight.data = weight.data.clone()
    return model


def _must_stream(count: int, options: LoadOptions) -> bool:
    """Return whether a model of `count` weights is to stay in its files, and be read a layer at a time."""
    if options.quantize and options.device.type == "cpu":  # this costs little there, and memory is short
        return True
    needed, total = count * options.dtype.itemsize, device_memory(options.device.type)
    if needed > MAX_RESIDENT_SHARE * total:
        log.warning(
            "The weights take %.1f GiB and the device has %.1f, so each pass reads them layer by layer.",
            *(size / 2**30 for size in (needed, total)),
        )
    return needed > MAX_RESIDENT_SHARE * total


def inspect_weights(source: Model) -> tuple[torch.dtype, int]:
    """Return the dtype of most of the stored weights, which `config.json` may misstate, and their number."""
    counts: Counter[str] = Counter()
    for path in source.with_weights().glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    most_common = max(counts, key=counts.__getitem__, default="F32")
    return _STORED_DTYPES.get(most_common, torch.bfloat16), counts.total()
