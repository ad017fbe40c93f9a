"""The saved model's precision and card, and how it loads under transformers 4."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from headrace.models.resolve import find_model
from headrace.models.saved_precision import SavedPrecision
from headrace.settings.job import Training
from tests.models.describe_models import describe
from tests.models.test_precision import saved, store_in_bf16
from tests.plugins.retrieval.data import pairs
from tests.support import SMOL, sums
from tests.training.runs import job_for

TRANSFORMERS_4 = Path(sys.prefix, "transformers4")


def shrink(name, folder, auto_class, dtype):
    """A tiny model that has the very files of one on the hub, which were written for transformers 4."""
    shutil.copytree(find_model(name, folder).folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    changes = {"config.json": sizes | {"num_key_value_heads": 2, "initializer_range": 0.3}}
    changes["1_Pooling/config.json"] = {"word_embedding_dimension": 16}
    for path in (folder / name for name in changes if (folder / name).exists()):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes[str(path.relative_to(folder))]))
    model = auto_class.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    model.save_pretrained(folder.with_name("weights"))
    save_file(
        load_file(folder.with_name("weights") / "model.safetensors"),
        folder / "model.safetensors",
        {"format": "pt"},
    )


def test_chat_models_and_embedders_load_alike_under_transformers_4(fresh):
    if not TRANSFORMERS_4.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs transformers 4")
    shrink(SMOL, fresh.folder / "chat", transformers.AutoModelForCausalLM, torch.bfloat16)
    shrink(
        "sentence-transformers/all-MiniLM-L6-v2",
        fresh.folder / "search",
        transformers.AutoModel,
        torch.float32,
    )
    fresh.write("t.jinja", "Hello. " + transformers.AutoTokenizer.from_pretrained(SMOL).chat_template)
    keys = {"gate": False, "seq_len": 96, "train": {"steps": 1, "lr": 0.05, "start_from": "current"}}
    fresh.job(sums(9), model="chat", **keys).report("run")
    chat = fresh.job(sums(12), model="chat", chat_template="t.jinja", **keys).report("run")["model"]
    keys = {"kind": "retrieval", "seq_len": 24, "pooling": "cls", "query_instruction": "Find: "}
    embedder = fresh.job(pairs(9), name="e", model="search", train={"steps": 1, "lora": {}}, **keys).report(
        "run"
    )["model"]

    command = [sys.executable, Path(__file__).with_name("describe_models.py"), chat, embedder]
    environment = os.environ | {"PYTHONPATH": f"{TRANSFORMERS_4}:{os.environ['PYTHONPATH']}"}
    version, *old = json.loads(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )
    assert (version[:4], old[0]["dtype"]) == ("4.57", "torch.bfloat16")
    for found, expected in zip(old, map(describe, (chat, embedder)), strict=True):
        assert found == expected | {"output": pytest.approx(expected["output"], abs=1e-4)}
    assert json.loads(Path(chat, "tokenizer_config.json").read_text())["chat_template"].startswith("Hello.")


@pytest.mark.parametrize(
    ("train", "dtype", "warning"),
    [
        ({"lr": 0.01}, torch.bfloat16, ""),
        ({"lr": 1e-5}, torch.float32, "saved in fp32"),
        ({"lr": 0.01, "save_precision": "fp32"}, torch.float32, ""),
        ({"lr": 1e-5, "save_precision": "bf16"}, torch.bfloat16, "rounded stochastically"),
    ],
)
def test_a_model_has_its_bases_precision_if_it_can_and_is_scored_as_saved(fresh, train, dtype, warning):
    job = job_for(fresh, steps=2, **train)
    store_in_bf16(job.folder / "model")
    result = job.cli("run", "--json")
    report = json.loads(result.out)
    assert {each.dtype for each in saved(report).values()} == {dtype}
    assert (warning in result.err, "The model is" in result.err) == (True, bool(warning))
    job.store = job.folder / "other"
    assert job.report("evaluate", "--model", report["model"])["metrics"] == report["metrics"]["after"]


@pytest.mark.parametrize("save_precision", [None, "bf16"])
@pytest.mark.parametrize("size", [1e-5, 1e-4, 1e-3])
def test_small_nightly_updates_add_up(tmp_path, size, save_precision):
    torch.manual_seed(0)
    base, layer = torch.randn(500, 500).mul(0.2).bfloat16(), torch.nn.Linear(500, 500, bias=False)
    save_file({"weight": base}, tmp_path / "model.safetensors")
    weight, total = base, torch.zeros(500, 500)
    for _ in range(30):
        update = size * torch.randn(500, 500)
        layer.weight.data, total = weight + update, total + update
        precision = SavedPrecision(Training(save_precision=save_precision), find_model(".", tmp_path))
        precision.add_update(weight, layer.weight.data)
        precision.convert(layer, tmp_path)
        weight = layer.weight.data
    assert float(((weight.float() - base) * total).sum() / total.square().sum()) == pytest.approx(1, abs=0.1)


def test_an_earlier_update_that_rounding_would_lose_keeps_the_model_in_fp32(fresh):
    job = job_for(fresh, steps=3, lr=1e-4, start_from="current")
    store_in_bf16(job.folder / "model")
    job.report("run", "--set", "gate=false")
    # On its own this update would survive, since it is large, and in one small matrix.
    flags = ["--set", "train.lora={rank: 1, modules: [layers.0.self_attn.k_proj]}", "--set", "train.lr=0.003"]
    assert {each.dtype for each in saved(job.report("run", *flags)).values()} == {torch.float32}
    assert {
        each.dtype for each in saved(job.report("run", *flags, "--set", "train.start_from=base")).values()
    } == {torch.bfloat16}


def test_the_card_has_the_hubs_front_matter(fresh):
    job = job_for(fresh, steps=1)
    job.write("model/README.md", "---\nlicense: mit\nbase_model: acme/base\n---\n")
    report = job.report("run")
    data = ModelCard.load(Path(report["model"], "README.md")).data
    assert (data.base_model, data.license, data.library_name) == ("acme/base", "mit", "transformers")
    assert (data.eval_results[0].metric_type, data.eval_results[0].metric_value) == (
        "loss",
        report["metrics"]["after"]["loss"],
    )
