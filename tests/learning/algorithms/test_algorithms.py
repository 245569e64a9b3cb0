"""Each algorithm against its NumPy version, the reference executor, and itself on one worker."""

from functools import partial

import keras
import numpy as np
import numpy_algorithms as oracle
import pytest
from support import FederationHarness, assert_same, build_dense_model, generate_clients

import fedexp as fx
from fedexp.core.backend import get_backend_name
from fedexp.learning.algorithms import private_layers
from fedexp.learning.algorithms.ditto import build_ditto
from fedexp.learning.algorithms.fed_avg import build_fed_avg
from fedexp.learning.algorithms.fed_buff import build_fed_buff
from fedexp.learning.algorithms.fed_dyn import build_fed_dyn
from fedexp.learning.algorithms.fed_exp import build_fed_exp
from fedexp.learning.algorithms.fed_nova import build_fed_nova
from fedexp.learning.algorithms.fed_prox import build_fed_prox
from fedexp.learning.algorithms.fed_sgd import build_fed_sgd
from fedexp.learning.algorithms.mime_lite import build_mime_lite
from fedexp.learning.algorithms.pooled import build_pooled_baseline
from fedexp.learning.algorithms.scaffold import build_scaffold
from fedexp.learning.optimizers import adam, sgd, yogi
from fedexp.learning.schedules import apply_schedule

pytestmark = pytest.mark.jax

CLIENTS = generate_clients([1, 7, 18, 4, 13])
COHORTS = [[0, 1, 2], [3, 4], [2, 0, 4, 1], [1, 3]]
STALENESS = [[0, 0, 0], [1, 0], [2, 0, 1, 2], [2, 1]]
BATCH_SIZE, EPOCHS = 4, 2
PLAIN_SGD, MOMENTUM_SGD = partial(oracle.Sgd, 0.1), partial(oracle.Sgd, 0.1, 0.9)
SERVER_SGD = partial(oracle.Sgd, 1.0)
IS_HEAD = np.arange(51) >= 30


def flatten_weights(weights):
    return np.concatenate([np.ravel(weight) for weight in keras.tree.flatten(weights)]).astype(
        float
    )


def build_network():
    return build_dense_model(keras.layers.Dense(6, "tanh"))


def compute_logit_gradient(logits, y):
    logit_gradient = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return (logit_gradient - np.eye(3)[y]) / len(y)


def compute_gradient(weights, batch):
    (x, y), (w1, b1, w2, b2) = batch, np.split(weights, [24, 30, 48])
    hidden = np.tanh(x @ w1.reshape(4, 6) + b1)
    logit_gradient = compute_logit_gradient(hidden @ w2.reshape(6, 3) + b2, y)
    input_gradient = logit_gradient @ w2.reshape(6, 3).T * (1 - hidden**2)
    return flatten_weights(
        [
            x.T @ input_gradient,
            input_gradient.sum(0),
            hidden.T @ logit_gradient,
            logit_gradient.sum(0),
        ]
    )


def create_problem(initial, gradient=compute_gradient, clients=CLIENTS):
    def get_batches(client):
        x, y = clients[client]
        return [
            (x[i : i + BATCH_SIZE], y[i : i + BATCH_SIZE]) for i in range(0, len(y), BATCH_SIZE)
        ] * EPOCHS

    return oracle.Problem(
        initial=initial,
        gradient=gradient,
        batches=get_batches,
        rows=lambda client: len(clients[client][1]),
        everything=clients.__getitem__,
        population=len(clients),
    )


def split_head(actual):
    weights, client_states = actual
    return weights[~IS_HEAD], {client: vector[IS_HEAD] for client, vector in client_states.items()}


# The algorithm, its two optimizers, and a function from the problem to the expected result.
CASES = {
    "fedavgm": (
        build_fed_avg,
        sgd(0.1),
        sgd(1.0, 0.7),
        lambda p: oracle.run_fed_avg(p, COHORTS, PLAIN_SGD, partial(oracle.Sgd, 1.0, 0.7)),
    ),
    "fedyogi": (
        build_fed_avg,
        adam(0.01, epsilon=1e-3),
        yogi(0.05, 0.9, 0.99, 1e-3, False),
        lambda p: oracle.run_fed_avg(
            p,
            COHORTS,
            partial(oracle.Adam, 0.01, 0.9, 0.999, 1e-3),
            partial(oracle.Yogi, 0.05, 0.9, 0.99, 1e-3, False),
        ),
    ),
    "fedsgd": (build_fed_sgd, sgd(0.1), None, lambda p: oracle.run_fed_sgd(p, COHORTS, PLAIN_SGD)),
    "fedprox": (
        partial(build_fed_prox, mu=1),
        sgd(0.1, 0.9),
        None,
        lambda p: oracle.run_fed_prox(p, COHORTS, MOMENTUM_SGD, SERVER_SGD, 1),
    ),
    "fednova": (
        build_fed_nova,
        sgd(0.1, 0.9),
        None,
        lambda p: oracle.run_fed_nova(p, COHORTS, 0.1, 0.9),
    ),
    "scaffold": (
        build_scaffold,
        sgd(0.1),
        sgd(0.8),
        lambda p: oracle.run_scaffold(p, COHORTS, 0.1, 0.8),
    ),
    "feddyn": (
        partial(build_fed_dyn, alpha=0.3),
        sgd(0.1),
        None,
        lambda p: oracle.run_fed_dyn(p, COHORTS, 0.1, 0.3),
    ),
    "mimelite": (
        build_mime_lite,
        sgd(0.05, 0.9),
        None,
        lambda p: oracle.run_mime_lite(p, COHORTS, 0.05, 0.9),
    ),
    "fedexp": (
        partial(build_fed_exp, epsilon=1e-3),
        sgd(0.1),
        None,
        lambda p: oracle.run_fed_exp(p, COHORTS, 0.1, 1e-3),
    ),
    "fedbuff": (
        partial(build_fed_buff, max_staleness=2),
        sgd(0.1),
        sgd(0.8),
        lambda p: oracle.run_fed_buff(
            p,
            [[*zip(*r, strict=True)] for r in zip(COHORTS, STALENESS, strict=True)],
            PLAIN_SGD,
            0.8,
        ),
    ),
    "fedper": (
        partial(private_layers.build_fed_per, layers=1),
        sgd(0.1),
        None,
        lambda p: split_head(oracle.run_fed_per(p, COHORTS, PLAIN_SGD, IS_HEAD)),
    ),
    "ditto": (
        partial(build_ditto, mu=0.5),
        sgd(0.1),
        None,
        lambda p: oracle.run_ditto(p, COHORTS, PLAIN_SGD, 0.5),
    ),
    "local": (
        lambda parts: private_layers.build_local_baseline(parts.model, parts.client_optimizer),
        sgd(0.1, 0.9),
        None,
        lambda p: (np.zeros(0), oracle.run_local(p, COHORTS, MOMENTUM_SGD)),
    ),
}


def train_cohorts(federation, **settings):
    state, metrics = federation.train(COHORTS, staleness=STALENESS, **settings)
    return state, metrics, [federation.states[client] for client in range(len(CLIENTS))]


def assert_executors_agree(federation):
    actual = train_cohorts(federation, workers=2)
    assert_same(actual, train_cohorts(federation, workers=1))
    assert_same(actual, train_cohorts(federation, runtime=fx.Reference), 1e-5)
    return actual


@pytest.mark.parametrize("name", CASES)
def test_algorithm_on_each_executor_equals_numpy_oracle(name):
    algorithm, client, server, run_oracle = CASES[name]
    federation = FederationHarness(
        build_network(), CLIENTS, client, server, BATCH_SIZE, EPOCHS, algorithm=algorithm
    )
    expected = run_oracle(create_problem(flatten_weights(federation.model.initial)))
    weights, *oracle_states = expected if isinstance(expected, tuple) else [expected]
    state, _, client_states = assert_executors_agree(federation)
    assert federation.outcome.lowerings == ("reference",)
    assert_same(flatten_weights([np.zeros(0), state.weights]), weights, 2e-5)
    if oracle_states:
        assert_same(
            list(map(flatten_weights, client_states)),
            [oracle_states[-1][client] for client in range(5)],
            2e-5,
        )
    if name == "scaffold":
        assert_same(
            flatten_weights(state.own),
            np.mean(list(map(flatten_weights, client_states)), axis=0),
            1e-5,
        )


@pytest.mark.skipif(get_backend_name() != "tensorflow", reason="lowerings are TensorFlow's")
@pytest.mark.parametrize("name", ["scaffold", "ditto", "mimelite"])
def test_algorithm_with_state_or_two_loops_when_vectorized_equals_graph(name):
    algorithm, client, server, _ = CASES[name]
    federation = FederationHarness(
        build_network(), CLIENTS, client, server, BATCH_SIZE, EPOCHS, algorithm=algorithm
    )
    actual = train_cohorts(federation, lowering="vectorized")
    assert federation.outcome.lowerings == ("vectorized",)
    assert_same(actual, train_cohorts(federation, lowering="graph"), 1e-5)


def test_fed_exp_with_diverging_clients_takes_longer_step_than_mean():
    def measure_step(epsilon):
        algorithm = partial(build_fed_exp, epsilon=epsilon)
        federation = FederationHarness(build_network(), CLIENTS, algorithm=algorithm)
        state, _ = federation.train([range(5)])
        return flatten_weights(federation.model.initial) - flatten_weights(state.weights)

    step, mean_step = measure_step(1e-6), measure_step(1e9)
    step_size = step @ mean_step / (mean_step @ mean_step)
    assert step_size > 1.1
    assert_same(step, step_size * mean_step, 1e-5)


def test_fed_bn_keeps_batch_norm_at_each_client():
    def compute_batch_norm_gradient(weights, batch):
        (x, y), (gamma, beta, w, b) = batch, np.split(weights, [4, 8, 20])
        normal = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3)
        logit_gradient = compute_logit_gradient((normal * gamma + beta) @ w.reshape(4, 3) + b, y)
        input_gradient = logit_gradient @ w.reshape(4, 3).T
        return flatten_weights(
            [
                (input_gradient * normal).sum(0),
                input_gradient.sum(0),
                (normal * gamma + beta).T @ logit_gradient,
                logit_gradient.sum(0),
            ]
        )

    layer = keras.layers.BatchNormalization(momentum=0.5)
    federation = FederationHarness(
        build_dense_model(layer), CLIENTS, epochs=EPOCHS, algorithm=private_layers.build_fed_bn
    )
    problem = create_problem(
        flatten_weights(federation.model.initial.trainable), compute_batch_norm_gradient
    )
    is_local = np.arange(23) < 8
    weights, expected = oracle.run_fed_per(problem, COHORTS, PLAIN_SGD, is_local)
    state, _, client_states = assert_executors_agree(federation)
    assert_same(flatten_weights(state.weights), weights[~is_local], 2e-5)
    for client, client_state in enumerate(client_states):
        assert_same(flatten_weights(client_state.trainable), expected[client][is_local], 2e-5)
        mean = np.zeros(4)
        for x, _ in problem.batches(client) * sum(client in cohort for cohort in COHORTS):
            mean = (mean + x.mean(0)) / 2
        assert_same(client_state.statistics[0], mean, 1e-5)


def test_pooled_baseline_keeps_optimizer_state_across_rounds():
    def build_algorithm(parts):
        return build_pooled_baseline(parts.model, parts.client_optimizer)

    federation = FederationHarness(
        build_network(), CLIENTS[2:3], sgd(0.1, 0.9), epochs=EPOCHS, algorithm=build_algorithm
    )
    problem, optimizer = create_problem(None, clients=CLIENTS[2:3]), MOMENTUM_SGD()
    weights = flatten_weights(federation.model.initial)
    for batch in problem.batches(0) * 3:
        weights = optimizer.step(weights, compute_gradient(weights, batch))
    actual = federation.train([[0]] * 3, workers=2)
    assert_same(flatten_weights(actual[0].weights), weights, 2e-5)
    assert_same(actual, federation.train([[0]] * 3, workers=1))
    assert_same(actual, federation.train([[0]] * 3, runtime=fx.Reference), 1e-5)


def test_fed_prox_with_zero_mu_and_schedule_equals_fed_avg():
    halving = apply_schedule(sgd(0.1), rounds=2, decay=0.5)
    actual = FederationHarness(
        build_network(), CLIENTS, halving, algorithm=partial(build_fed_prox, mu=0)
    ).train(COHORTS[:2])
    plain = FederationHarness(build_network(), CLIENTS)
    state = plain.train(COHORTS[:1])[0]
    slower = state._replace(numbers=state.numbers | {"client": {"lr": 0.05}})
    assert_same(actual[0].weights, plain.train(COHORTS[1:2], slower)[0].weights, 1e-6)


def test_fed_buff_after_skipped_round_stores_its_weights():
    federation = FederationHarness(
        build_network(),
        generate_clients([5, 0]),
        algorithm=partial(build_fed_buff, max_staleness=3),
    )
    state, _ = federation.train([[0], [1]])
    assert_same([past[2] for past in state.own.trainable], state.weights.trainable)


def test_client_with_nan_loss_keeps_previous_state():
    clients = generate_clients([5, 6])
    clients[1][0][0] = np.nan
    federation = FederationHarness(build_network(), clients, algorithm=build_scaffold)
    state, _ = federation.train([[0, 1]])
    assert not flatten_weights(federation.states[1]).any()
    assert_same(flatten_weights(state.own), flatten_weights(federation.states[0]) / 2, 1e-6)


@pytest.mark.parametrize(
    ("algorithm", "client", "message"),
    [
        (build_scaffold, adam(0.1), "only for client_optimizer=sgd"),
        (build_mime_lite, sgd(0.1), "momentum"),
        (private_layers.build_fed_bn, sgd(0.1), "needs a model with a BatchNormalization"),
        (partial(private_layers.build_fed_per, layers=2), sgd(0.1), "must be below 2"),
    ],
)
def test_algorithm_with_unsupported_components_raises_usage_error(algorithm, client, message):
    with pytest.raises(fx.UsageError, match=message):
        FederationHarness(build_network(), CLIENTS, client, algorithm=algorithm)
