"""A pool on a Ray cluster. Calls go to the nodes in groups, and each node has its own `mpire` pool."""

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

GroupResult = tuple[list[Any] | HeadraceError, list[worker_logs.LogLine]]
"""The results of a group of calls, or the error that ended it, and the lines that it logged."""

log = logging.getLogger(__name__)

_GROUPS_PER_NODE = 4
_MAX_RETRIES = 5


class RayCluster(Pool):
    """A `Pool` that runs its calls on a Ray cluster, which it connects to on first use.

    Ray runs a group again if its worker or node dies. `workers` limits the processes on each node.
    """

    def __init__(self, address: str, workers: int | None, store: Store) -> None:
        super().__init__(workers or 0)
        self._address, self._store, self._owns_connection = address, store, False

    def map(
        self, function: Callable[..., T], arguments: Arguments, label: str = "", *, runs_model: bool = False
    ) -> Iterator[T]:
        """Yield the results in order, as `Pool.map` does. `label` names the groups in Ray and Prefect.

        A group reserves a whole node, or one GPU if it runs a model. Each node gets several groups, so that a
        slow one does not hold up the rest, but a group has enough calls to keep the node's cores busy.
        """
        if not arguments:
            return
        nodes = self._nodes()
        cores = min(int(node["Resources"]["CPU"]) for node in nodes)
        cores = min(self.workers or cores, cores)
        options = {"num_cpus": cores, "max_retries": _MAX_RETRIES}
        if runs_model and any(node["Resources"].get("GPU") for node in nodes):
            options |= {"num_cpus": 1, "num_gpus": 1}
        size = -(-len(arguments) // (_GROUPS_PER_NODE * len(nodes)))
        if not runs_model:
            size = max(size, min(cores, -(-len(arguments) // len(nodes))))
        groups = [arguments[start : start + size] for start in range(0, len(arguments), size)]
        try:
            getters = [
                self._submit(
                    f"{label} {number}/{len(groups)}",
                    (self._store, function, group, 1 if runs_model else cores),
                    options,
                )
                for number, group in enumerate(groups, 1)
            ]
            for get in getters:
                results, lines = get()
                worker_logs.replay_logs(lines)
                if isinstance(results, HeadraceError):
                    raise results
                yield from results
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnect, if this pool made the connection. That also ends the groups that are still running."""
        if self._owns_connection:
            _import_ray().shutdown()
            self._owns_connection = False

    def _submit(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Callable[[], GroupResult]:
        """Start `run_group` on the cluster, and return a function that waits for its result."""
        ray = _import_ray()
        reference = ray.remote(run_group).options(name=name, **options).remote(*arguments)
        return lambda: ray.get(reference)

    def _nodes(self) -> list[dict[str, Any]]:
        """Connect if need be, and return the live nodes that have a CPU."""
        ray = _import_ray()
        if not ray.is_initialized():
            try:
                ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise HeadraceError(f"ray: no cluster answers at {self._address}: {error}") from None
            self._owns_connection = True
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        if not nodes:
            raise HeadraceError(f"ray: the cluster at {self._address} has no node with a CPU.")
        return nodes


def run_group(
    store: Store, function: Callable[..., Any], arguments: Sequence[Any], workers: int
) -> GroupResult:
    """Run a group of calls in this Ray node's pool, and return the results with the captured logs."""
    results: list[Any] | HeadraceError
    with worker_logs.capture_logs() as lines:
        try:
            if not (store.root / "objects").is_dir():
                raise JobError(
                    f"ray: the node {os.uname().nodename} does not see the store {store.root}. "
                    "Use an object store, or a folder that all nodes mount at one path."
                )
            results = list(_node_pool(workers).map(function, arguments))
        except HeadraceError as error:
            results = error  # Ray would wrap a raised error in a class of its own
    return results, lines


@cache
def _node_pool(workers: int) -> Pool:
    """Return the pool of this Ray worker, which is reused for as long as the worker lives."""
    return Pool(workers)


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise JobError("ray: Ray is not installed. Install Headrace with its `ray` extra.") from None
    return ray
