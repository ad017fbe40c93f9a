"""`copy`, `hub` and `webhook`, and when an export runs."""

import base64
import hashlib
import json
from pathlib import Path

import pytest
import standardwebhooks
import transformers

from tests import hub as stand_in
from tests.support import sums

KEY = "whsec_" + base64.b64encode(b"a key of twenty-four bytes").decode()
COPY = {"use": "copy", "path": "served"}


def job_with(fresh, *exports, **train):
    return fresh.job(
        sums(12), holdout=0.2, seq_len=96, gate=False, train={"steps": 1} | train, export=exports
    )


def night(job, seed=0):
    report = job.report("run", "--set", f"seed={seed}")
    return Path(report["model"]).parent.name, report["exports"]


def pointer(job):
    return json.loads((job.folder / "served/current.json").read_text())


@pytest.fixture
def webhook(site, monkeypatch):
    monkeypatch.setenv("HOOK_KEY", KEY)
    return {"use": "webhook", "url": f"{site.url}/hook?token=abcdefgh", "secret": "${env:HOOK_KEY}"}


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", stand_in.TOKEN)
    with stand_in.Hub() as running:
        running.entry = {
            "use": "hub",
            "repo": "acme/bot",
            "endpoint": running.url,
            "token": "${env:HUB_TOKEN}",
        }
        yield running


def test_a_promotion_and_a_rollback_reach_every_export_once(fresh, site, webhook, hub):
    job = job_with(fresh, COPY | {"keep": 2}, hub.entry, webhook)
    first, exports = night(job)
    assert [each["path"] for each in exports] == [
        str(job.folder / "served" / pointer(job)["path"]),
        f"{hub.url}/acme/bot/tree/run-{first}",
        f"{site.url}/hook",
    ]
    for name, entry in pointer(job)["files"].items():
        content = Path(exports[0]["path"], name).read_bytes()
        assert (entry["sha256"], hub.commits[-1][name]) == (hashlib.sha256(content).hexdigest(), content)
    assert transformers.AutoModelForCausalLM.from_pretrained(exports[0]["path"])
    message = standardwebhooks.Webhook(KEY).verify(site.posted[0], site.post_headers[0])["data"]
    assert (message["run"], message["exports"]["copy"], hub.is_private) == (first, exports[0]["path"], True)

    assert [each["new"] for each in night(job)[1]] == [False] * 3
    hub.commits[-1] |= {"LICENSE": b"Ours.", "model-00001-of-00002.safetensors": b"Stale."}
    second, third = (night(job, seed)[0] for seed in (1, 2))
    assert sorted(path.name[:16] for path in job.folder.glob("served/*/")) == sorted([second, third])
    assert hub.commits[-1].keys() - pointer(job)["files"].keys() == {"LICENSE"}

    assert [each["run"] for each in job.report("promote")["exports"]] == [second] * 3
    assert [json.loads(each)["data"]["run"] for each in site.posted] == [first, second, third, second]
    assert len({headers["webhook-id"] for headers in site.post_headers}) == 4
    assert (pointer(job)["run"], hub.commits[-1]) == (second, hub.commits[hub.tags[f"run-{second}"]])


def test_a_failed_export_leaves_the_run_finished_and_is_made_up_for(fresh, site, webhook, hub, monkeypatch):
    job = job_with(fresh, hub.entry, COPY, webhook)
    first, _ = night(job)
    monkeypatch.setenv("HUB_TOKEN", "hf_expired")
    result = job.cli("run", "--set", "seed=1")
    assert (result.code, "The export hub has failed: the hub answers 401" in result.out) == (0, True)
    assert (list(hub.tags), job.report("status", "--set", "seed=1")["training"]) == (
        [f"run-{first}"],
        "nothing",
    )
    assert list(json.loads(site.posted[-1])["data"]["exports"]) == ["copy"]
    assert job.report("status")["exports_behind"] == ["hub"]
    failed = job.cli("export", "--json")
    assert (failed.code, json.loads(failed.out)["exports"][0]["path"]) == (1, None)

    monkeypatch.setenv("HUB_TOKEN", stand_in.TOKEN)
    second, exports = night(job, 1)
    assert ([each["error"] for each in exports], f"run-{second}" in hub.tags) == ([None] * 3, True)
    assert list(json.loads(site.posted[-1])["data"]["exports"]) == ["hub", "copy"]


def test_an_export_that_is_cut_short_leaves_the_pointer_on_a_whole_model(fresh, monkeypatch):
    from headrace.plugins.exporters import copy

    job = job_with(fresh, COPY)
    first, _ = night(job)

    def copy_file(file, target, original=copy.copy_file):
        if file.suffix == ".safetensors":
            raise KeyboardInterrupt
        original(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(copy, "copy_file", copy_file)
        assert job.cli("run", "--set", "seed=1").code == 130
    assert pointer(job)["run"] == first
    second, (export,) = night(job, 1)
    assert (pointer(job)["run"], Path(export["path"], "model.safetensors").exists()) == (second, True)


def test_an_adapter_goes_to_an_object_store(fresh, s3, bucket):
    job = job_with(fresh, {"use": "copy", "path": f"{bucket}/served", "what": "adapter"}, lora={"rank": 2})
    night(job)
    current = json.loads(s3.files.cat_file(f"{bucket}/served/current.json"))
    weights = s3.files.cat_file(f"{bucket}/served/{current['path']}/adapter_model.safetensors")
    assert hashlib.sha256(weights).hexdigest() == current["files"]["adapter_model.safetensors"]["sha256"]
    assert "model.safetensors" not in current["files"]


def test_nothing_is_sent_to_a_public_repository_or_over_another_jobs_copy(fresh, hub):
    hub.is_private = False
    job = job_with(fresh, hub.entry, COPY)
    assert ("acme/bot is public" in night(job)[1][0]["error"], hub.commits) == (True, [{}])
    assert "of the job 'job'" in job.report("run", "--set", "name=other")["exports"][1]["error"]
    assert (
        "data.jsonl is a file"
        in job.report("run", "--set", "export.1.path=data.jsonl/out")["exports"][1]["error"]
    )


@pytest.mark.parametrize(
    ("export", "train", "message"),
    [
        (COPY | {"what": "adapter"}, {}, "needs `train.lora`"),
        (
            COPY | {"what": "adapter"},
            {"lora": {}, "start_from": "current"},
            "fits only the model of the night",
        ),
        (COPY | {"what": "gguf"}, {}, "names no conversion that is listed before"),
        ({"use": "webhook", "url": "http://127.0.0.1:9", "secret": "hunter22"}, {}, "secret: expected"),
        ({"use": "webhook", "url": "http://127.0.0.1:9", "secret": "${env:UNSET}"}, {}, "UNSET is not set"),
        ({"use": "hub", "repo": "bot"}, {}, "export[0].repo"),
        ({"use": "copy", "path": "s3:/bucket"}, {}, "is no address"),
        ({"use": "copy", "path": "out/${STAGE}"}, {}, "write a reference as ${env:NAME}"),
        ({"use": "gguff"}, {}, "Did you mean 'gguf'?"),
        ({"use": "onnx"}, {}, "it converts embedders"),
    ],
)
def test_an_export_that_cannot_work_is_refused_before_training(fresh, export, train, message):
    error = job_with(fresh, export, **train).refusal("run")
    assert (message in error, "hunter22" in error, list(fresh.store.glob("runs/*/model"))) == (
        True,
        False,
        [],
    )


def test_an_exporter_beside_the_job_is_added_without_training_again(fresh):
    run, _ = night(job_with(fresh))
    assert "has no `export`" in fresh.refusal("export")
    assert "it converts embedders" in job_with(fresh, "onnx").cli("export").err
    fresh.write(
        "mine.py",
        "from headrace.plugin import Exporter\n"
        "class Name(Exporter):\n"
        "    def export(self, release):\n"
        "        return f'{release.run} {(release.model / \"config.json\").exists()}'\n",
    )
    (export,) = job_with(fresh, "mine:Name").report("export")["exports"]
    assert (export["use"], export["path"], export["agreement"]) == ("mine:Name", f"{run} True", None)
    assert fresh.report("run")["outcome"] == "unchanged"


def test_a_webhook_gets_the_real_path_and_a_damaged_copy_is_mended(fresh, site, webhook, monkeypatch):
    monkeypatch.setenv("SERVING", str(fresh.folder / "Qz0serving"))
    job = job_with(fresh, {"use": "copy", "path": "${env:SERVING}/bot"}, webhook, webhook)
    assert night(job)[1][0]["path"].startswith("${env:SERVING}/bot/")
    ((name, path),) = json.loads(site.posted[1])["data"]["exports"].items()
    file = Path(path, "config.json")
    content = file.read_text()
    file.write_text(content.upper())
    job.report("export")
    assert (name, file.read_text()) == ("copy", content)


def test_the_time_limit_fails_only_the_export_in_hand(fresh):
    fresh.write(
        "mine.py",
        "import signal\nfrom headrace.plugin import Exporter\n"
        "class Hang(Exporter):\n"
        "    def export(self, release):\n"
        "        signal.raise_signal(signal.SIGUSR2)\n",
    )
    report = job_with(fresh, "mine:Hang", COPY).report("run", "--set", "time_limit=1h")
    hung, copied = report["exports"]
    assert (report["outcome"], "`time_limit`" in hung["error"], copied["error"]) == ("promoted", True, None)
