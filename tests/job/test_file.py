import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import JobError
from headrace.job.file import load_job
from tests.support import ROOT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: chat\nmodel: m\nsources: [a]\ntrain:\n  step: 1\n", r"job\.yaml:5: train\.step: unknown key"),
        ("kind: chat\nkind: text\n", r"job\.yaml:2: 'kind' is already set on line 1"),
        ("kind: [chat\n", r"job\.yaml:2: not valid YAML"),
        ("kind: chat\nsources: [a]\n", "model: this key is required"),
        ("", "a job file is a mapping"),
    ],
)
def test_job_file_errors_name_the_line(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        load_job(tmp_path / "job.yaml")


def test_set_overrides_nested_keys_and_list_items(project):
    job = load_job(
        project.job().file,
        ["train.lora.rank=4", "train.lr=1e-4", "sources.0.weight=2"],
    )
    assert (job.training.lora.rank, job.training.lr, job.sources[0].weight) == (4, 1e-4, 2)


@given(
    st.lists(
        st.sampled_from(["train", "lora", "sources", "0", "kind", "augment", "path", "fields", "use", ""]),
        max_size=3,
    ),
    st.sampled_from(["1", "null", "[]", "{}", "[1]", "[{}]", "{1: 2}", "x", "[", "-1", "a:b", "2026-13-01"]),
)
def test_any_override_gives_a_job_or_a_clear_error(keys, value):
    try:
        outcome = load_job(ROOT / "examples/demo/job.yaml", [f"{'.'.join(keys)}={value}"]).name
    except JobError as error:
        outcome = str(error)
    assert outcome.startswith(("miller", "--set", str(ROOT)))


def test_a_job_file_cannot_blow_up_or_build_objects(tmp_path):
    laughs = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
    for text, message in [
        (laughs, "too many values"),
        ("[" * 9000, "too deeply"),
        ("a: !!python/name:os.getcwd", "not valid"),
    ]:
        (tmp_path / "job.yaml").write_text(text)
        with pytest.raises(JobError, match=message):
            load_job(tmp_path / "job.yaml")


def test_steps_on_the_command_line_replace_the_epochs_of_the_file(fresh):
    fresh.job([], train={"epochs": 3})
    training = load_job(fresh.file, ["train.steps=5"]).training
    assert (training.steps, training.epochs) == (5, None)
    assert "not both" in fresh.refusal("prepare", "--set", "train.steps=5", "--set", "train.epochs=2")


def test_a_plugin_keeps_a_key_that_the_engine_has_gained_since_the_first_release(tmp_path):
    (tmp_path / "early.py").write_text(
        "from headrace.plugin import Objective, Settings, Source\n"
        "class Loss(Objective):\n"
        "    class Settings(Settings):\n"
        "        optimizer: str = ''\n"
        "        precision: int = 0\n"
        "        quantize: bool = False\n"
        "class Reader(Source):\n"
        "    class Settings(Settings):\n"
        "        expect: str = ''\n"
    )
    (tmp_path / "job.yaml").write_text(
        "kind: chat\nmodel: m\nsources: [{path: a, use: 'early:Reader', expect: csv}]\n"
        "train: {objective: 'early:Loss', optimizer: sgd, precision: 3, quantize: true}\n"
    )
    job = load_job(tmp_path / "job.yaml")
    assert job.objective.values == {"optimizer": "sgd", "precision": 3, "quantize": True}
    assert (job.sources[0].reader.values, job.training.optimizer) == ({"expect": "csv"}, "adamw")
