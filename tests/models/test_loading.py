from pathlib import Path

from safetensors.torch import load_file

from tests.training.runs import job_for


def test_random_weights_need_only_a_configuration(fresh):
    job = job_for(fresh, init="random")
    (job.folder / "model" / "model.safetensors").unlink()
    assert load_file(Path(job.report("run")["model"]) / "model.safetensors")
    assert "cannot load" in job.refusal("run", "--set", "train.init=pretrained")


def test_a_misspelt_lora_module_is_refused(fresh):
    assert "Did you mean 'v_proj'?" in job_for(fresh, lora={"modules": ["q_proj", "v_prog"]}).refusal("run")
