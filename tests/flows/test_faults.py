import subprocess
import sys

from headrace.manifest import read_manifest
from tests.support import ROOT
from tests.training.runs import during_step, interrupt, job_for, uninterrupted, weights


def test_a_kill_of_the_flow_a_worker_or_the_trainer_changes_nothing(prefect):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.faults", "3", prefect], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[:3]] == ["flow", "worker", "trainer"]


# The system refuses writes past a size, as it does on a full disk.
WITH_LIMITS = """
import resource, sys
from headrace.cli.main import main
for limit in (3000, 40000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    print(main(sys.argv[1:]), flush=True)
"""


def test_a_full_disk_is_a_clear_error_in_preparation_and_in_a_checkpoint(fresh):
    job = job_for(fresh)
    job.prepare("--set", "seq_len=64", "--set", "only_last=true")  # stores the tokenizer
    command = [sys.executable, "-B", "-c", WITH_LIMITS, *job.arguments("run", "--direct", "--workers", 1)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (
        done.stdout.split(),
        done.stderr.count("Cannot write to the store"),
        "Traceback" in done.stderr,
    ) == (["1", "1"], 2, False)
    assert (
        done.stderr.index("Cannot write") < done.stderr.index("step 2/7") < done.stderr.rindex("Cannot write")
    )
    assert weights(job.report("run")) == weights(uninterrupted(job))


def test_a_flipped_byte_in_a_shard_is_never_trained_on(fresh, monkeypatch):
    job = job_for(fresh)
    interrupt(job, monkeypatch, 3)
    store, manifest = read_manifest(job.manifest())
    shard = store.path(manifest.sources[0].shards[0].shard)
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    stopped, again = job.cli("run"), job.cli("run")
    assert (stopped.code, "was corrupt" in stopped.err, "step 3/7" in stopped.err) == (1, True, False)
    assert "Continuing after step 2" in again.err
    assert weights(job.report("run")) == weights(uninterrupted(job))


def test_on_one_store_a_second_run_of_the_job_is_refused_and_another_job_goes_ahead(fresh, monkeypatch):
    job, others = job_for(fresh), []
    whole = uninterrupted(job)
    command = [
        sys.executable,
        "-m",
        "headrace",
        *job.arguments("run", "--direct", "--workers", 1, "--set", "seed=1"),
    ]

    def run_others():
        others.extend(
            subprocess.run([*command, *more], capture_output=True, text=True)
            for more in ([], ["--set", "name=b"])
        )

    during_step(monkeypatch, 3, run_others)
    assert weights(job.report("run")) == weights(whole)
    assert [each.returncode for each in others] == [1, 0]
    assert "Another run of the job 'job'" in others[0].stderr
