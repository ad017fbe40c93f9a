"""The choice of a precision, a run that keeps it, and what is saved from it."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from headrace.models import precision
from headrace.models.loading import LoadOptions, load_model
from headrace.models.resolve import find_model
from tests import tiny
from tests.causal.test_gradients import check_against_reference, job_with
from tests.training.ranks import make_builder
from tests.training.runs import interrupt, job_for, logged, uninterrupted, weights


def run_file(report):
    return json.loads(Path(report["model"]).with_name("run.json").read_text())


def saved(report):
    return load_file(Path(report["model"]) / "model.safetensors")


def store_in_bf16(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("setting", "device", "has_bf16", "expected"),
    [
        (None, "cpu", True, "fp32"),
        (None, "cuda", True, "bf16"),
        (None, "cuda", False, "fp32"),
        ("auto", "cpu", True, "bf16"),
        ("auto", "cpu", False, "fp32"),
        ("auto", "cuda", False, "fp16"),
        ("bf16", "cpu", False, "bf16"),
    ],
)
def test_the_hardware_decides_only_what_the_job_leaves_open(setting, device, has_bf16, expected, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: has_bf16)
    assert precision.choose_precision(setting, device) == expected


def test_a_run_that_moves_to_other_hardware_keeps_its_precision(fresh, monkeypatch):
    job = job_for(fresh, precision="auto")
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: True)
    whole = uninterrupted(job)
    interrupt(job, monkeypatch, 3)
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: False)
    resumed = job.report("run")
    assert run_file(resumed)["precision"] == "bf16"
    assert (weights(resumed), resumed["metrics"]) == (weights(whole), whole["metrics"])
    assert run_file(job.report("run", "--set", "seed=1"))["precision"] == "fp32"


def test_fp16_repeats_a_step_that_overflows_and_resumes_with_its_scale(fresh, monkeypatch):
    monkeypatch.setattr("headrace.training.optimizer._FIRST_LOSS_SCALE", 2.0**30)
    job = job_for(fresh, precision="fp16", steps=4)
    interrupt(job, monkeypatch, 3)
    assert (
        json.loads(next(job.store.glob("runs/*/checkpoints/*/state.json")).read_text())["loss_scale"] < 2**30
    )
    resumed = job.report("run")
    assert weights(resumed) == weights(uninterrupted(job))
    exact = logged(job.report("run", "--set", "train.precision=fp32"))
    assert logged(resumed)[0]["grad_norm"] == pytest.approx(exact[0]["grad_norm"], rel=0.02)


def test_the_experts_of_a_mixture_multiply_in_bf16(fresh):
    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "mm" in function.__name__ and any(24 in each.shape for each in arguments[:2]):
                dtypes.append(arguments[0].dtype)
            return function(*arguments, **keywords or {})

    settings = {"num_local_experts": 4, "router_aux_loss_coef": 0.0, "intermediate_size": 24}
    job, dtypes = job_with(fresh, "mixtral", settings, precision="bf16", device="cpu"), []
    builder = make_builder(job.file, job.store, job.manifest())
    builder.learner.layout()  # the probe, which is in fp32
    with Products():
        next(builder.learner.terms(next(iter(builder.loader("train")))))
    assert set(dtypes) == {torch.bfloat16}


def test_bf16_gives_the_gradient_to_within_its_rounding(fresh):
    metrics = check_against_reference(job_with(fresh, "llama", precision="bf16", device="cpu"), tolerance=0.1)
    assert metrics["computed_tokens"] < metrics["tokens"]


@pytest.mark.parametrize(("lr", "dtype"), [(1e-5, torch.float32), (0.05, torch.bfloat16)])
def test_a_merge_is_rounded_only_if_the_update_survives(fresh, lr, dtype):
    job = job_for(fresh, precision="bf16", lora={"rank": 2}, lr=lr, steps=3)
    store_in_bf16(job.folder / "model")
    result = job.cli("run", "--json")
    report, name = json.loads(result.out), "model.layers.0.mlp.up_proj"
    assert {each.dtype for each in saved(report).values()} == {dtype}
    assert ("rounding it to bf16 loses" in result.err) == (dtype == torch.float32)
    assert transformers.AutoModelForCausalLM.from_pretrained(report["model"]).dtype == dtype

    adapter = load_file(Path(report["model"]) / "adapter/adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    before = load_file(job.folder / "model/model.safetensors")[f"{name}.weight"].float()
    update = saved(report)[f"{name}.weight"].float() - before
    assert (update - 2 * up @ down).norm() < 0.1 * (2 * up @ down).norm()


def test_the_default_lora_trains_a_mixture_in_bf16(fresh):
    job = job_with(fresh, "mixtral", precision="bf16", lora={}, lr=0.01, steps=2, device="cpu")
    base, trained = load_file(job.folder / "model/model.safetensors"), saved(job.report("run"))
    assert any("experts" in name and not torch.equal(trained[name], base[name]) for name in base)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loading_a_merge_in_half_precision_keeps_its_update(tmp_path, dtype, is_streamed, monkeypatch):
    monkeypatch.setattr("headrace.models.loading._must_stream", lambda *_: is_streamed)
    tiny.save_model(tmp_path, tokenizer=tiny.small_tokenizer(), intermediate_size=4096)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(dtype).float()
    weight = model.model.layers[0].mlp.up_proj.weight.data
    base, update = weight.clone(), torch.finfo(dtype).eps / 8 * weight
    weight += update
    model.save_pretrained(tmp_path / "merged")

    def surviving_share():
        options = LoadOptions(torch.device("cpu"), dtype)
        loaded = load_model(transformers.AutoModelForCausalLM, find_model("merged", tmp_path), options)
        used, projection = [], loaded.model.layers[0].mlp.up_proj
        with projection.register_forward_pre_hook(lambda *_: used.append(projection.weight)), torch.no_grad():
            loaded(torch.tensor([[1]]))
        assert used[0].dtype == dtype
        return float(((used[0] - base) * update).sum() / update.square().sum())

    assert surviving_share() == 0
    (tmp_path / "merged/adapter").mkdir()
    assert surviving_share() == pytest.approx(1, abs=0.05)
