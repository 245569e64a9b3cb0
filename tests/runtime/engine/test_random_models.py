"""On random Keras graphs, a round of every lowering equals SGD under an eager `tf.GradientTape`.

`FEDEXP_TEST_SEEDS=200 pytest tests/runtime/engine/test_random_models.py` also runs seeds 0 to 199.
"""

import os
import platform
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from random_models import CLASS_COUNT, create_case
from support import FederationHarness

import fedexp as fx
from fedexp.backends.tensorflow.graphs import trace_concrete_function
from fedexp.backends.tensorflow.models import recurrent_scan
from fedexp.core.ir.local_function import trace_local_function
from fedexp.learning.models import architectures
from fedexp.learning.optimizers import sgd
from fedexp.runtime.engine.codegen import step_tracer
from fedexp.runtime.engine.rewrites import onednn, pooling, weight_gradients, winograd
from fedexp.runtime.engine.rewrites.inlining import GRAPH_REWRITES, inline_speculatively

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

LEARNING_RATE = 0.05
TOLERANCE = 1e-3  # of a tensor's largest update
SEEDS = {"image": [2, 10, 16], "sequence": [1, 9], "table": [3, 5]}
WINOGRAD = {"winograd", "winograd_gradients"}
CONVOLUTIONS = {"Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"}  # oneDNN's
POOLS = {"MaxPool", "MaxPoolGrad"}
EXPECTED_PATHS = {
    "image": {"graph", "fused_pool", *WINOGRAD, *CONVOLUTIONS, *POOLS},
    "sequence": {"xla", "reduce_unpadded", "InplaceAdd", "scan_mask=True", "scan_mask=False"},
    "table": {"graph", "xla", "vectorized", "reduce_single_batch", "MatMul", "sum_outer_products"},
}


class RoundOutcome(NamedTuple):
    updates: list[np.ndarray]
    loss: float
    dropped_count: int


def draw_clients(case, seed):
    """If the features are floats, the last client with rows has a NaN or an infinity."""
    generator = np.random.default_rng(seed)
    clients = [
        (case.draw_features(generator, count), generator.integers(0, CLASS_COUNT, count, "int32"))
        for count in case.row_counts
    ]
    features = [x for x, _ in clients if len(x)][-1]
    if features.dtype.kind == "f":
        features.flat[generator.integers(features.size)] = generator.choice([np.nan] * 3 + [np.inf])
    return clients


def train_client(case, weights, x, y):
    network, loss_sum = case.network, 0.0
    network.set_weights(weights)
    variables = network.trainable_variables
    initial = [variable.numpy() for variable in variables]
    for start in range(0, len(x), case.batch_size):
        features, labels = (tf.constant(part[start : start + case.batch_size]) for part in (x, y))
        with tf.GradientTape() as tape:
            logits = network(features, training=True)
            loss = network.loss(labels, logits) + sum(network.losses)
        gradients = tape.gradient(loss, [v.value for v in variables], None, "zero")
        for variable, gradient in zip(variables, gradients, strict=True):
            value = variable.value - LEARNING_RATE * tf.convert_to_tensor(gradient)
            variable.assign(variable.constraint(value) if variable.constraint else value)
        loss_sum += float(loss) * len(labels)
    updates = [before - after.numpy() for before, after in zip(initial, variables, strict=True)]
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(sum(np.sum(update**2) for update in updates) + loss_sum)
    return (updates, loss_sum, len(x)) if is_finite else None


def compute_expected_outcomes(case, clients, cohorts, weights):
    """Runs FedAvg on each cohort. It drops a client whose loss or update is not finite."""
    results = [train_client(case, weights, x, y) for x, y in clients]
    outcomes = []
    for cohort in cohorts:
        finite_results = [results[index] for index in cohort if results[index]]
        updates, loss_sums, counts = zip(*finite_results, strict=True)
        means = [np.average(parts, 0, counts) for parts in zip(*updates, strict=True)]
        outcomes.append(
            RoundOutcome(means, sum(loss_sums) / sum(counts), len(cohort) - len(finite_results))
        )
    return outcomes


def find_mismatch(actual, expected):
    if actual.dropped_count != expected.dropped_count:
        return f"{actual.dropped_count} clients were dropped, expected {expected.dropped_count}"
    if not np.isclose(actual.loss, expected.loss, 1e-4):
        return f"the loss is {actual.loss}, expected {expected.loss}"
    for index, (left, right) in enumerate(zip(actual.updates, expected.updates, strict=True)):
        error, scale = np.abs(left - right).max(), np.abs(right).max()
        if not error <= TOLERANCE * scale + 5e-7:  # a weight's own rounding
            return f"update {index} is off by {error:.3g}, at a scale of {scale:.3g}"
    return None


def run_lowerings(case, clients, cohorts, expected, code_paths):
    """Runs each cohort under each lowering, and returns the first mismatch, or `None`."""
    federation = FederationHarness(
        case.network, clients, sgd(LEARNING_RATE), batch_size=case.batch_size
    )
    for lowering in ("graph", "xla", "vectorized"):
        for cohort, outcome in zip(cohorts, expected, strict=True):
            state, metrics = federation.train([cohort], lowering=lowering, workers=1)
            code_paths.update(federation.outcome.lowerings)
            pairs = zip(federation.initial.weights.trainable, state.weights.trainable, strict=True)
            updates = [before - after for before, after in pairs]
            actual = RoundOutcome(updates, metrics["train"]["loss"], metrics["clients"]["dropped"])
            if mismatch := find_mismatch(actual, outcome):
                return f"lowering={lowering}, cohort={cohort}: {mismatch}"
    return None


def is_discontinuous(case, clients, cohorts, weights, expected):
    """Whether rounding alone changes the oracle's result, at a ReLU's kink or a pool's near tie."""
    generator = np.random.default_rng(0)
    noise = [generator.normal(0, 1e-5, weight.shape) for weight in weights]
    for sign in (1, -1):
        perturbed = [w * (1 + sign * n) for w, n in zip(weights, noise, strict=True)]
        if any(
            map(
                find_mismatch,
                compute_expected_outcomes(case, clients, cohorts, perturbed),
                expected,
            )
        ):
            return True
    return False


def check_seed(family, seed, code_paths):
    case = create_case(family, seed)
    weights, cohorts = case.network.get_weights(), [[0], list(range(len(case.row_counts)))]
    for data_seed in range(3):
        clients = draw_clients(case, [seed, data_seed])
        expected = compute_expected_outcomes(case, clients, cohorts, weights)
        case.network.set_weights(weights)
        mismatch = run_lowerings(case, clients, cohorts, expected, code_paths)
        if not (mismatch and is_discontinuous(case, clients, cohorts, weights, expected)):
            break
    assert mismatch is None, f"family={family}, seed={seed}, {mismatch}"


@pytest.fixture
def code_paths(monkeypatch):
    """Collects the names of the rewrites and lowerings that ran."""
    names = set()

    def record_calls(owner, attribute, get_name=None):
        function = getattr(owner, attribute)

        def call_and_record(*args, **kwargs):
            names.add(get_name(*args) if get_name else attribute.lstrip("_"))
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, call_and_record)

    record_calls(winograd, "_trace_convolution", lambda *_: "winograd")
    record_calls(winograd, "_trace_gradients", lambda *_: "winograd_gradients")
    record_calls(pooling, "set_fused_maxima", lambda *_: "fused_pool")
    record_calls(onednn, "call_kernel", lambda op, *_: op.type)
    record_calls(weight_gradients, "_sum_outer_products")
    record_calls(tf.raw_ops, "InplaceAdd")
    record_calls(
        recurrent_scan,
        "_create_differentiable_scan",
        lambda _, mask: f"scan_mask={mask is not None}",
    )
    record_calls(step_tracer, "reduce_single_batch")
    record_calls(step_tracer, "reduce_unpadded")
    return names


@pytest.mark.parametrize("family", SEEDS)
def test_engine_random_graph_equals_gradient_tape(family, code_paths):
    for seed in sorted({*SEEDS[family], *range(int(os.environ.get("FEDEXP_TEST_SEEDS", "0")))}):
        check_seed(family, seed, code_paths)
    if platform.machine() == "x86_64":  # elsewhere oneDNN may be absent
        assert EXPECTED_PATHS[family] <= code_paths


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN may be absent")
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("cnn", {"filters": [16, 16], "hidden": [8], "dropout": 0}, {"fused_pool", *WINOGRAD}),
        ("lenet", {}, {"MatMul", *CONVOLUTIONS, *POOLS}),
        ("resnet18", {"width": 16, "groups": 2}, {*WINOGRAD, *CONVOLUTIONS}),
    ],
)
def test_rewrites_builtin_model_meets_preconditions(name, settings, expected, code_paths):
    network = getattr(architectures, f"build_{name}")((16, 16, 3), CLASS_COUNT, **settings)
    specs = [tf.TensorSpec(x.shape) for x in (network.inputs[0], *network.weights)]

    def compute_gradients(leaves):
        images, *weights = leaves
        scope = keras.StatelessScope(list(zip(network.weights, weights, strict=True)))
        with scope, tf.GradientTape() as tape:
            tape.watch(weights)
            logits = network(images)
        return tape.gradient(logits, weights)

    step = trace_local_function("step", compute_gradients, fx.to_type(specs))
    trace_concrete_function(
        lambda *leaves: inline_speculatively(step, leaves, GRAPH_REWRITES)[0], specs
    )
    assert expected <= code_paths
