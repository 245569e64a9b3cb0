"""The number of rows that each client of a cohort reads in a round."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import keras
import numpy as np

from fedexp.core.backend import get_backend, get_backend_name
from fedexp.core.client_store import allocate_aligned, count_batches_and_rows
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.intrinsics.sequences import SHARE, sequence_reduce
from fedexp.core.ir.program import Operation, OperationKind
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.decorators import federated_computation
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import CLIENTS, FederatedType
from fedexp.core.types.values import Array, Stacked, Tensor
from fedexp.data.store import Store
from fedexp.experiment.build.client_inputs import create_id_feed, has_parameter
from fedexp.experiment.config.resolved_config import Config
from fedexp.runtime.outcome import Runtime
from fedexp.runtime.reference.executor_stack import Reference
from fedexp.simulation.cohort_schedulers import Cohort

RowCounter = Callable[[int, Array, Array], Array]  # (round, clients, shares) -> rows read


def create_row_counter(
    config: Config, train: Store | None, reader: Computation | None
) -> RowCounter:
    """Returns the counter for `reader` on `train`. A client of `dataset=inline` has one row."""
    if train is None or reader is None:
        return lambda round_, clients, shares: np.asarray(shares, np.float64)
    if (read := _find_only_read(reader, train)) is None:
        return _MeasuringCounter(train, reader, config.seed)
    batch_size, epochs = read.attributes["batch_size"], read.attributes["epochs"]
    takes_share = any(operand.type == SHARE for operand in read.operands)

    def count_rows(round_: int, clients: Array, shares: Array) -> Array:
        sizes = train.sizes[clients]
        return count_batches_and_rows(sizes, batch_size, epochs, shares if takes_share else None)[1]

    return count_rows


def _find_only_read(reader: Computation, train: Store) -> Operation | None:
    """Returns the `read_batches` on `train` in `reader`, if no other operation affects its rows."""
    operations = [
        op
        for op in reader.program.operations
        if op.kind not in (OperationKind.MEMBER, OperationKind.STRUCT)
        and not (op.kind is OperationKind.SEQUENCE_MAP and op.attributes.get("rowwise"))
    ]
    if len(operations) != 1 or operations[0].kind is not OperationKind.READ_BATCHES:
        return None
    return operations[0] if operations[0].attributes["store"] == train.fingerprint else None


class _MeasuringCounter:
    """Runs a composition to count its rows, since it may truncate, repeat or filter them."""

    def __init__(self, train: Store, reader: Computation, seed: int) -> None:
        self._train, self._reader = train, reader
        self._feed = create_id_feed(reader, train.id_index, seed)
        self._varies_by_round = has_parameter(reader, "key") or has_parameter(reader, "share")
        self._counts: dict[tuple[int, float], int] = {}  # by client and share
        self._cached_round = 0

    def __call__(self, round_: int, clients: Array, shares: Array) -> Array:
        if self._varies_by_round and round_ != self._cached_round:
            self._counts, self._cached_round = {}, round_
        keys = list(zip(clients.tolist(), shares.tolist(), strict=True))
        if missing := [index for index, key in enumerate(keys) if key not in self._counts]:
            missing_shares = shares[missing].astype(np.float32)
            cohort = Cohort.from_clients(clients[missing])._replace(shares=missing_shares)
            argument = self._feed(round_, cohort)
            counts = self._runtime.run(self._program, argument, allocate_aligned).value
            counts = np.asarray(counts.value if isinstance(counts, Stacked) else counts).tolist()
            self._counts.update(zip((keys[index] for index in missing), counts, strict=True))
        return np.array([self._counts[key] for key in keys], np.int64)

    @cached_property
    def _runtime(self) -> Runtime:
        """A separate executor, since the run's forced lowering or cluster is meant for training."""
        if get_backend_name() != "tensorflow":
            return Reference(stores=[self._train])
        from fedexp.runtime.engine.engine import Engine  # imports TensorFlow

        return Engine(stores=[self._train], lowering="graph")

    @cached_property
    def _program(self) -> Computation:
        def count_rows(argument: Value) -> Value:
            return sequence_reduce(federated_map(self._reader, argument), np.int64(0), _add_rows)

        parameter = self._reader.type_signature.parameter
        assert parameter is not None
        program: Computation = federated_computation(count_rows, FederatedType(parameter, CLIENTS))
        return program


def _add_rows(row_count: Tensor, element: Any) -> Tensor:
    """Adds the batch size of `element` to `row_count`. An element of scalars is one row."""
    column = next((leaf for leaf in keras.tree.flatten(element) if leaf.ndim), None)
    if column is None:
        return row_count + 1
    backend = get_backend()
    return row_count + backend.cast(backend.get_row_count(column), np.int64)
