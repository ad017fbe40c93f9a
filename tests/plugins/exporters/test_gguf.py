"""The `gguf` exporter, with the real llama-server."""

import inspect
import json
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from headrace.plugins.exporters.gguf import writer
from tests import tiny
from tests.support import ROOT, chat, stock_templates, sums

pytestmark = pytest.mark.usefixtures("llama_cpp")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "max_position_embeddings": 512}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def job_for(fresh, architecture="llama", tokenizer=None, records=None, export="gguf", config=None, **keys):
    tokenizer = tokenizer or tiny.small_tokenizer()
    tiny.save_model(fresh.folder / "base", architecture, tokenizer, **SIZES | (config or {}))
    keys = {"holdout": 0.3, "seq_len": 400, "gate": False, "train": {"steps": 1}, "export": [export]} | keys
    return fresh.job(records or sums(14), model="base", **keys)


def exported(job, *flags):
    (export,) = job.report("run", *flags)["exports"]
    return export


def split_like(family, template, eos):
    """A small tokenizer that splits words as that family does. Llama's also puts BOS first."""
    tokenizer = tiny.tokenizer_for(template, eos)
    llama_3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
    pattern = llama_3 if family == "llama-bpe" else PRETOKENIZE_REGEX
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    if family == "llama-bpe":
        first = [("<bos>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<bos> $A", special_tokens=first
        )
    return tokenizer


def sentencepiece():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    texts = ["It is the user and the assistant. Please."] * 3
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=300, special_tokens=first, show_progress=False)
    )
    definition = json.loads(tokenizer.to_str())
    definition["added_tokens"] = definition["added_tokens"][:3]
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    template = "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


def stock(name):
    return stock_templates()[name].read_text()


@pytest.mark.parametrize(
    ("architecture", "make_tokenizer", "config"),
    [
        (
            "llama",
            lambda: split_like("llama-bpe", stock("llama3_2"), "<|eot_id|>"),
            {"rope_parameters": LLAMA_3_ROPE},
        ),
        ("mistral", sentencepiece, {}),
        ("qwen2", lambda: split_like("qwen2", stock("qwen2_5"), "<|im_end|>"), {"tie_word_embeddings": True}),
        ("qwen3", lambda: split_like("qwen2", stock("qwen3"), "<|im_end|>"), {"head_dim": 32}),
    ],
    ids=["llama 3", "mistral", "qwen 2", "qwen 3"],
)
def test_each_family_gives_the_same_tokens_in_llama_cpp(fresh, architecture, make_tokenizer, config):
    export = exported(
        job_for(fresh, architecture, make_tokenizer(), config=config, train={"steps": 2, "lr": 0.01})
    )
    assert (export["error"], export["agreement"]) == (None, 1)


def test_our_template_with_tools_and_a_real_tokenizer_is_quantized_and_copied(fresh):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "add", "arguments": '{"a":"\\u00e9","b":[1,2]}'},
    }
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": parameters}}
    ]
    steps = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "3"},
    ]
    records = [chat(f"{n} + 1234?", *steps, "It is 3.", tools=tools) for n in range(8)]
    job = job_for(
        fresh, "llama", tiny.smol_tokenizer(), records, chat_template=ROOT / "plugins/chat/chatml.jinja"
    )
    exports = "[{use: gguf, quantize: Q8_0}, {use: copy, path: served, what: gguf}]"
    converted, copied = job.report("run", "--set", f"export={exports}")["exports"]
    assert (converted["error"], copied["error"]) == (None, None)
    assert gguf.GGMLQuantizationType.Q8_0 in {
        tensor.tensor_type for tensor in gguf.GGUFReader(converted["path"]).tensors
    }
    assert sorted(path.name for path in Path(copied["path"]).iterdir()) == [
        "Modelfile",
        "README.md",
        "model.gguf",
    ]
    assert Path(copied["path"], "Modelfile").read_text() == (
        'FROM ./model.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n'
        "<|im_start|>user\n{{ else }}<|im_start|>user\n{{ end }}{{ range .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}<|im_end|>\n'
        "<|im_start|>assistant\n{{ .Content }}<|im_end|>\n<|im_start|>user\n{{ end }}{{ end }}<|im_end|>\n"
        '<|im_start|>assistant\n"""\nPARAMETER stop "<|im_end|>"\n'
    )


def test_a_text_model_in_bf16_is_checked_on_the_start_of_documents(fresh):
    records = [{"text": f"Note {n} is about the user and the assistant."} for n in range(14)]
    job = job_for(fresh, records=records, kind="text", train={"steps": 1, "save_precision": "bf16"})
    export = exported(job)
    assert (export["error"], Path(export["path"]).with_name("Modelfile").read_text()) == (
        None,
        "FROM ./model.gguf\n",
    )


def test_a_broken_conversion_is_caught_and_the_last_good_one_stays(fresh, monkeypatch):
    job, link = job_for(fresh), fresh.store / "jobs/job/exports/gguf/model.gguf"
    good = exported(job)["path"]
    add_template = gguf.GGUFWriter.add_chat_template
    faults = {
        "llama.cpp agrees with": (writer, "interleave_halves", lambda weight, _: weight),
        "other tokens than training": (
            gguf.GGUFWriter,
            "add_chat_template",
            lambda self, template: add_template(self, template.replace("}}\n", "}} ")),
        ),
    }
    for seed, (message, fault) in enumerate(faults.items(), 1):
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            report = job.report("run", "--set", f"seed={seed}")
        assert (report["promoted"], message in report["exports"][0]["error"]) == (True, True)
        assert list(Path(report["model"]).parent.rglob("*.gguf")) == []
    job.report("gc", "--keep", 1)
    assert (str(link.resolve()), link.exists()) == (good, True)

    repaired = job.report("export")["exports"][0]["path"]
    content = link.read_bytes()
    link.write_bytes(content[:-1])
    assert (job.report("export")["exports"][0]["path"], link.read_bytes()) == (repaired, content)
    assert repaired != good


def test_a_model_from_before_the_export_was_added_is_converted(fresh):
    job = job_for(fresh)
    job.report("run", "--set", "export=[]")
    assert job.report("export")["exports"][0]["agreement"] == 1


def test_what_cannot_be_converted_or_checked_is_refused_before_training(fresh, monkeypatch):
    assert "this one is gemma" in job_for(fresh, "gemma").refusal("run")
    job = job_for(fresh)
    assert "checked on held-out data, and there is none" in job.refusal("run", "--set", "holdout=0")
    monkeypatch.setenv("PATH", "")
    assert "llama-server is not on PATH" in job.refusal("run")
    assert list(fresh.store.glob("runs/*/model")) == []


def test_the_halves_of_each_head_are_interleaved():
    assert writer.interleave_halves(torch.arange(8), 4).tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
