"""The pool as a Ray cluster: groups of calls fan out over the nodes, each of which has an `mpire` pool."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from headrace.errors import HeadraceError, JobError
from headrace.parallel import worker_logs
from headrace.parallel.pool import Arguments, Pool
from headrace.store import Store

T = TypeVar("T")

Outcome = tuple[list[Any] | HeadraceError, list[worker_logs.Line]]

log = logging.getLogger(__name__)

_GROUPS_PER_NODE = 4
_RERUNS = 5


class RayCluster(Pool):
    """Connects on first use. Ray runs a group again if its worker or node dies."""

    def __init__(self, address: str, workers: int | None, store: Store) -> None:
        super().__init__(workers or 0)
        self._address, self._store, self._owned = address, store, False

    def map(
        self, function: Callable[..., T], arguments: Arguments, label: str = "", *, model: bool = False
    ) -> Iterator[T]:
        if not arguments:
            return
        nodes = self._nodes()
        cores = min(int(node["Resources"]["CPU"]) for node in nodes)
        cores = min(self.workers or cores, cores)
        options = {"num_cpus": cores, "max_retries": _RERUNS}
        if model and any(node["Resources"].get("GPU") for node in nodes):
            options |= {"num_cpus": 1, "num_gpus": 1}
        size = -(-len(arguments) // (_GROUPS_PER_NODE * len(nodes)))
        size = size if model else max(size, min(cores, -(-len(arguments) // len(nodes))))
        groups = [arguments[start : start + size] for start in range(0, len(arguments), size)]
        try:
            waiting = [
                self._submit(
                    f"{label} {number}/{len(groups)}",
                    (self._store, function, group, 1 if model else cores),
                    options,
                )
                for number, group in enumerate(groups, 1)
            ]
            for wait in waiting:
                results, lines = wait()
                worker_logs.replay_logs(lines)
                if isinstance(results, HeadraceError):
                    raise results
                yield from results
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """This also ends the groups that are still running."""
        if self._owned:
            _ray().shutdown()
            self._owned = False

    def _submit(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Callable[[], Outcome]:
        """Starts `run_group`, and returns what waits for it."""
        ray = _ray()
        reference = ray.remote(run_group).options(name=name, **options).remote(*arguments)
        return lambda: ray.get(reference)

    def _nodes(self) -> list[dict[str, Any]]:
        ray = _ray()
        if not ray.is_initialized():
            try:
                ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise HeadraceError(f"ray: no cluster answers at {self._address}: {error}") from None
            self._owned = True
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        if not nodes:
            raise HeadraceError(f"ray: the cluster at {self._address} has no node with a CPU.")
        return nodes


def run_group(store: Store, function: Callable[..., Any], arguments: Sequence[Any], workers: int) -> Outcome:
    """On a node."""
    results: list[Any] | HeadraceError
    with worker_logs.capture_logs() as lines:
        try:
            if not (store.root / "objects").is_dir():
                raise JobError(
                    f"ray: the node {os.uname().nodename} does not see the store {store.root}. "
                    "Use an object store, or a folder that all nodes mount at one path."
                )
            results = list(_pool(workers).map(function, arguments))
        except HeadraceError as error:
            results = error  # as a value, it keeps its class
    return results, lines


@cache
def _pool(workers: int) -> Pool:
    """It lasts as long as Ray's worker does."""
    return Pool(workers)


def _ray() -> Any:
    try:
        import ray
    except ImportError:
        raise JobError("ray: Ray is not installed. Install Headrace with its `ray` extra.") from None
    return ray
