"""A user's module of `_target_` functions. The fixture `project` copies it as `own.py`."""

import functools

import keras
import numpy as np
import tensorflow as tf

import fedexp as fx
from fedexp.aggregators.base import Aggregator, scale_tensors
from fedexp.aggregators.mean import build_mean_aggregator
from fedexp.data.dataset import Dataset, Examples
from fedexp.learning.rounds import Recipe, algorithm

FROM_ZERO = fx.federated_computation(lambda: fx.federated_value(0, fx.SERVER))


def load_sites(gaps=0):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
    y, names = (x[:, 0] > 0).astype("int32"), np.repeat(["a,b (c)", "=1+1", "007", "7"], 10)
    train = x.copy()
    train[: 10 * gaps] = np.nan
    return Dataset(Examples(train, y, names), Examples(x, y, names))


def build_network(input_shape, classes, width):
    stack = [
        keras.layers.Dense(width),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.1),
    ]
    return keras.Sequential([keras.Input(input_shape), *stack, keras.layers.Dense(classes)])


def build_first_batch_reader(store, size):
    @fx.federated_computation(tf.string)
    def read_first_batch(client):
        return fx.tf_computation(lambda data: data.take(1))(
            fx.read_batches(store, client, batch_size=size)
        )

    return read_first_batch


def build_row_counter(batch_type):
    @fx.federated_computation(
        fx.parse_type("int32@SERVER"), fx.FederatedType(fx.SequenceType(batch_type), fx.CLIENTS)
    )
    def next_(state, data):
        rows = fx.federated_sum(
            fx.sequence_reduce(data, 0, lambda n, batch: n + tf.size(batch["y"]))
        )
        return fx.federated_map(tf.add, (state, rows)), {"rows": rows}

    return fx.IterativeProcess(FROM_ZERO, next_)


def build_unkeyed_process():
    def add_noise(x):
        return tf.cast(x, tf.float32) + tf.random.normal(())

    next_ = fx.federated_computation(
        lambda state, data: (state, fx.federated_sum(fx.federated_map(add_noise, data))),
        fx.parse_type("<int32@SERVER,{int32}@CLIENTS>"),
    )
    return fx.IterativeProcess(FROM_ZERO, next_)


def load_labelled_rows(kind):
    x = np.random.default_rng(0).normal(size=(200, 3))
    positive = x[:, :1] > 0
    y = {
        "several": 2 * x,
        "column": positive.astype(int),
        "bool": positive,
        "signs": 2 * positive - 1,
    }
    return Dataset(*[Examples(x.tolist(), y[kind])] * 2)


def build_unsaveable_model(classes):
    class Network(keras.Model):
        def __init__(self, head):
            super().__init__()
            self.head = head["layer"]()

        def call(self, x):
            return self.head(x)

    return Network({"layer": functools.partial(keras.layers.Dense, classes)})


def load_two_input_rows():
    rng = np.random.default_rng(0)
    x = {"tokens": rng.integers([1, 0, 0], 4, (60, 3)), "age": rng.normal(size=(60, 1))}
    y = {"kind": x["tokens"][:, 0] % 2, "cost": 2 * x["age"]}
    return Dataset(*[Examples(x, y, weights=rng.uniform(0, 2, 60))] * 2)


def build_two_headed_model(input_shape):
    inputs = {name: keras.Input(shape, name=name) for name, shape in input_shape.items()}
    embedded = keras.layers.Embedding(4, 2, mask_zero=True)(inputs["tokens"])
    joined = keras.layers.Concatenate()(
        [keras.layers.GlobalAveragePooling1D()(embedded), inputs["age"]]
    )
    heads = {
        "kind": keras.layers.Dense(2, "softmax", name="kind"),
        "cost": keras.layers.Dense(1, name="cost"),
    }
    model = keras.Model(inputs, {name: head(joined) for name, head in heads.items()})
    losses = {"kind": "sparse_categorical_crossentropy", "cost": "mse"}
    model.compile(
        loss=losses,
        loss_weights={"kind": 1, "cost": 0.5},
        metrics={"kind": ["accuracy"]},
        weighted_metrics={"cost": ["mae"]},
    )
    return model


RECORDED_GRADIENTS = []


def build_recording_algorithm(parts):
    def record_gradients(gradients, weights, given):
        if tf.executing_eagerly():
            RECORDED_GRADIENTS.append(gradients[0].numpy())
        return gradients

    return algorithm(
        parts, Recipe(functools.partial(parts.learner.train, correct=record_gradients))
    )


def build_leaky_aggregator(inner):
    """Scales the result by the largest weight, which no mechanism has seen."""

    def next_(state, updates, weights, keys):
        aggregate = inner.next(state, updates, weights, keys)
        return aggregate._replace(
            result=fx.federated_map(scale_tensors, (aggregate.result, fx.federated_max(weights)))
        )

    return Aggregator(inner.init, next_)


def build_visit_counter(batch_type):
    def next_(state, data, client_states):
        visits = fx.federated_map(lambda count: count + 1, client_states)
        return state, fx.federated_zip({"state": visits, "visits": visits})

    types = "int32@SERVER", f"{{{batch_type}*}}@CLIENTS", "{int32}@CLIENTS"
    return fx.IterativeProcess(
        FROM_ZERO, fx.federated_computation(next_, *map(fx.parse_type, types))
    )


def build_rescaled_fed_avg(parts):
    """FedAvg, with updates as long as a rate of 0.1 would give."""
    factor = 0.1 / parts.client_optimizer.rates["lr"]

    def rescale_update(state, means):
        return tf.nest.map_structure(lambda leaf: leaf * factor, means.update), state.own

    return algorithm(parts, Recipe(parts.learner.train, rescale_update))


def build_percent_metric_aggregator():
    def next_(*arguments):
        aggregate = build_mean_aggregator().next(*arguments)
        return aggregate._replace(metrics={"w%": aggregate.count})

    return Aggregator(tuple, next_)


def build_long_type_process():
    """A process whose type is longer than MLflow lets a tag be."""
    state = {f"{'long' * 100}_{index}": 0 for index in range(25)}
    initialize = fx.federated_computation(lambda: fx.federated_value(state, fx.SERVER))
    types = initialize.type_signature.result, fx.parse_type("{int32}@CLIENTS")
    return fx.IterativeProcess(initialize, fx.federated_computation(lambda s, _: s, *types))


def build_private_sum(aggregator):
    initialize = fx.federated_computation(lambda: fx.federated_value(aggregator.init(), fx.SERVER))

    def next_(state, data):
        values = fx.federated_map(lambda x: tf.cast(x, tf.float32), data)
        aggregate = aggregator.next(state, values, values, data)
        return fx.federated_zip(aggregate.state), aggregate.result

    parameters = initialize.type_signature.result, fx.parse_type("{int32}@CLIENTS")
    return fx.IterativeProcess(initialize, fx.federated_computation(next_, *parameters))
