"""`executor=dask`. Blocks and merge order equal the local engine's, so results are identical."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, cast
from uuid import uuid4

import numpy as np

from fedexp.backends.tensorflow.tensor_conversion import to_shared_tensor
from fedexp.compiler.stages import StagePlan
from fedexp.core.client_store import BatchPlanner, ClientStore
from fedexp.core.errors import ComputationError, UsageError
from fedexp.core.ir.program import Program
from fedexp.core.types.definitions import SequenceType
from fedexp.core.types.values import Array, Leaves
from fedexp.runtime.engine.engine import Engine
from fedexp.runtime.engine.execution.stage_runner import StageInvocation, StageRunner
from fedexp.runtime.engine.execution.worker_pool import WorkerPool
from fedexp.runtime.topology import split_in_half

if find_spec("distributed") is None:
    raise UsageError("executor=dask requires the extra `dask`: pip install distributed")

from fedexp.runtime.cluster import worker_tasks
from fedexp.runtime.cluster.connection import ClusterConnection, WorkerLostError
from fedexp.runtime.cluster.task_serialization import (
    TaskCall,
    serialize_program,
    serialize_store,
)
from fedexp.runtime.cluster.worker_tasks import BlockTask, PartialResult, TaskContext, to_arrays

MAX_ATTEMPTS = 10
_TASKS_PER_THREAD = 2  # so that an idle worker can steal tasks from a slow one
_FULL_BATCH_ROW_COST = 3  # the cost of a full batch's rows, relative to a batch's fixed cost


class ClusterEngine(Engine):
    """An engine whose blocks run on Dask workers. The server's steps run in this process.

    It connects when a stage first has work for the clients.

    Args:
        stores: The client stores that computations may read. Each worker gets a copy.
        address: The address of a running scheduler.
        cluster: The `_target_` and the arguments of a cluster class to start. If neither this nor
            `address` is set, a local cluster starts on loopback.
        workers: The number of workers to start, or to wait for.
        timeout: The seconds without progress after which a worker counts as unresponsive.
        threads: TensorFlow's threads for each kernel, on the workers.
        lowering: As for `Engine`.
    """

    def __init__(
        self,
        stores: Sequence[ClientStore] = (),
        address: str | None = None,
        cluster: Mapping[str, Any] | None = None,
        workers: int | None = None,
        timeout: float = 120,
        threads: int = 1,
        lowering: str = "auto",
    ) -> None:
        if address and cluster:
            raise UsageError("Set either executor.address or executor.cluster, but not both.")
        if cluster and "_target_" not in cluster:
            raise UsageError("executor.cluster needs a _target_, such as distributed.SSHCluster.")
        super().__init__(stores=stores, lowering=lowering)
        self._connection_arguments = address, cluster or {}, workers, timeout
        self._thread_count, self._engine_id = threads, uuid4().hex
        self._programs: list[Program] = []
        # For each worker, the program indices and store fingerprints that it has received.
        self._uploaded_keys: dict[str, set[str | int]] = {}

    @cached_property
    def connection(self) -> ClusterConnection:
        return ClusterConnection(*self._connection_arguments)

    def close(self) -> None:
        """Frees this engine's data on the workers, and stops a cluster that it has started."""
        if connection := vars(self).get("connection"):
            with suppress(ComputationError, WorkerLostError):
                if self._uploaded_keys and connection.client.status == "running":
                    workers = [x for x in connection.wait_for_workers() if x in self._uploaded_keys]
                    self._run_on_workers(workers, worker_tasks.release_engine_data)
            connection.close()
            del self.connection
        self._uploaded_keys.clear()
        super().close()

    def run_remote_blocks(
        self, runner: "_RemoteStageRunner", invocation: StageInvocation
    ) -> PartialResult:
        """Runs `invocation` on the workers, and retries it if one is lost.

        Tasks have no side effects, so a retry counts no client twice.
        """
        for _ in range(MAX_ATTEMPTS):
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    return self._attempt_invocation(runner, invocation)
            except worker_tasks.WorkerNotReadyError as error:
                self._uploaded_keys.pop(error.args[0], None)
            except WorkerLostError:
                pass
        raise ComputationError(f"Dask's workers failed {MAX_ATTEMPTS} times in one round.")

    def _create_runners(self, program: Program, plan: StagePlan) -> list[StageRunner]:
        program_index = len(self._programs)
        self._programs.append(program)
        return [
            _RemoteStageRunner(self, program_index, index, stage, self._stores, self._lowering)
            for index, stage in enumerate(plan.stages)
        ]

    def _attempt_invocation(
        self, runner: "_RemoteStageRunner", invocation: StageInvocation
    ) -> PartialResult:
        connection, values, planners = self.connection, invocation.values, invocation.planners
        workers = connection.wait_for_workers()
        self._upload_program(runner.program_index, list(workers))
        context = TaskContext(
            engine_id=self._engine_id,
            program_index=runner.program_index,
            stage_index=runner.stage_index,
            lowering=str(invocation.lowering),
            chunk_sizes=runner.get_chunk_sizes(invocation.lowering),
            inputs=[None if x.varies else to_arrays([values[x]])[0] for x in runner.inputs],
            fixed=to_arrays(invocation.fixed),
        )
        futures = [connection.submit_task(workers, worker_tasks.share_context, context)]
        (blocks,) = invocation.blocks.values()
        assignments = _assign_workers(blocks, planners, workers)
        thread_count = sum(info["nthreads"] for info in workers.values())
        max_blocks_per_task = -(-len(blocks) // (_TASKS_PER_THREAD * thread_count))

        def create_block_task(block: Array) -> BlockTask:
            inputs = [values[leaf][block] for leaf in runner.inputs if leaf.varies]
            return BlockTask(len(block), inputs, [p.build_schedule(block) for p in planners])

        def submit_subtree(indices: range) -> Any:
            worker = assignments[indices[-1]]
            if len(indices) <= max_blocks_per_task and assignments[indices[0]] == worker:
                block_tasks = [create_block_task(blocks[index]) for index in indices]
                call: TaskCall = worker_tasks.run_blocks, futures[0], block_tasks
            else:
                halves = map(submit_subtree, split_in_half(indices))
                call = worker_tasks.merge_results, futures[0], *halves
            futures.append(connection.submit_task([worker], *call, allow_other_workers=True))
            return futures[-1]

        try:
            submit_subtree(range(len(blocks)))
            (result,) = connection.gather_results(futures[-1:], futures, workers)
        finally:  # the recursive closure is a reference cycle, which would keep the futures alive
            futures.clear()
        return cast(PartialResult, result)

    def _upload_program(self, index: int, workers: list[str]) -> None:
        """Uploads the program last, so that a worker never runs it on a partial store."""
        program = self._programs[index]
        for read in (op for op in program.operations if "store" in op.attributes):
            store = self._stores.get_store(read)
            self._upload_once(store.fingerprint, partial(serialize_store, store), workers)
        self._upload_once(
            index, lambda: [serialize_program(program, index, self._thread_count)], workers
        )

    def _upload_once(
        self, key: str | int, create_calls: Callable[[], Iterable[TaskCall]], workers: list[str]
    ) -> None:
        """Runs the calls on each of `workers` that has not yet received `key`."""
        recipients = [x for x in workers if key not in self._uploaded_keys.setdefault(x, set())]
        for task, *arguments in create_calls() if recipients else ():
            self._run_on_workers(recipients, task, *arguments)
        for worker in recipients:
            self._uploaded_keys[worker].add(key)

    def _run_on_workers(
        self, workers: list[str], task: Callable[..., Any], *arguments: Any
    ) -> None:
        submit_task = self.connection.submit_task
        futures = [submit_task([worker], task, self._engine_id, *arguments) for worker in workers]
        self.connection.gather_results(futures, [], workers)


class _RemoteStageRunner(StageRunner):
    def __init__(
        self, engine: ClusterEngine, program_index: int, stage_index: int, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._engine, self.program_index, self.stage_index = engine, program_index, stage_index

    def run_blocks(self, invocation: StageInvocation, pool: WorkerPool) -> Leaves:
        types = [leaf.type for leaf in (*self.inputs, *self.stage.retained)]
        types += [a.reducer.state_type for a in self.stage.aggregations]
        if any(type_.contains(SequenceType) for type_ in types):  # a handle is process-local
            return super().run_blocks(invocation, pool)
        result = self._engine.run_remote_blocks(self, invocation)
        (blocks,) = invocation.blocks.values()
        for block, arrays in zip(blocks, result.retained, strict=True):
            for column, array in zip(invocation.retained, arrays, strict=True):
                column[block] = array
        upload_bytes, download_bytes = result.transfer_bytes.tolist()
        invocation.traffic.add_bytes(0, up=upload_bytes, down=download_bytes)
        return list(map(to_shared_tensor, result.state))


def _assign_workers(
    blocks: Sequence[Array], planners: Sequence[BatchPlanner], workers: Mapping[str, Any]
) -> list[str]:
    """Returns a worker for each block. Each gets consecutive blocks, so most merges are local."""
    read_costs = [
        p.batch_counts + _FULL_BATCH_ROW_COST * p.row_counts / p.batch_size for p in planners
    ]
    costs = np.array([len(b) + sum(cost[b].sum() for cost in read_costs) for b in blocks], float)
    slots = [address for address, info in workers.items() for _ in range(info["nthreads"])]
    midpoints = (np.cumsum(costs) - costs / 2) / costs.sum()
    return [slots[int(midpoint * len(slots))] for midpoint in midpoints]
