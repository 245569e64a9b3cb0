"""The canonical (MapReduce) form of a process, and the round that its nine parts make up."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from fedexp.core.intrinsics.aggregations import federated_aggregate, federated_secure_sum_bitwidth
from fedexp.core.intrinsics.placement import (
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_zip,
)
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.decorators import federated_computation
from fedexp.core.tracing.iterative_process import IterativeProcess, check_computation
from fedexp.core.tracing.tracer import Value, is_placement_free
from fedexp.core.types.definitions import CLIENTS, SERVER, FederatedType, StructType, Type


@dataclass(frozen=True)
class CanonicalForm:
    """A process as nine computations without placements, in MapReduce form.

    C, U and V have a slot for each broadcast, aggregation and secure sum, in program order.

    Args:
        initialize: `( -> S)`. Returns the initial state.
        prepare: `(S -> C)`. Returns the value to broadcast.
        work: `(<D,C> -> <<U,V>,Y>)`. Runs at each client on its data D. U is aggregated, V is
            summed securely, and Y is the client's output.
        zero: `( -> A)`. Returns the initial accumulator.
        accumulate: `(<A,U> -> A)`. Adds one client to an accumulator.
        merge: `(<A,A> -> A)`. Merges two accumulators.
        report: `(A -> R)`. Returns the aggregate.
        bitwidth: `( -> B)`. Returns the bitwidths of the secure sum.
        update: `(<S,<R,V>> -> <S,X>)`. Returns the new state and the server's output.

    Raises:
        TypeError: If an argument is not a computation without placements, or the types do not
            match.
    """

    initialize: Computation
    prepare: Computation
    work: Computation
    zero: Computation
    accumulate: Computation
    merge: Computation
    report: Computation
    bitwidth: Computation
    update: Computation

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            part = getattr(self, name)
            check_computation(name, part)
            if not is_placement_free(part.program):
                raise TypeError(f"{name} must be local, but it has placements: {part!r}.")
        self.to_process()

    def to_process(self) -> IterativeProcess:
        """Composes the nine computations into a process.

        Returns:
            A process whose `next` has the type `(<S@SERVER,{D}@CLIENTS> ->
            <S@SERVER,X@SERVER,{Y}@CLIENTS>)`.
        """
        return self._process_and_types[0]

    def type_info(self) -> dict[str, Type]:
        """Lists the types of the round's computations and intermediate values.

        Returns:
            The 26 types in execution order, under keys such as `prepare_type`. `s1_type` to
            `s9_type` are server values, and `c1_type` to `c8_type` are client values.
        """
        return dict(self._process_and_types[1])

    @cached_property
    def _process_and_types(self) -> tuple[IterativeProcess, dict[str, Type]]:
        types: dict[str, Type] = {}

        def initialize() -> Value:
            return federated_eval(self.initialize, SERVER)

        def next_(state: Value, data: Value) -> tuple[Value, Value, Value]:
            values = self._trace_round(state, data)
            types.update({f"{label}_type": v.type_signature for label, v in values.items()})
            return values["s8"], values["s9"], values["c8"]

        state, work = self.prepare.type_signature.parameter, self.work.type_signature.parameter
        if state is None or not isinstance(work, StructType) or len(work) != 2:
            raise TypeError("prepare must take the state, and work a pair of data and broadcast.")
        parameter = StructType([FederatedType(state, SERVER), FederatedType(work[0], CLIENTS)])
        next_fn = federated_computation(next_, parameter)
        return IterativeProcess(federated_computation(initialize), next_fn), types

    def _trace_round(self, s1: Value, c1: Value) -> dict[str, Any]:
        s2 = federated_map(self.prepare, s1)
        c2 = federated_broadcast(s2)
        c3 = federated_zip((c1, c2))
        c4 = federated_map(self.work, c3)
        c5, c8 = _unpack_pair("work", c4)
        c6, c7 = _unpack_pair("The first result of work", c5)
        s3 = federated_aggregate(c6, self.zero(), self.accumulate, self.merge, self.report)
        s4 = federated_secure_sum_bitwidth(c7, self.bitwidth())
        s5 = federated_zip((s3, s4))
        s6 = federated_zip((s1, s5))
        s7 = federated_map(self.update, s6)
        s8, s9 = _unpack_pair("update", s7)
        return {
            "initialize": self.initialize, "s1": s1, "c1": c1,
            "prepare": self.prepare, "s2": s2, "c2": c2, "c3": c3,
            "work": self.work, "c4": c4, "c5": c5, "c6": c6, "c7": c7, "c8": c8,
            "zero": self.zero, "accumulate": self.accumulate, "merge": self.merge,
            "report": self.report, "s3": s3,
            "bitwidth": self.bitwidth, "s4": s4, "s5": s5, "s6": s6,
            "update": self.update, "s7": s7, "s8": s8, "s9": s9,
        }  # fmt: skip


def _unpack_pair(name: str, value: Value) -> tuple[Value, Value]:
    if len(value) != 2:
        raise TypeError(f"{name} must return a pair, but returns {value.type_signature}.")
    return value[0], value[1]
