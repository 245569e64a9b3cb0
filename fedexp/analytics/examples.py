"""Two small processes that illustrate the canonical form."""

from typing import Any

import numpy as np
from keras import ops

from fedexp.core.intrinsics.aggregations import (
    federated_mean,
    federated_secure_sum_bitwidth,
    federated_sum,
)
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map, federated_value
from fedexp.core.intrinsics.sequences import sequence_reduce
from fedexp.core.tracing.decorators import federated_computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import SERVER
from fedexp.core.types.notation import parse_type
from fedexp.core.types.values import Tensor


def canonical_sum() -> IterativeProcess:
    """Builds a process that uses every part of the canonical form.

    Returns:
        A process over one int32 for each client. Its state is the last round's client count,
        computed once by a plain sum and once by a secure sum. It has no outputs.
    """

    def initialize() -> Value:
        return federated_value((0, 0), SERVER)

    def count_client(_: Any) -> Any:
        return (1, 1), ()

    def update_state(_: Any, sums: Any) -> Any:
        return sums, ()

    def run_round(state: Value, data: Value) -> tuple[Value, Value, Value]:
        client_input = federated_broadcast(federated_map(lambda value: value, state))
        (plain_term, secure_term), client_output = federated_map(count_client, (data, client_input))
        sums = federated_sum(plain_term), federated_secure_sum_bitwidth(secure_term, 8)
        next_state, server_output = federated_map(update_state, (state, sums))
        return next_state, server_output, client_output

    parameter_type = parse_type("<<int32,int32>@SERVER,{int32}@CLIENTS>")
    return IterativeProcess(
        federated_computation(initialize), federated_computation(run_round, parameter_type)
    )


def temperature(threshold: float = 32.0) -> IterativeProcess:
    """Builds a process that measures the fraction of clients with a reading above a threshold.

    Args:
        threshold: The threshold in the first round. It rises by 1 in each later round.

    Returns:
        A process over a float32 sequence for each client. The server outputs the metric
        `share_over_threshold`, and each client outputs its number of readings.
    """

    def initialize() -> Value:
        return federated_value({"num_rounds": 0}, SERVER)

    def compute_threshold(state: Any) -> Tensor:
        return threshold + ops.cast(state.num_rounds, "float32")

    def add_reading(summary: Any, reading: Tensor) -> Any:
        return {"highest": ops.maximum(summary["highest"], reading), "count": summary["count"] + 1}

    def compare_with_threshold(max_reading: Tensor, round_threshold: Tensor) -> Tensor:
        return ops.cast(max_reading > round_threshold, "float32")

    def run_round(state: Value, readings: Value) -> tuple[Value, dict[str, Value], Value]:
        summary = sequence_reduce(readings, {"highest": -np.inf, "count": 0}, add_reading)
        round_threshold = federated_broadcast(federated_map(compute_threshold, state))
        is_over = federated_map(compare_with_threshold, (summary.highest, round_threshold))
        next_state = federated_map(lambda state: {"num_rounds": state.num_rounds + 1}, state)
        return next_state, {"share_over_threshold": federated_mean(is_over)}, summary.count

    parameter_types = parse_type("<num_rounds=int32>@SERVER"), parse_type("{float32*}@CLIENTS")
    return IterativeProcess(
        federated_computation(initialize), federated_computation(run_round, *parameter_types)
    )
