"""The connection to a Dask cluster: task submission, and detection of failed workers."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

import dask
import distributed

from fedexp.core.errors import ComputationError, UsageError
from fedexp.core.resource_limits import count_usable_cores

_POLL_SECONDS = 0.5
# Dask's monitoring would use a tenth of the cores that a local cluster shares with its workers.
_REDUCED_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.scheduler.active-memory-manager.start": False,
}
_SCHEDULER_LOST_MESSAGE = (
    "The connection to Dask's scheduler was lost. Restart it, and continue with: fedexp resume RUN"
)


class WorkerLostError(Exception):
    """A worker has exited or is unresponsive, so the tasks must be submitted again."""


class ClusterConnection:
    """A Dask client for the scheduler at `address`, or for a cluster that it starts."""

    def __init__(
        self,
        address: str | None,
        cluster: Mapping[str, Any],
        worker_count: int | None,
        timeout: float,
    ) -> None:
        self._timeout, self._stack = timeout, ExitStack()
        self._unresponsive: set[str] = set()
        is_local = not (address or cluster)
        try:
            self._stack.enter_context(dask.config.set(_REDUCED_MONITORING if is_local else {}))
            target = address or self._stack.enter_context(_start_cluster(cluster, worker_count))
            self.client = self._stack.enter_context(
                distributed.Client(target, set_as_default=False, direct_to_workers=is_local)
            )
            self.client.wait_for_workers(worker_count or 1, timeout)
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            self.close()
            raise UsageError(f"executor=dask has no workers: {error or 'it timed out'}.") from error

    def wait_for_workers(self) -> dict[str, Any]:
        """Returns the scheduler's information on each responsive worker, once there is one."""
        deadline = time.monotonic() + self._timeout
        while not (workers := self._get_responsive_workers()):
            if time.monotonic() > deadline:
                raise ComputationError(
                    f"No Dask worker responded within executor.timeout={self._timeout}. If a block "
                    "is only slow, increase it. Then continue with: fedexp resume RUN"
                )
            time.sleep(_POLL_SECONDS)
        return workers

    def submit_task(
        self,
        workers: Collection[str],
        task: Callable[..., Any],
        *arguments: Any,
        allow_other_workers: bool = False,
    ) -> Any:
        """Submits `task(*arguments)` to one of `workers`, and returns its future.

        `allow_other_workers` is ignored while any worker is unresponsive.
        """
        is_movable = allow_other_workers and not self._unresponsive
        with self._translate_errors():
            return self.client.submit(
                task, *arguments, workers=list(workers), allow_other_workers=is_movable, pure=False
            )

    def gather_results(
        self, futures: Sequence[Any], dependencies: Sequence[Any], workers: Collection[str]
    ) -> Any:
        """Waits for `futures`, and returns their results.

        Args:
            futures: The futures to wait for.
            dependencies: The futures whose completion also resets the timeout. If there are any,
                the tasks are movable, and Dask reruns those of a worker that has exited.
            workers: The workers to which the tasks were submitted.

        Raises:
            WorkerLostError: If no task completes within the timeout, or a required worker exits.
        """
        all_futures, is_movable = [*futures, *dependencies], dependencies and not self._unresponsive
        completed_count, progress_time = -1, time.monotonic()
        with self._translate_errors():
            while not all(future.done() for future in futures):
                with suppress(TimeoutError), self.client.as_current():
                    distributed.wait(futures, _POLL_SECONDS)
                    break
                if (count := sum(future.done() for future in all_futures)) != completed_count:
                    completed_count, progress_time = count, time.monotonic()
                remaining = {
                    k: v for k, v in self._get_responsive_workers().items() if k in workers
                }
                lacks_worker = not remaining or (not is_movable and len(remaining) < len(workers))
                is_stalled = time.monotonic() - progress_time > self._timeout
                if is_stalled:
                    self._unresponsive.update(_find_unresponsive_workers(remaining, self._timeout))
                if is_stalled or lacks_worker:
                    self.client.cancel(all_futures)
                    raise WorkerLostError
            return [future.result(self._timeout) for future in futures]

    def close(self) -> None:
        with suppress(OSError, RuntimeError):
            self._stack.close()

    def _get_responsive_workers(self) -> dict[str, Any]:
        with self._translate_errors():
            try:
                workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
            except OSError as error:  # Dask raises it after its reconnection attempts fail
                raise ComputationError(_SCHEDULER_LOST_MESSAGE) from error
        self._unresponsive &= workers.keys()
        return {name: info for name, info in workers.items() if name not in self._unresponsive}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raises Dask's errors as `WorkerLostError` if a retry may succeed, or else as fatal."""
        if self.client.status != "running":
            raise ComputationError(_SCHEDULER_LOST_MESSAGE)
        try:
            yield
        except TimeoutError as error:  # the worker that holds a result is unresponsive
            raise WorkerLostError from error
        except distributed.KilledWorker as error:
            raise ComputationError(f"A block crashes the workers that run it: {error}") from error
        except (
            distributed.CancelledError,
            distributed.comm.CommClosedError,
            ConnectionError,
        ) as error:
            raise ComputationError(_SCHEDULER_LOST_MESSAGE) from error


def _find_unresponsive_workers(workers: Mapping[str, Any], timeout: float) -> list[str]:
    """Returns the `workers` with a stale heartbeat, or else those in a task, or else all."""
    latest_heartbeat = max((info["last_seen"] for info in workers.values()), default=0)
    stale = [k for k, info in workers.items() if latest_heartbeat - info["last_seen"] > timeout / 2]
    counts = {name: info["metrics"].get("task_counts", {}) for name, info in workers.items()}
    return stale or [name for name in workers if counts[name].get("executing")] or list(workers)


def _start_cluster(settings: Mapping[str, Any], worker_count: int | None) -> Any:
    if not settings:
        return distributed.LocalCluster(
            n_workers=worker_count or count_usable_cores(),
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,  # the limit would count the memory-mapped store
            silence_logs=logging.ERROR,
        )
    arguments = dict(settings)
    try:
        cluster_class = resolve_name(":".join(arguments.pop("_target_").rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot import executor.cluster._target_={settings['_target_']}: {error}."
        ) from error
    cluster = cluster_class(**arguments)
    if worker_count:
        cluster.scale(worker_count)
    return cluster
