"""Serializes a program and a store's rows as the tasks that upload them to a worker."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.serialization import save
from fedexp.backends.tensorflow.tensor_conversion import get_tensor_specs
from fedexp.core.client_store import ClientStore
from fedexp.core.errors import UsageError
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import Operation, OperationKind, Program
from fedexp.core.tracing.computation import FederatedComputation
from fedexp.core.types.definitions import SequenceType, varies_by_client
from fedexp.core.types.values import Leaves
from fedexp.runtime.cluster.worker_tasks import receive_program, receive_rows

_MAX_CHUNK_BYTES = 2**23

TaskCall = tuple[Any, ...]  # a function, followed by its arguments


def serialize_program(program: Program, index: int, thread_count: int) -> TaskCall:
    """Returns the call of `receive_program` for `program`, without the engine's ID."""
    worker_program = replace(program, operations=tuple(map(_stub_server_call, program.operations)))
    with tempfile.TemporaryDirectory() as directory:
        try:
            save(FederatedComputation(worker_program), path := Path(directory, "program"))
        except ValueError as error:
            raise UsageError(f"The clients' code cannot be sent to a worker. {error}") from error
        return receive_program, index, path.read_bytes(), thread_count


def serialize_store(store: ClientStore) -> Iterator[TaskCall]:
    """Yields a call of `receive_rows` for each chunk of each column, without the engine's ID."""
    for index, column in enumerate(store.columns):
        rows_per_chunk = max(1, _MAX_CHUNK_BYTES // max(1, column[:1].nbytes))
        for start in range(0, len(column), rows_per_chunk):
            rows = column[start : start + rows_per_chunk]
            yield receive_rows, (store.fingerprint, index), len(column), start, rows


def _stub_server_call(op: Operation) -> Operation:
    """Replaces a function that only the server runs with one that returns zeros.

    The original need not be serializable: a user's NumPy aggregation rule calls back into Python.
    """
    if (
        op.kind is not OperationKind.CALL
        or varies_by_client(op.result.type)
        or op.result.member.contains(SequenceType)
    ):
        return op
    (function,) = op.functions

    def create_zeros(_: Any) -> Leaves:
        return [
            tf.zeros([size or 0 for size in spec.shape] if spec.shape.rank else [], spec.dtype)
            for spec in get_tensor_specs(function.type.result)
        ]

    return replace(op, functions=(LocalFunction(function.name, function.type, create_zeros),))
