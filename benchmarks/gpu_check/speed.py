"""Speed and memory of random Llamas, beside a plain loop of `transformers` and `peft` on the same rows."""

import gc
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.arithmetic import count_operations, measure_rate
from benchmarks.gpu_check.jobs import Checks, NotCheckedError, build, require
from benchmarks.random_models import save_model, write_full_rows
from headrace.models.lifetime import release_memory
from headrace.models.precision import DTYPES, choose_precision
from headrace.models.quantization import import_bitsandbytes
from headrace.training.optimizer import Optimizer
from headrace.training.planning import plan_memory
from headrace.training.step import Stepper

GIB, ROWS, STEPS = 2**30, 4, 3


def time_steps(step: Callable[[], float], device: str) -> tuple[float, float, float]:
    """Return the first loss, the seconds of each later step, and the GiB that the GPU's allocator took."""
    if device == "cuda":
        release_memory()
        torch.cuda.reset_peak_memory_stats()
    loss, start = step(), time.perf_counter()
    for _ in range(STEPS):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return loss, (time.perf_counter() - start) / STEPS, torch.cuda.max_memory_reserved() / GIB


def plain_loop(folder: Path, ids: torch.Tensor, device: str, keys: dict[str, Any], checkpoints: bool) -> Any:
    import_bitsandbytes()
    import peft

    dtype = DTYPES[choose_precision("auto", device)]
    options = {"dtype": dtype if "lora" in keys else torch.float32, "device_map": {"": device}}
    if "quantize" in keys:
        four_bits = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
        four_bits = {f"bnb_4bit_{key}": value for key, value in four_bits.items()}
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **four_bits)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in keys:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(
        [p for p in model.train().parameters() if p.requires_grad], 2e-5, fused=True
    )

    def step() -> float:
        total = 0.0
        for row in ids.to(device).split(1):
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=row, labels=row, use_cache=False).loss / len(ids)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return time_steps(step, device)


@cache
def save_llama(folder: Path, size: str, device: str) -> Path:
    return save_model(folder / size, size, device=device)


def compare_speed(folder: Path, device: str, size: str, **keys: Any) -> str:
    if "quantize" in keys:
        require("bitsandbytes")
    seq_len = 2048 if device == "cuda" else 128
    write_full_rows(folder / "rows.jsonl", ROWS, seq_len)
    job = {
        "kind": "text",
        "model": save_llama(folder, size, device),
        "sources": ["rows.jsonl"],
        "seq_len": seq_len,
    }
    release_memory()
    builder = build(folder, job | {"train": keys}, device=device, precision="auto", rows_per_step=ROWS)
    setup, batch = builder.setup, next(iter(builder.loader("train")))
    plan = plan_memory(builder._job, setup.model, setup.training, device)
    if not plan.fits:
        raise NotCheckedError(f"it needs {plan.peak_bytes / GIB:.0f} GiB")
    stepper = Stepper(
        setup, builder.learner, Optimizer(builder.learner.module, setup.training, None), 0, folder
    )
    results = {"Headrace": time_steps(lambda take=stepper.take_step: take(batch, 0)["loss"], device)}
    del builder, stepper
    for name, checkpoints in (("A plain loop", False), ("A plain loop with checkpointing", True)):
        gc.collect()
        release_memory()
        try:
            results[name] = plain_loop(job["model"], batch["input_ids"], device, keys, checkpoints)
            break
        except torch.OutOfMemoryError:
            continue
    losses = [loss for loss, _, _ in results.values()]
    assert max(losses) <= 1.01 * min(losses), f"the first losses differ: {losses}"

    tokens, rate = batch["input_ids"].numel(), measure_rate(device, DTYPES[plan.precision])
    config = transformers.AutoConfig.from_pretrained(job["model"])
    operations = count_operations(config, tokens, tokens, seq_len, is_frozen="lora" in keys)
    lines = [
        f"{plan.precision}, a peak of {rate / 1e12:.3g} TFLOP/s, {plan.peak_bytes / GIB:.1f} GiB planned"
    ]
    for name, (_, seconds, gib) in results.items():
        memory = f", {gib:.1f} GiB" * (device == "cuda")
        lines.append(
            f"{name}: {tokens / seconds:,.0f} tokens/s, {operations / seconds / rate:.0%} of the peak{memory}"
        )
    return "\n          ".join(lines + ["A plain loop runs out of memory."] * (len(results) == 1))


def checks(folder: Path, device: str) -> Checks:
    small, large = ("1B", "8B") if device == "cuda" else ("tiny", "tiny")
    yield f"Llama {small}, all weights", partial(compare_speed, folder, device, small)
    yield f"Llama {large}, LoRA", partial(compare_speed, folder, device, large, lora={})
    yield f"Llama {large}, QLoRA", partial(compare_speed, folder, device, large, lora={}, quantize="nf4")
