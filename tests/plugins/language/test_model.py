import json
from pathlib import Path

import torch
import transformers

from tests import tiny
from tests.support import sums
from tests.training.runs import TRAIN, job_for


def test_the_result_loads_with_its_tokenizer_template_and_stop_token(fresh):
    tiny.save_model(fresh.folder / "base", tokenizer=tiny.tokenizer_for(tiny.CHATML))
    template = fresh.write("t.jinja", "Hello. " + tiny.CHATML).read_text()
    report = fresh.job(
        sums(9), model="base", chat_template="t.jinja", train=TRAIN | {"lora": {"rank": 2}}
    ).report("run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(report["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(report["model"])
    assert tokenizer.chat_template == template
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<eos>", "<|im_end|>"]

    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(fresh.folder / "base")
    ids = torch.tensor(fresh.ids()[:1])
    untrained = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, Path(report["model"]) / "adapter")(ids).logits
    assert torch.allclose(model(ids).logits, adapted, atol=1e-4)
    assert not torch.allclose(untrained, adapted, atol=1e-2)


def test_a_generation_config_that_cannot_be_saved_does_not_cost_the_run(fresh):
    job = job_for(fresh, steps=1)
    job.write("model/generation_config.json", json.dumps({"temperature": 0.6}))
    saved = transformers.GenerationConfig.from_pretrained(job.report("run")["model"])
    assert (saved.temperature, saved.do_sample) == (0.6, True)
