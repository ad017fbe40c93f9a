"""The work pools of `headrace deploy`: the file that describes them, and the job variables that it gives."""

import re
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import yaml
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt

from headrace.errors import JobError
from headrace.job.file import read_yaml
from headrace.settings.base import SettingError, Settings, check_keys, parse_settings, suggest
from headrace.settings.secrets import read_secret
from headrace.settings.sizes import Size
from headrace.strings.references import REFERENCE
from headrace.strings.urls import holds_secret

_DESCRIPTIONS = {
    "cpu": "Downloads and prepares data for Headrace.",
    "gpu": "Trains, scores and exports models for Headrace.",
}
_SECRET = re.compile(r"\$\{secret:([\w-]+)}")
_DOCKER_SHARED_MEMORY = "8g"


def _parse_cores(value: object) -> object:
    """Accept Kubernetes' thousandths, as in `500m`."""
    return (
        int(value[:-1]) / 1000
        if isinstance(value, str) and value[:-1].isdecimal() and value[-1] == "m"
        else value
    )


def _check_env(env: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in env.items():
        is_exposed = REFERENCE.search(value or "") or holds_secret({name.removesuffix("_ACCESS_KEY"): value})
        if is_exposed and not _SECRET.fullmatch(value or ""):
            raise ValueError(f"Prefect would show {name} in plain text. Write it as ${{secret:NAME}} alone.")
    return env


def _refuse_env(variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if "env" in variables:
        raise ValueError("write `env` beside `variables`.")
    return variables


class Resources(Settings):
    """What each run on a pool gets."""

    cpu: Annotated[PositiveFloat, BeforeValidator(_parse_cores)] | None = None
    memory: Size | None = None
    gpu: PositiveInt | None = None


class Pool(Settings):
    """One entry of the file. docs/how-to/run-in-containers.md describes the keys."""

    name: Annotated[str, Field(pattern=r"^[^/%&><]+$")] | None = None
    type: str | None = None
    image: str | None = None
    resources: Resources = Field(default_factory=Resources)
    env: Annotated[dict[str, str | None], AfterValidator(_check_env)] = Field(default_factory=dict)
    variables: Annotated[dict[str, JsonValue], AfterValidator(_refuse_env)] = Field(default_factory=dict)


class _PoolsFile(Settings):
    cpu: Pool = Field(default_factory=Pool)
    gpu: Pool = Field(default_factory=Pool)


def load_pools(file: str | None, names: Mapping[str, str | None]) -> dict[str, Pool]:
    """Return the pools `cpu` and `gpu`, each with a name. `names` overrules those of the file."""
    path = Path(file or str(files("headrace") / "deployments" / "pools.yaml"))
    values, locate = read_yaml(path, "pools file", "cpu and gpu")
    try:
        check_keys(values, [_PoolsFile], ())
        parsed = parse_settings(_PoolsFile, values, ())
    except SettingError as error:
        raise JobError(f"{locate(error.key)}: {error}") from None
    return {role: pool.model_copy(update={"name": names[role] or pool.name or role}) for role, pool in parsed}


def find_work_pool(client: SyncPrefectClient, role: str, pool: Pool) -> WorkPool | WorkPoolCreate:
    """Return the server's pool of that name, or else the request that would create it."""
    try:
        existing = client.read_work_pool(str(pool.name))
    except ObjectNotFound:
        pool_type = pool.type or "process"
        template = _load_base_job_template(pool_type, str(pool.name))
        return WorkPoolCreate(
            name=str(pool.name), type=pool_type, description=_DESCRIPTIONS[role], base_job_template=template
        )
    if pool.type not in (None, existing.type):
        raise JobError(
            f"The pool '{pool.name}' exists as a {existing.type} pool. Give the new one another name."
        )
    return existing


def build_variables(pool: Pool, work_pool: WorkPool | WorkPoolCreate) -> dict[str, Any]:
    """Return the job variables for a pool. Raise `JobError` for one that its template would ignore."""
    variables = ({"image": pool.image} if pool.image else {}) | _map_resources(pool, work_pool.type)
    variables |= {
        **pool.variables,
        "env": {name: _to_placeholder(name, value) for name, value in pool.env.items()},
    }
    known = work_pool.base_job_template.get("variables", {}).get("properties", {})
    for name in (name for name, value in variables.items() if name not in known and value):
        hint = "Add it to the pool's base job template, or let `deploy` create a pool."
        if work_pool.type == "process":
            hint = (
                "It starts no container: set `type: kubernetes`." if name == "image" else suggest(name, known)
            )
        raise JobError(f"The {work_pool.type} pool '{pool.name}' has no job variable `{name}`. {hint}")
    return variables


def merge_variables(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return job variables with these changes, which are merged into mappings. A None removes a key."""
    merged = dict(base)
    for name, value in changes.items():
        if value is None:
            merged.pop(name, None)
        elif name == "env" and isinstance(merged.get(name), list):  # Kubernetes' form, which has `valueFrom`
            kept = [entry for entry in merged[name] if entry.get("name") not in value]
            merged[name] = kept + [
                {"name": key, "value": text} for key, text in value.items() if text is not None
            ]
        elif isinstance(value, dict):
            merged[name] = merge_variables(merged[name] if isinstance(merged.get(name), dict) else {}, value)
        else:
            merged[name] = value
    return merged


def list_env_names(variables: Mapping[str, Any]) -> list[str]:
    """Return the names in the job variable `env`, which is a mapping or, in Kubernetes' form, a list."""
    env = variables.get("env") or {}
    return [str(entry.get("name")) for entry in env] if isinstance(env, list) else list(env)


def add_default_env(variables: Mapping[str, Any], defaults: Mapping[str, str]) -> dict[str, Any]:
    """Return job variables with those of the environment variables that they do not set yet."""
    names = list_env_names(variables)
    return merge_variables(
        variables, {"env": {name: text for name, text in defaults.items() if name not in names}}
    )


def _to_placeholder(name: str, value: str | None) -> str | None:
    """Turn `${secret:BLOCK}` into the placeholder that a worker fills in, if the server has that block."""
    if not (match := _SECRET.fullmatch(value or "")):
        return value
    read_secret(f"secret://{match[1]}", f"env: {name}")
    return f"{{{{ prefect.blocks.secret.{match[1]} }}}}"


def _map_resources(pool: Pool, pool_type: str) -> dict[str, Any]:
    cpu, memory, gpu = pool.resources.cpu, pool.resources.memory, pool.resources.gpu
    if pool_type == "kubernetes":
        # With a limit, Headrace starts a process for each of the pod's cores, and not for each of the node's.
        amounts = {"cpu_request": cpu, "cpu_limit": cpu, "memory_request": memory, "memory_limit": memory}
        return {
            name: str(value).removesuffix(".0")
            for name, value in (amounts | {"gpu_limit": gpu}).items()
            if value
        }
    if pool_type == "docker":
        options = {
            "nano_cpus": cpu and round(cpu * 1e9),
            "device_requests": gpu and [{"Driver": "nvidia", "Count": gpu, "Capabilities": [["gpu"]]}],
            "shm_size": gpu and _DOCKER_SHARED_MEMORY,
        }
        variables = {"mem_limit": memory and str(memory), "container_create_kwargs": (cpu or gpu) and options}
        return merge_variables({}, variables)  # without what is not asked for
    if cpu or memory or gpu:
        raise JobError(
            f"`resources` works on kubernetes and docker pools, and '{pool.name}' is a {pool_type} pool. "
            "Give its own job variables under `variables`."
        )
    return {}


def _load_base_job_template(pool_type: str, name: str) -> Any:
    if pool_type == "process":
        return ProcessWorker.get_default_base_job_template()
    if pool_type == "kubernetes":
        return yaml.safe_load(
            (files("headrace") / "deployments/kubernetes/base-job-template.yaml").read_text()
        )
    raise JobError(f"Create the pool first, with `prefect work-pool create {name} --type {pool_type}`.")
