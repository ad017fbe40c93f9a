"""Real ranks over gloo, as the training step starts them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from headrace.orchestration.server import free_port
from tests import tiny
from tests.plugins.music.data import tunes
from tests.plugins.preference.data import pairs as feedback
from tests.plugins.retrieval.data import pairs
from tests.plugins.rollouts.data import quiz, write
from tests.rounds.queues import counts
from tests.rounds.test_sampling import SCORERS, problems
from tests.support import sums
from tests.training.runs import logged, uninterrupted

# The job's objective, which also notes what each rank holds and runs, and can kill one.
WATCHED = """
import json, os, signal
import psutil
from headrace.plugin.registry import list_installed

class Watched(list_installed("objective")["{objective}"].load()):
    @classmethod
    def learner(cls, settings, setup):
        learner = super().learner(settings, setup)
        terms, rank, passes = learner.terms, setup.ranks.rank, []

        def watched(batch):
            if rank == 1 and batch["step"] == 3 and (setup.folder / "kill").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            with learner.layout().root.register_forward_hook(lambda *_: passes.append(batch["step"])):
                yield from terms(batch)
            trained = [p for p in learner.module.parameters() if p.requires_grad]
            held = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in trained)
            sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
            hosts = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
            seen = dict(fraction=held / sum(p.numel() for p in trained), passes=passes, hosts=hosts)
            (setup.folder / f"rank-{{rank}}.json").write_text(json.dumps(seen))

        learner.terms = watched if setup.ranks.size > 1 else terms
        return learner
"""

# Three rows cannot be divided evenly between two ranks.
TRAIN = {"steps": 5, "rows_per_step": 3, "micro_rows": 1, "lr": 0.003, "checkpoint_every": 2, "device": "cpu"}
TWO = "--set", "train.devices=2"


@pytest.fixture
def job(request, fresh, bert, t5):
    records, keys, train = {
        "next_token": (sums(40), {"seq_len": 96}, {}),
        "contrastive": (pairs(30, 1), {"kind": "retrieval", "model": bert}, {"micro_rows": 2}),
        "grpo": (quiz(20), {"kind": "rollouts", "seq_len": 48}, {"lora": {"rank": 2}}),
        "kto": (feedback(30), {"kind": "preference", "seq_len": 64}, {"max_new_tokens": 2}),
        "gspo": (problems(20), SAMPLED, {"max_new_tokens": 3, "kl": 0.1}),
        "next_event": (tunes(20), {"kind": "music", "model": t5, "seq_len": 128}, {"decoder": DECODER}),
    }[request.param]
    fresh.write("own.py", SCORERS)
    fresh.write("watched.py", WATCHED.format(objective=request.param))
    train = TRAIN | train | {"objective": "watched:Watched", "eval_every": 2}
    return fresh.job(records, holdout=0.2, train=train, **keys)


SAMPLED = {"kind": "rollouts", "seq_len": 64, "scorers": ["own:Letters"], "sample": {"group_size": 4}}
DECODER = {"width": 16, "layers": 1, "heads": 2, "dropout": 0}


def assert_alike(report, expected):
    for ours, theirs in zip(logged(report), logged(expected), strict=True):
        names = {"step", "loss", "grad_norm", "held_out/loss", "held_out/ndcg@10"} & theirs.keys()
        assert {n: ours[n] for n in names} == pytest.approx({n: theirs[n] for n in names}, rel=1e-3, abs=1e-5)
    ours, theirs = (load_file(f"{each['model']}/model.safetensors") for each in (report, expected))
    # AdamW takes a full step on a gradient that is only rounding.
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs]).abs().mean() < 1e-5


def assert_even(job, fraction):
    first, second = (json.loads((job.folder / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first["passes"] == second["passes"] != []
    assert [first["fraction"], second["fraction"]] == pytest.approx([fraction] * 2, abs=0.01)
    assert set(first["hosts"] + second["hosts"]) == {"127.0.0.1"}


@pytest.mark.parametrize(("parallel", "fraction"), [("ddp", 1), ("fsdp", 0.5)])
@pytest.mark.parametrize("job", ["next_token", "contrastive", "grpo", "kto", "gspo"], indirect=True)
def test_a_run_that_loses_one_of_two_ranks_and_resumes_on_one_matches_an_undisturbed_run(
    job, parallel, fraction
):
    job.write("kill", "")
    stopped = job.cli("run", *TWO, "--set", f"train.parallel={parallel}")
    assert (stopped.code, "A rank has died" in stopped.err) == (1, True), stopped.err
    assert stopped.err.count("step 3/5") == 1
    assert_even(job, fraction)
    resumed = job.cli("run", "--json")
    assert "Continuing after step 2" in resumed.err
    assert_alike(json.loads(resumed.out), uninterrupted(job))


@pytest.mark.parametrize("job", ["next_event"], indirect=True)
def test_two_nodes_finish_with_fsdp_what_one_rank_began(job, monkeypatch):
    from tests.training.runs import interrupt

    interrupt(job, monkeypatch, 3)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    nodes = [f"--set=train.{key}" for key in ("nodes=2", f"leader=127.0.0.1:{free_port()}", "parallel=fsdp")]
    with subprocess.Popen([sys.executable, "-m", "headrace", "join", job.file, "--node=1", *nodes]) as other:
        try:
            resumed = job.cli("run", "--json", *nodes)
        finally:
            other.kill()
    assert "Continuing after step 2" in resumed.err
    assert resumed.code == 0, resumed.err
    assert_alike(json.loads(resumed.out), uninterrupted(job))
    assert json.loads((job.folder / "rank-1.json").read_text())["fraction"] == pytest.approx(0.5, abs=0.01)


def test_two_ranks_train_a_queue_as_one_does(fresh, mongod, database):
    def run(name, *flags):
        write(other := mongod.client[database.name + name], quiz(6))
        source = {"path": f"{mongod.uri}/{other.name}", "round_size": 12}
        job = fresh.job(
            kind="rollouts", sources=[source], seq_len=48, shuffle=False, train=TRAIN | {"steps": None}
        )
        report = job.report("run", *flags)
        assert counts(other) == {1: 12}
        return report

    two, one = run("a", *TWO), run("b")
    assert two["steps"] == one["steps"] > 2
    assert sum(line["tokens"] for line in logged(two)) == sum(line["tokens"] for line in logged(one))


def test_a_fault_of_the_job_on_the_ranks_keeps_its_message_and_exit_code(fresh):
    job = fresh.job(sums(20), seq_len=96, train=TRAIN | {"lr": 1e30, "devices": 2, "clip": None})
    assert "Training diverged at step" in (message := job.refusal("run"))
    assert "data.jsonl:" in message


def test_fsdp_scores_replies_of_a_model_whose_probe_fails_inside_a_layer(fresh):
    tiny.save_model(fresh.folder / "model", "gemma2", tiny.small_tokenizer(), attn_logit_softcapping=1.0)
    job = fresh.job(
        sums(20),
        model="model",
        seq_len=96,
        holdout=0.3,
        scorers=["number"],
        train={"device": "cpu", "max_new_tokens": 3},
    )
    sharded = job.report("evaluate", "--model", fresh.folder / "model", *TWO, "--set", "train.parallel=fsdp")
    job.store = job.folder / "other"
    alone = job.report("evaluate", "--model", fresh.folder / "model")
    assert sharded["metrics"]["loss"] == pytest.approx(alone["metrics"]["loss"], rel=1e-5)
