"""Small datasets and models, and their evaluation in unequal batches, for tests of scores."""

import keras
import numpy as np
from keras import layers, losses, ops, tree

import fedexp as fx
from fedexp.core.backend import get_backend_name
from fedexp.core.types.definitions import TensorType
from fedexp.learning.evaluation import (
    build_metrics,
    compute_results,
    merge_totals,
)
from fedexp.learning.models import model_loading
from fedexp.learning.models.keras_adapter import Model

ROW_COUNT = 24
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, 4)).astype("float32")
SEQUENCES = RNG.normal(size=(ROW_COUNT, 5, 4)).astype("float32")
INDICES = RNG.integers(0, 3, ROW_COUNT, "int32")
ONE_HOT = np.eye(3, dtype="float32")[INDICES]
BINARY = np.int32(RNG.random(ROW_COUNT) < 0.3)
MULTI_HOT = np.int32(RNG.random((ROW_COUNT, 3)) < [0.5, 0.3, 0])
VALUES = RNG.uniform(1, 5, ROW_COUNT).astype("float32")
TOKENS = RNG.integers(0, 3, (ROW_COUNT, 5), "int32")
TOKEN_WEIGHTS = np.float32(np.arange(5) < RNG.integers(1, 6, (ROW_COUNT, 1)))


def wrap_loss(function, **settings):
    """Returns a custom loss, which task inference has to probe."""
    return lambda y, output: 2 * function(y, output, **settings)


SPARSE_LOGITS = wrap_loss(losses.sparse_categorical_crossentropy, from_logits=True)
ONE_HOT_LOGITS = wrap_loss(losses.categorical_crossentropy, from_logits=True)
BINARY_LOGITS = wrap_loss(losses.binary_crossentropy, from_logits=True)


def build_network(loss, units, activation=None, x=X, tail=(), **compile_arguments):
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(units, activation), *tail])
    network.compile(loss=loss, **compile_arguments)
    return network


def evaluate_in_batches(network, y, entries=(), x=X, scale=(0.0, 1.0), **weight):
    """Returns the task, and the scores pooled over batches of 1, 6 and 17 rows."""
    rows = {"x": x, "y": y, **weight}
    batch_type = {name: tree.map_structure(get_column_type, rows[name]) for name in rows}
    model = Model(model_loading.prepare_model(network, x[:2], classes=3), batch_type)
    metrics = build_metrics(model, entries, scale)

    def score_batch(totals, batch):
        forward = model.forward(model.initial, batch, ops.zeros((), "uint64"), training=False)
        sums = [metric.compute_sums(batch, forward.prediction) for metric in metrics]
        return merge_totals(metrics, totals, (forward.totals, sums))

    def compute_scores(totals):
        return compute_results(metrics, totals)

    if get_backend_name() == "jax":  # eager JAX would compile each operation separately
        score_batch, compute_scores = map(fx.local_computation, (score_batch, compute_scores))
    totals = model.scoring.zeros, [metric.zeros for metric in metrics]
    for indices in np.split(np.arange(ROW_COUNT), [1, 7]):
        batch = tree.map_structure(lambda column, i=indices: ops.convert_to_tensor(column[i]), rows)
        totals = score_batch(totals, batch)
    return model.task, {name: float(score) for name, score in compute_scores(totals).items()}


def get_column_type(column):
    return TensorType(column.dtype, [None, *column.shape[1:]])
