import keras
import numpy as np
import numpy_algorithms as oracle
import pytest
from keras import ops
from support import assert_same

from fedexp.learning.optimizers import adagrad, adam, sgd, yogi
from fedexp.learning.schedules import apply_schedule

pytestmark = pytest.mark.jax

GRADIENTS = np.array([[1.0, 2.0], [-3.0, 0.5], [0.1, 0.2], [0.01, -4.0]], "float32")
INITIAL_WEIGHTS, KERAS = np.array([1.0, -2.0], "float32"), keras.optimizers


def apply_gradients(optimizer, gradients=GRADIENTS):
    weights = (ops.convert_to_tensor(INITIAL_WEIGHTS),)
    state = optimizer.init(weights)
    for gradient in ops.convert_to_tensor(gradients):
        state, weights = optimizer.next(optimizer.rates, state, weights, (gradient,))
    return np.asarray(weights[0])


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        (sgd(0.1, 0.9, weight_decay=0.2), oracle.Sgd(0.1, 0.9, 0.2)),
        (sgd(0.1, 0.9, nesterov=True), oracle.Sgd(0.1, 0.9, nesterov=True)),
        (adam(0.1, 0.9, 0.99, 0.1), oracle.Adam(0.1, 0.9, 0.99, 0.1)),
        (adam(0.1, 0.9, 0.99, 0.1, False), oracle.Adam(0.1, 0.9, 0.99, 0.1, False)),
        (adam(0.1, 0.9, 0.99, 0.1, weight_decay=0.3), oracle.AdamW(0.1, 0.9, 0.99, 0.1, 0.3)),
        (adagrad(0.1, 0.5, 0.1), oracle.Adagrad(0.1, 0.1, 0.5)),
        (yogi(0.1, 0.9, 0.5, 0.1), oracle.Yogi(0.1, 0.9, 0.5, 0.1, True)),
        (yogi(0.1, 0.9, 0.5, 0.1, False), oracle.Yogi(0.1, 0.9, 0.5, 0.1, False)),
    ],
)
def test_optimizer_equals_numpy_oracle(optimizer, reference):
    expected = INITIAL_WEIGHTS.astype(float)
    for gradient in GRADIENTS:
        expected = reference.step(expected, gradient.astype(float))
    assert_same(apply_gradients(optimizer), expected, 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "create_reference"),
    [
        (sgd(0.1, 0.9, True), lambda: KERAS.SGD(0.1, 0.9, True)),
        (adam(0.1, epsilon=1e-12), lambda: KERAS.Adam(0.1, epsilon=1e-12)),
        (adam(0.1, epsilon=1e-12, weight_decay=0.3), lambda: KERAS.AdamW(0.1, 0.3, epsilon=1e-12)),
        (adagrad(0.1, epsilon=1e-12), lambda: KERAS.Adagrad(0.1, 0.0, 1e-12)),
    ],
)
def test_optimizer_equals_keras(optimizer, create_reference):
    reference, variable = create_reference(), keras.Variable(INITIAL_WEIGHTS)
    for gradient in ops.convert_to_tensor(GRADIENTS):
        reference.apply([gradient], [variable])
    assert_same(apply_gradients(optimizer), variable.numpy(), 1e-5)


@pytest.mark.parametrize("optimizer", [sgd(0.1), sgd(0.1, 0.9), sgd(0.1, 0.5, nesterov=True)])
@pytest.mark.parametrize("steps", [0, 1, 7])
def test_effective_step_size_equals_distance_along_constant_gradient(optimizer, steps):
    distance = INITIAL_WEIGHTS - apply_gradients(optimizer, np.ones((steps, 2), "float32"))
    assert_same(optimizer.compute_effective_step_size(optimizer.rates, steps), distance[0], 1e-5)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 2}, [1 / 3, 2 / 3, 1, 0.5]),
        ({"schedule": "inverse_sqrt"}, np.arange(1, 5) ** -0.5),
        ({"decay": 0.5, "warmup": 1}, [0.5, 1, 0.5, 0.25]),
    ],
)
def test_schedule_scales_learning_rate_by_round(settings, factors):
    optimizer = apply_schedule(sgd(2.0), rounds=4, **settings)
    rates = [optimizer.get_round_rates(optimizer.rates, round_) for round_ in range(1, 5)]
    assert_same(rates, [{"lr": 2 * factor} for factor in factors], 1e-6)
