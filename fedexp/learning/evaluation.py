"""Evaluation as a federated program."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from keras import ops

from fedexp.core.intrinsics.aggregations import federated_aggregate, federated_sum
from fedexp.core.intrinsics.operands import get_value_member_type
from fedexp.core.intrinsics.placement import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedexp.core.intrinsics.sequences import sequence_reduce
from fedexp.core.model_support import get_model_support
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.decorators import federated_computation, local_computation
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import CLIENTS, SERVER, FederatedType, TensorType, to_type
from fedexp.core.types.values import infer_type
from fedexp.learning.local_training import ClientInput, Learner, get_final_weights
from fedexp.learning.metrics.keras_metrics import build_keras_metrics
from fedexp.learning.metrics.loss_corrections import LOSS_CORRECTION, build_loss_corrections
from fedexp.learning.metrics.metric_arguments import IDENTITY_SCALE
from fedexp.learning.metrics.task_metrics import (
    CLASSIFICATION_METRICS,
    REGRESSION_METRICS,
    LabelScale,
    Metric,
    build_task_metrics,
)
from fedexp.learning.models import scoring
from fedexp.learning.models.keras_adapter import Model, Weights, create_sample_batch
from fedexp.learning.rounds import CLIENT_INFO_TYPE, Recipe


class FineTuning(NamedTuple):
    """Before a client is scored, `learner` trains on the batches that `reader` returns."""

    learner: Learner
    reader: Computation


def build_metrics(
    model: Model, entries: Sequence[Any], scale: LabelScale = IDENTITY_SCALE
) -> list[Metric]:
    """Builds the `entries` of evaluation.metrics, the task's defaults and the compiled metrics.

    `scale` is the scaling of regression labels. Metrics are in the labels' original units.
    """
    sample = create_sample_batch(model.batch_type)
    names = [entry for entry in entries if entry in (*CLASSIFICATION_METRICS, *REGRESSION_METRICS)]
    keras_entries = [entry for entry in entries if entry not in names]
    if model.task.kind == "regression" and not names:
        names = ["mae", "r2"]
    reserved_names = ["loss", LOSS_CORRECTION, *names, *["accuracy"] * model.task.is_classification]
    return [
        *build_task_metrics(model, names, sample, scale),
        *build_loss_corrections(model, sample),
        *build_keras_metrics(model, keras_entries, sample, scale, reserved_names),
    ]


def compute_results(metrics: Sequence[Metric], totals: Any) -> dict[str, Any]:
    """Returns the scores by name. `totals` pairs the model's totals with each metric's sums."""
    results = scoring.compute_means(totals[0])
    for metric, sums in zip(metrics, totals[1], strict=True):
        results |= metric.compute_results(sums)
    if LOSS_CORRECTION in results:
        results["loss"] += results.pop(LOSS_CORRECTION)
    return results


def merge_totals(metrics: Sequence[Metric], left: Any, right: Any) -> Any:
    """Pools two `totals` arguments of `compute_results`."""
    sums = list(map(Metric.merge_sums, metrics, left[1], right[1]))
    return scoring.add_totals(left[0], right[0]), sums


def build_federated_evaluation(
    model: Model,
    reader: Computation,
    metrics: Sequence[Metric] = (),
    personal: Recipe | None = None,
    tuning: FineTuning | None = None,
    compiles: bool = False,
) -> Computation:
    """Builds a computation that scores `model` at the clients.

    Args:
        model: The model to score.
        reader: Returns a client's batches.
        metrics: The metrics besides loss and accuracy.
        personal: A recipe whose `personal` function gives each client's weights.
        tuning: The fine-tuning that precedes scoring.
        compiles: Whether to take padded batches where possible, so the engine may use XLA.
            On a backend with `row_masking`, it always does.

    Returns:
        A computation from the server's weights and a struct at each client to the scores: `pooled`
        over all rows, and those of the `clients`. The struct has `data`, the argument of `reader`.
        With `personal` it also has `state`, and with `tuning`, `tuning_data` and `facts`.
    """
    zeros = model.scoring.zeros, [metric.zeros for metric in metrics]
    prefers_mask = get_model_support().row_masking is not None or (compiles and not metrics)

    def score_batch(totals: Any, batch: Any, weights: Weights, mask: Any = None) -> Any:
        forward = model.forward(weights, batch, ops.zeros((), "uint64"), mask, training=False)
        sums = [metric.compute_unpadded_sums(batch, forward.prediction, mask) for metric in metrics]
        return merge_totals(metrics, totals, (forward.totals, sums))

    def collect_batch_rows(totals: Any, batch: Any, weights: Weights) -> Any:
        return score_batch(totals, batch, weights)

    def compute_scores(totals: Any) -> dict[str, Any]:
        return compute_results(metrics, totals)

    def collect_totals(data: Value, weights: Value) -> tuple[Value, Value]:
        """Declares the state's type, because the number of collected rows grows."""
        state_type = to_type((infer_type(zeros[0]), list(map(_get_sums_type, metrics))))
        (batch_type,) = get_value_member_type(data).get_children()
        step_types = state_type, batch_type, get_value_member_type(weights)
        step = local_computation(collect_batch_rows, *step_types)
        merge = local_computation(partial(merge_totals, metrics), state_type, state_type)
        totals = sequence_reduce(data, zeros, step, weights)
        return totals, federated_aggregate(totals, zeros, merge, merge, compute_scores)

    def evaluate_clients(weights: Value, clients: Value) -> dict[str, Value]:
        weights = federated_broadcast(weights)
        if personal:
            weights = federated_map(personal.personal, (weights, clients.state))
        if tuning:
            weights = _fine_tune_weights(tuning, weights, clients)
        data = federated_map(reader, clients.data)
        if any(metric.collects_rows for metric in metrics):
            totals, pooled = collect_totals(data, weights)
        else:
            is_masked = prefers_mask and model.takes_mask
            totals = sequence_reduce(data, zeros, score_batch, weights, masked=is_masked)
            pooled = federated_map(compute_scores, federated_sum(totals))
        return {"pooled": pooled, "clients": federated_map(compute_scores, totals)}

    client_type = {"data": reader.type_signature.parameter}
    if personal:
        client_type["state"] = infer_type(personal.client_state)
    if tuning:
        client_type["tuning_data"] = tuning.reader.type_signature.parameter
        client_type["facts"] = CLIENT_INFO_TYPE
    server_type = infer_type(personal.weights if personal and personal.weights else model.initial)
    parameters = FederatedType(server_type, SERVER), FederatedType(client_type, CLIENTS)
    computation: Computation = federated_computation(evaluate_clients, *parameters)
    return computation


def _get_sums_type(metric: Metric) -> Any:
    if not metric.collects_rows:
        return infer_type(metric.zeros)
    return tuple(TensorType(rows.dtype, (None, *rows.shape[1:])) for rows in metric.zeros)


def _fine_tune_weights(tuning: FineTuning, weights: Value, clients: Value) -> Value:
    rates = federated_value(tuning.learner.optimizer.rates, CLIENTS)
    client_inputs = federated_zip(ClientInput(weights, rates, (), (), (), clients.facts))
    trained = tuning.learner.train(client_inputs, federated_map(tuning.reader, clients.tuning_data))
    return federated_map(get_final_weights, (weights, trained))
