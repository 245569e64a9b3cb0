"""A padded batch with its row mask gives the results of plain Keras on the real rows."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops, tree
from support import FederationHarness, assert_same, build_dense_model, generate_clients

import fedexp as fx
from fedexp.core.backend import get_backend, get_backend_name
from fedexp.core.types.definitions import TensorType
from fedexp.data.batches import batches
from fedexp.data.store import Store
from fedexp.learning.evaluation import build_federated_evaluation, build_metrics
from fedexp.learning.models.keras_adapter import Model
from fedexp.learning.models.task import Task

pytestmark = [
    pytest.mark.jax,
    pytest.mark.skipif(get_backend_name() != "jax", reason="needs --backend=jax"),
]

ROW_COUNT, BATCH_SIZE = 3, 4
RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(ROW_COUNT, 2)).astype("float32")
SEQUENCES = RNG.normal(size=(ROW_COUNT, BATCH_SIZE, 2)).astype("float32")
IMAGES = RNG.normal(size=(ROW_COUNT, 4, 4, 2)).astype("float32")
TOKENS = np.array([[1, 2, 0, 0], [2, 1, 1, 0], [1, 1, 2, 2]], "int32")
LABELS = np.array([0, 2, 1], "int32")
ROW_WEIGHTS = np.array([0.5, 2, 3], "float32")
TOKEN_WEIGHTS = (TOKENS * ROW_WEIGHTS[:, None]).astype("float32")


def create_crossentropy(**settings):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **settings)


def create_model(apply_layers, batch, loss="mse", task=None, **compile_arguments):
    """Returns the `Model` that applies `apply_layers` and then a dense layer with 3 outputs."""
    inputs = keras.Input(batch["x"].shape[1:], dtype=batch["x"].dtype)
    model = keras.Model(
        inputs, tree.map_structure(lambda x: layers.Dense(3)(x), apply_layers(inputs))
    )
    model.compile(loss=loss, **compile_arguments)
    batch_type = {
        name: tree.map_structure(lambda x: TensorType(x.dtype, (None, *x.shape[1:])), value)
        for name, value in batch.items()
    }
    return Model(model, batch_type, task)


def chain_layers(*stack):
    def apply_layers(x):
        for layer in stack:
            x = layer(x)
        return x

    return apply_layers


def compute_step(model, batch, mask):
    """Returns the gradients, loss, statistics and totals. Without `mask`, Keras is unmodified."""
    import jax

    from fedexp.backends.jax.assertions import collect_assertions

    def compute_loss(trainable):
        weights, key = model.initial._replace(trainable=trainable), ops.ones((), "uint64")
        inputs = tree.map_structure(ops.convert_to_tensor, batch)
        forward = model.forward(weights, inputs, key, mask, training=True)
        return forward.loss, forward[:3]

    def compute_gradients(trainable):
        return collect_assertions(get_backend().compute_gradients, compute_loss, trainable)[0]

    return jax.jit(compute_gradients)(model.initial.trainable)


def pad_batch(batch):
    """Returns `batch` with its first row repeated, and the row mask."""
    padded = tree.map_structure(lambda x: x[[0, 1, 2, 0]], batch)
    return padded, ops.arange(BATCH_SIZE) < ROW_COUNT


def assert_padding_invisible(model, batch):
    assert model.takes_mask
    actual = compute_step(model, *pad_batch(batch))
    expected = compute_step(model, batch, None)
    for pair in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


class GatedLayer(layers.Layer):
    """Merges the row and step axes, and assigns, sorts and reverses within a row."""

    def call(self, x):
        merged = ops.reshape(x, [-1, x.shape[-1]])
        gates = ops.reshape(ops.softmax(merged), ops.shape(x))
        gates = ops.convert_to_tensor(gates).at[:, 0].set(x[:, 1])
        return ops.cumsum(gates * ops.flip(x, 1), 1) + ops.sort(x, 1)[:, :1]


def apply_attention(x):
    heads = layers.Reshape((4, 1, 2))(x + layers.Dense(2, "gelu")(x))
    x = x + layers.Reshape((4, 2))(ops.dot_product_attention(heads, heads, heads))
    x = layers.MultiHeadAttention(2, 2, dropout=0.5)(x, x, use_causal_mask=True)
    return layers.LayerNormalization()(x)[:, 0]


LAYER_CASES = {
    "convolution": lambda: (
        IMAGES,
        chain_layers(
            layers.RandomTranslation(0.2, 0.2),
            layers.Conv2D(2, 2, activation="relu"),
            layers.GroupNormalization(2),
            layers.ZeroPadding2D(),
            layers.MaxPool2D(2, 1),
            layers.Conv2DTranspose(2, 2),
            layers.AveragePooling2D(2, padding="same"),
            layers.GlobalAveragePooling2D(),
        ),
    ),
    "dropout": lambda: (
        SEQUENCES,
        chain_layers(
            layers.Dropout(0.5),
            layers.SpatialDropout1D(0.3),
            layers.GaussianNoise(1.0),
            layers.Flatten(),
        ),
    ),
    "batch_norm": lambda: (
        IMAGES,
        chain_layers(
            layers.BatchNormalization(axis=1, momentum=0.5),
            layers.Flatten(),
            layers.Dense(2),
            layers.BatchNormalization(momentum=0.5, renorm=True),
        ),
    ),
    "masked_recurrence": lambda: (
        TOKENS,
        chain_layers(
            layers.Embedding(3, 2, mask_zero=True),
            layers.BatchNormalization(momentum=0.5),
            layers.Bidirectional(layers.GRU(2, return_sequences=True)),
            layers.LSTM(2, dropout=0.5),
        ),
    ),
    "attention": lambda: (SEQUENCES, apply_attention),
    "custom": lambda: (
        SEQUENCES,
        chain_layers(layers.TimeDistributed(layers.Dense(2)), GatedLayer(), layers.Flatten()),
    ),
}


@pytest.mark.parametrize("name", LAYER_CASES)
def test_forward_with_padded_layer_input_equals_unpadded(name):
    inputs, apply_layers = LAYER_CASES[name]()
    batch, task = {"x": inputs, "y": LABELS}, Task("multiclass", "logits", "indices", 3)
    assert_padding_invisible(create_model(apply_layers, batch, create_crossentropy(), task), batch)


@pytest.mark.parametrize(
    ("reduction", "weight", "mask_zero", "ignore_class"),
    [
        ("sum_over_batch_size", None, False, None),
        ("sum_over_batch_size", ROW_WEIGHTS, True, 1),
        ("mean", TOKEN_WEIGHTS, False, 2),
        ("sum", ROW_WEIGHTS, True, None),
        ("none", None, False, 1),
        ("mean_with_sample_weight", None, True, None),
        ("mean_with_sample_weight", TOKEN_WEIGHTS, False, None),
    ],
)
def test_forward_with_padded_token_loss_equals_unpadded(reduction, weight, mask_zero, ignore_class):
    batch = {"x": TOKENS, "y": TOKENS[::-1]} | ({} if weight is None else {"weight": weight})
    loss = create_crossentropy(reduction=reduction, ignore_class=ignore_class)
    model = create_model(layers.Embedding(3, 2, mask_zero=mask_zero), batch, loss)
    assert_padding_invisible(model, batch)


def compute_quantile_loss(labels, outputs):
    return ops.maximum(0.9 * (labels - outputs), 0.1 * (outputs - labels))


def test_forward_with_padded_outputs_and_losses_equals_unpadded():
    output_losses = [
        losses.CategoricalFocalCrossentropy(from_logits=True),
        losses.CosineSimilarity(reduction="sum"),
        losses.Dice(axis=1),
        "log_cosh",
        "squared_hinge",
        compute_quantile_loss,
    ]
    batch = {"x": VECTORS, "y": (np.eye(3, dtype="float32"),) * len(output_losses)}
    model = create_model(lambda x: [x] * len(output_losses), batch, output_losses)
    assert_padding_invisible(model, batch)


class BatchPenalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x))
        return x


def scan_rows(x):
    return ops.scan(lambda total, row: (total + row,) * 2, ops.zeros(x.shape[1:]), x)[1]


@ops.custom_gradient
def center_gradient(x):
    return x, lambda upstream: upstream - ops.mean(upstream, 0)


def center_tangent(x):
    import jax

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: tangent - tangent.mean(0))
    return identity(x)


ROW_MIXING_FUNCTIONS = {
    "mean": lambda x: x - ops.mean(x, 0),
    "softmax": lambda x: ops.softmax(x, 0),
    "similarity": lambda x: x @ ops.transpose(x) @ x,
    "cumsum": lambda x: ops.cumsum(x, 0),
    "flip": lambda x: ops.flip(x, 0),
    "roll": lambda x: ops.roll(x, 1, 0),
    "sort": lambda x: ops.sort(x, 0),
    "last_row": lambda x: x + x[-1],
    "take": lambda x: ops.take(x, ops.argmax(x, 1), 0),
    "reshape": lambda x: ops.reshape(ops.transpose(x), [-1, 2]),
    "tile": lambda x: ops.reshape(ops.tile(x[:, :1], [2, 1]), [-1, 2]),
    "pool": lambda x: ops.max_pool(x[None], 3, 1, "same")[0],
    "convolution": lambda x: ops.conv(x[None], ops.ones((3, 2, 2)), padding="same")[0],
    "scan": scan_rows,
    "row_count": lambda x: x / ops.shape(x)[0],
    "python_row_count": lambda x: x / len(x),
    "transposed_noise": lambda x: x + keras.random.normal(x.shape[::-1], seed=0).T,
    "assign_first_row": lambda x: x.at[0].set(x[-1]),
    "shuffle": lambda x: keras.random.shuffle(x, seed=0),
    "custom_tangent": center_tangent,
    "custom_gradient": center_gradient,
}
REGRESSION_BATCH = {"x": VECTORS, "y": np.eye(3, dtype="float32")}


@pytest.mark.parametrize("name", ROW_MIXING_FUNCTIONS)
def test_takes_mask_with_row_mixing_function_is_false(name):
    layer = layers.Lambda(ROW_MIXING_FUNCTIONS[name], output_shape=(2,))
    assert not create_model(layer, REGRESSION_BATCH, task=Task()).takes_mask


@pytest.mark.parametrize(
    ("create_layer", "loss"),
    [
        (lambda: layers.Dense(2, activity_regularizer="l2"), "mse"),
        (BatchPenalty, "mse"),
        (layers.Identity, losses.Dice()),
        (layers.Identity, lambda labels, outputs: ops.std(labels - outputs)),
    ],
)
def test_takes_mask_with_loss_over_batch_is_false(create_layer, loss):
    assert not create_model(create_layer(), REGRESSION_BATCH, loss, Task()).takes_mask


def test_takes_mask_with_row_mixing_compute_loss_is_false():
    class MaxErrorModel(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.max(y - y_pred)

    model = MaxErrorModel([keras.Input((2,)), layers.Dense(2)])
    batch_type = dict.fromkeys("xy", TensorType(np.float32, (None, 2)))
    assert not Model(model, batch_type, Task()).takes_mask


def test_takes_mask_with_gpu_is_true_for_lstm(monkeypatch):
    monkeypatch.setattr("keras.src.backend.jax.rnn._is_gpu_available", lambda: True)
    lstm = keras.Sequential([keras.Input(SEQUENCES.shape[1:]), layers.LSTM(2)])
    batch = REGRESSION_BATCH | {"x": SEQUENCES}
    assert create_model(lstm, batch, task=Task()).takes_mask


@pytest.mark.parametrize(
    ("shape", "create_layers"),
    [
        ((3, 3, 1), lambda: [layers.Conv2D(2, 2), layers.BatchNormalization(), layers.Flatten()]),
        ((3, 2), lambda: [layers.Dropout(0.5), layers.LSTM(2)]),
    ],
    ids=["batch_norm", "dropout_lstm"],
)
def test_fed_avg_on_unequal_clients_is_compiled_and_equals_reference(shape, create_layers):
    network = build_dense_model(*create_layers(), shape=shape)
    federation = FederationHarness(network, generate_clients([7, 3, 4], shape))
    cohorts = [[0, 1, 2], [2, 1, 0]]
    actual = federation.train(cohorts)
    assert federation.outcome.lowerings == ("jax",)
    assert_same(actual, federation.train(cohorts, runtime=fx.Reference), 1e-5)


class ErrorSum(keras.Metric):
    """Ignores `sample_weight`."""

    def __init__(self):
        super().__init__(name="error_sum")
        self.total = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(ops.abs(y_true - y_pred)))

    def result(self):
        return self.total.value


def create_token_model(rows):
    embedding, loss = layers.Embedding(3, 2, mask_zero=True), create_crossentropy(ignore_class=1)
    return create_model(embedding, rows, loss, weighted_metrics=["sparse_categorical_accuracy"])


@pytest.mark.parametrize(
    ("rows", "build_model", "entries"),
    [
        (
            {"x": TOKENS, "y": TOKENS[::-1], "weight": ROW_WEIGHTS},
            create_token_model,
            ["f1", "AUC", {"class_name": "MeanIoU", "config": {"num_classes": 3}}],
        ),
        (
            REGRESSION_BATCH,
            lambda rows: create_model(layers.Identity(), rows, metrics=[ErrorSum()]),
            ["rmse", "r2", "R2Score"],
        ),
    ],
    ids=["tokens", "regression"],
)
def test_evaluation_with_metrics_and_padding_equals_full_batch(rows, build_model, entries):
    model, store = build_model(rows), Store.from_clients({"client": rows})
    metrics = build_metrics(model, entries)
    assert metrics
    padded, full = (
        build_federated_evaluation(model, batches(store, size, 1, False, training=False), metrics)
        for size in (2, ROW_COUNT)
    )
    arguments = model.initial, [{"data": "client"}]
    outcome = fx.JaxEngine(stores=[store]).run(padded, arguments)
    assert outcome.lowerings == ("jax",)
    assert_same(outcome.value, fx.Reference(stores=[store]).invoke(full, arguments), 1e-5)


def test_loss_correction_with_padding_equals_unpadded():
    batch = {"x": VECTORS, "y": (LABELS, LABELS)}
    output_losses = [create_crossentropy(ignore_class=1), create_crossentropy()]
    model = create_model(lambda x: [x, x], batch, output_losses)
    (correction,) = build_metrics(model, [])

    @fx.local_computation
    def compute_sums(batch, mask):
        return correction.compute_unpadded_sums(batch, model.keras(batch["x"]), mask)

    expected = correction.compute_sums(batch, model.keras(VECTORS))
    assert_same(compute_sums(*pad_batch(batch)), np.asarray(expected), 1e-5)
