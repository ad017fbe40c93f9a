"""`headrace deploy` on pools of containers. No container is started: Prefect's own worker renders the job."""

import asyncio
import uuid
import zipfile

import kubernetes_validate
import pytest
import yaml
from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate

from headrace.cli.pools import add_default_env, merge_variables
from tests.orchestration.support import KEEP_ALL, start
from tests.support import ROOT, sums

KUBERNETES = ROOT / "deployments/kubernetes/pools.yaml"


@pytest.fixture
def job(fresh, bucket, prefect):
    fresh.store, fresh.name = bucket, f"n{uuid.uuid4().hex[:8]}"
    return fresh.job(sums(3), name=fresh.name)


def deploy(job, pools):
    return job.cli("deploy", "--pools", job.write("pools.yaml", yaml.safe_dump(pools)))


def render_manifest(client, deployment, run):
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    async def configure():
        async with get_client() as async_client:
            template = client.read_work_pool(deployment.work_pool_name).base_job_template
            return await KubernetesWorkerJobConfiguration.from_template_and_values(
                template, deployment.job_variables, client=async_client
            )

    configuration = asyncio.run(configure())
    configuration.prepare_for_flow_run(run, deployment)
    manifest = configuration.job_manifest
    for key in ("parallelism", "completions"):  # Kubernetes ignores them where Prefect puts them
        del manifest["spec"]["template"]["spec"][key]
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    return manifest["spec"]["template"]["spec"]["containers"][0]


def test_the_kubernetes_pools_request_a_gpu_and_other_job_variables_are_kept(job, client):
    Secret(value="Qz0token").save("hub-token", overwrite=True)
    assert job.report("deploy", "--pools", KUBERNETES)["pools"]["gpu"] == "kubernetes-gpu"
    training = client.read_deployment_by_name(f"headrace-train/{job.name}")
    env = training.job_variables["env"] | {"THEIRS": "1", "OLD": "1"}
    theirs = training.job_variables | {"namespace": "ml", "env": env}
    client.update_deployment(training.id, DeploymentUpdate(job_variables=theirs, concurrency_limit=1))

    pools = yaml.safe_load(KUBERNETES.read_text())
    pools["gpu"] |= {"image": "ours:2", "env": {"HF_TOKEN": "${secret:hub-token}", "OLD": None}}
    assert "keeps these job variables: namespace, env.THEIRS." in deploy(job, pools).err
    pipeline, training = (
        client.read_deployment_by_name(f"headrace-{f}/{job.name}") for f in ("pipeline", "train")
    )
    assert ("Qz0" in repr(training), training.job_variables["namespace"]) == (False, "ml")
    assert training.global_concurrency_limit is None
    run = start(client, job.name)
    on_cpu, on_gpu = (render_manifest(client, each, run) for each in (pipeline, training))
    assert on_cpu["resources"]["limits"] == {"cpu": "4", "memory": str(16 << 30)}
    assert (on_gpu["image"], on_gpu["resources"]["requests"]["nvidia.com/gpu"]) == ("ours:2", "1")
    env = {each["name"]: each["value"] for each in on_gpu["env"]}
    assert (env["HF_TOKEN"], env["THEIRS"], "OLD" in env) == ("Qz0token", "1", False)


def test_deploying_again_replaces_the_schedule(fresh, client):
    found = []
    for schedule in ("0 2 29 2 *", "0 3 29 2 *", None):
        fresh.job(sums(1), name="moved", schedule=schedule).report("deploy", "--cpu-pool", "idle")
        schedules = client.read_deployment_by_name("headrace-pipeline/moved").schedules
        found.append([each.schedule.cron for each in schedules])
    assert found == [["0 2 29 2 *"], ["0 3 29 2 *"], []]


def test_an_environment_in_kubernetes_own_form_is_kept():
    theirs = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "a"}}}
    existing = add_default_env(
        {"env": [theirs, {"name": "OLD", "value": "1"}], "unset": None}, {"KEY": "", "A": "1"}
    )
    assert merge_variables(existing, {"env": {"OLD": None}}) == {
        "env": [theirs, {"name": "A", "value": "1"}],
        "unset": None,
    }


def test_a_docker_pool_gets_its_own_kind_of_resources(job, client):
    properties = {name: {} for name in ("env", "image", "mem_limit", "container_create_kwargs")}
    template = {
        "job_configuration": {name: f"{{{{ {name} }}}}" for name in properties},
        "variables": {"properties": properties},
    }
    client.create_work_pool(WorkPoolCreate(name=job.name, type="docker", base_job_template=template))
    pool = {"name": job.name, "image": "ours", "resources": {"cpu": "500m", "memory": "1Gi", "gpu": 2}}
    assert deploy(job, {"gpu": pool}).code == 0
    variables = client.read_deployment_by_name(f"headrace-train/{job.name}").job_variables
    options = variables["container_create_kwargs"]
    assert (variables["mem_limit"], options["nano_cpus"], options["device_requests"][0]["Count"]) == (
        str(1 << 30),
        5e8,
        2,
    )


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ({"type": "kubernetes"}, "has no image with Headrace"),
        ({"image": "ours"}, "It starts no container"),
        ({"resources": {"gpu": 1}}, "is a process pool"),
        ({"resources": {"gpus": 1}}, "pools.yaml:4: gpu.resources.gpus: unknown key. Did you mean 'gpu'?"),
        ({"variables": {"working_dirs": "/"}}, "Did you mean 'working_dir'?"),
        ({"env": {"AWS_SECRET_ACCESS_KEY": "abc"}}, "would show AWS_SECRET_ACCESS_KEY in plain text"),
        ({"env": {"HF_TOKEN": "${secret:nope}"}}, "has no Secret block named 'nope'"),
        ({"type": "ecs"}, "Create the pool first"),
    ],
)
def test_a_pool_that_cannot_work_is_refused_and_nothing_is_created(job, client, pool, message):
    result = deploy(job, {"gpu": pool | {"name": job.name}})
    assert (result.code, message in result.err) == (2, True), result.err
    assert job.name not in [each.name for each in (*client.read_work_pools(), *client.read_deployments())]


def test_containers_refuse_a_local_store_and_a_job_file_with_a_password(job):
    job.job(name=job.name, sources=["https://me:hunter2@127.0.0.1/a.jsonl"])
    assert "holds a secret, so it is not copied" in job.refusal("deploy", "--pools", KUBERNETES)
    assert job.report("deploy", "--cpu-pool", "idle")["files"] == {f"headrace-pipeline/{job.name}": []}
    job.store = job.folder / "local"
    assert "Give --store s3://" in job.refusal("deploy", "--pools", KUBERNETES)


def test_a_deployment_carries_what_the_job_names_and_says_what_it_leaves(fresh, client, monkeypatch):
    from headrace.job.carried import find_job_file
    from headrace.job.file import load_job

    monkeypatch.setattr("headrace.job.named_files.MAX_BYTES", 2000)
    monkeypatch.setenv("HEADRACE_CACHE", str(fresh.folder / "cache"))
    for name in ("small/a.jsonl", "small/.hidden", "credentials.json", ".env", "t.jinja", "served/old"):
        fresh.write(name, sums(1))
    fresh.write("large.jsonl", sums(40))
    fresh.write("labels.txt", "a")
    fresh.write("mine.py", KEEP_ALL + "LABELS = 'labels.txt'")
    keys = {
        "filters": ["mine:KeepAll"],
        "chat_template": "t.jinja",
        "export": [{"use": "copy", "path": "served"}],
    }
    result = fresh.job(name="carried", sources=["small", "large.jsonl"], **keys).cli(
        "deploy", "--cpu-pool", "idle"
    )
    assert ("large.jsonl. A deployment carries only" in result.err, "gets small as of now" in result.err) == (
        True,
        True,
    )
    (archive,) = fresh.store.glob("deployments/*.zip")
    assert zipfile.ZipFile(archive).namelist()[1:] == [
        "job.yaml",
        "labels.txt",
        "mine.py",
        "small/a.jsonl",
        "t.jinja",
    ]

    parameters = client.read_deployment_by_name("headrace-pipeline/carried").parameters
    arguments = parameters["job"], parameters["store"], parameters["files"]
    assert find_job_file(*arguments) == str(fresh.file)
    fresh.file.unlink()
    content = archive.read_bytes()
    archive.write_bytes(content + b"!")
    with pytest.raises(Exception, match="missing or damaged"):
        find_job_file(*arguments)
    archive.write_bytes(content)
    assert load_job(find_job_file(*arguments)).origin == str(fresh.folder)
