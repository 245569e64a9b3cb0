"""The tasks that run on a Dask worker.

Modules that import TensorFlow are imported inside the tasks, because `pin` must run first.
"""

import tempfile
import threading
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from distributed import get_worker

from fedexp.core.client_store import BatchSchedule
from fedexp.core.types.values import Array, Leaves
from fedexp.runtime.machine import pin
from fedexp.runtime.topology import merge_pairwise

ColumnKey = tuple[str, int]  # a store's fingerprint, and the index of a column

# By engine ID: the stage runners of each program index, and the uploaded columns.
_runners: dict[str, dict[int, list[Any]]] = {}
_columns: dict[str, dict[ColumnKey, Array]] = {}
_lock = threading.Lock()


class WorkerNotReadyError(Exception):
    """The worker at the address in `args[0]` is new or restarted, and lacks the program or data."""


# These are attrs classes because Dask would traverse a named tuple or a dataclass for futures.
@attrs.frozen
class TaskContext:
    """What all blocks of a `StageInvocation` share. `inputs` has `None` where a leaf varies."""

    engine_id: str
    program_index: int
    stage_index: int
    lowering: str
    chunk_sizes: tuple[int, ...]
    inputs: list[Array | None]
    fixed: list[Array]


@attrs.frozen
class BlockTask:
    """The arguments of one block. `inputs` has a column for each leaf that varies."""

    client_count: int
    inputs: list[Array]
    schedules: list[BatchSchedule]


@attrs.frozen
class PartialResult:
    """The result of consecutive blocks."""

    state: list[Array]  # merged
    retained: list[list[Array]]  # for each block
    transfer_bytes: Array  # uploaded, and downloaded


def receive_program(engine_id: str, index: int, content: bytes, thread_count: int) -> None:
    """Starts TensorFlow, and creates the stage runners of the saved program in `content`."""
    with _lock:
        pin(thread_count)
    from fedexp.backends.tensorflow.serialization import load
    from fedexp.compiler.stages import compile_program
    from fedexp.runtime.engine.execution.bound_stores import BoundStores
    from fedexp.runtime.engine.execution.stage_runner import StageRunner

    with tempfile.TemporaryDirectory(dir=get_worker().local_directory) as directory:
        Path(directory, "program").write_bytes(content)
        stages = compile_program(load(Path(directory, "program")).program).stages
    runners = [StageRunner(stage, BoundStores(()), None) for stage in stages]
    _runners.setdefault(engine_id, {})[index] = runners


def receive_rows(engine_id: str, key: ColumnKey, row_count: int, start: int, rows: Array) -> None:
    """Writes `rows` at index `start` of a column, which is a memory-mapped temporary file."""
    with _lock:
        columns = _columns.setdefault(engine_id, {})
        if key not in columns:
            with tempfile.TemporaryFile(dir=get_worker().local_directory) as file:
                columns[key] = np.memmap(file, rows.dtype, "w+", shape=(row_count, *rows.shape[1:]))
    columns[key][start : start + len(rows)] = rows


def release_engine_data(engine_id: str) -> None:
    _runners.pop(engine_id, None)
    _columns.pop(engine_id, None)


def share_context(context: TaskContext) -> TaskContext:
    """Returns `context`. Dask sends a task's result to each worker once, and can recompute it."""
    return context


def run_blocks(context: TaskContext, blocks: Sequence[BlockTask]) -> PartialResult:
    """Runs `blocks` in order, and merges their states as the local engine does."""
    runner = _get_runner(context)
    from fedexp.backends.tensorflow.tensor_conversion import to_shared_tensor, translate_errors
    from fedexp.runtime.engine.planning.lowering import Lowering

    with _lock:
        function = runner.get_block_function(Lowering(context.lowering), context.chunk_sizes, True)
    store_columns = [
        to_shared_tensor(column)
        for read in runner.analysis.reads
        for column in _get_store_columns(context.engine_id, read.op.attributes["store"])
    ]
    shared_inputs = [None if array is None else to_shared_tensor(array) for array in context.inputs]
    retained, transfer_bytes = [], np.zeros(2, np.int64)

    def run_block(block: BlockTask) -> Leaves:
        block_inputs = map(to_shared_tensor, block.inputs)
        inputs = [next(block_inputs) if tensor is None else tensor for tensor in shared_inputs]
        result = function(block.client_count, inputs, block.schedules, store_columns)
        retained.append(to_arrays(result.retained))
        transfer_bytes[:] += result.transfer_bytes.numpy()
        return list(result.state)

    merge_states = partial(runner.merge_states, list(map(to_shared_tensor, context.fixed)))
    with translate_errors():
        states = (_get_worker_pool().run_on_thread_device(run_block, block) for block in blocks)
        state = merge_pairwise(merge_states, states, len(blocks))
    return PartialResult(to_arrays(state), retained, transfer_bytes)


def merge_results(context: TaskContext, left: PartialResult, right: PartialResult) -> PartialResult:
    runner = _get_runner(context)
    from fedexp.backends.tensorflow.tensor_conversion import to_shared_tensor, translate_errors

    operands = (list(map(to_shared_tensor, x)) for x in (context.fixed, left.state, right.state))
    with translate_errors():
        state = runner.merge_states(*operands)
    transfer_bytes = left.transfer_bytes + right.transfer_bytes
    return PartialResult(to_arrays(state), left.retained + right.retained, transfer_bytes)


def to_arrays(tensors: Sequence[Any]) -> list[Array]:
    return [np.asarray(t.numpy(), object if t.dtype.name == "string" else None) for t in tensors]


def _get_runner(context: TaskContext) -> Any:
    """Call it before importing TensorFlow: a worker without the runner has not called `pin`."""
    try:
        return _runners[context.engine_id][context.program_index][context.stage_index]
    except KeyError:
        raise WorkerNotReadyError(get_worker().address) from None


def _get_store_columns(engine_id: str, fingerprint: str) -> list[Array]:
    columns = _columns.get(engine_id, {})
    if not (keys := sorted(key for key in columns if key[0] == fingerprint)):
        raise WorkerNotReadyError(get_worker().address)
    return [np.asarray(columns[key]) for key in keys]


@cache
def _get_worker_pool() -> Any:
    from fedexp.runtime.engine.execution.worker_pool import WorkerPool

    return WorkerPool(None)
