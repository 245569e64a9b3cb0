"""Each use of Keras's private API. A failure means that a Keras release has changed it."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from fedexp.backends import keras_private_api
from fedexp.core.model_support import get_model_support

pytestmark = pytest.mark.jax
X = np.ones((2, 4), "float32")


def create_dense(**settings):
    return layers.Dense(3, kernel_initializer="ones", **settings)


def build_two_output_model(**compile_arguments):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, [create_dense(name=name)(inputs) for name in ("b", "a")])
    model.compile(loss=["mse", "mae"], **compile_arguments)
    return model


def test_list_layers_with_nested_model_returns_each_layer_once():
    dense = create_dense()
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    outer.shared_layer = dense
    assert keras_private_api.list_layers(outer)[:3] == [outer, inner, dense]
    assert keras_private_api.list_layers(outer).count(dense) == 1


def test_get_direct_weights_excludes_sublayers():
    normalization = layers.BatchNormalization()
    model = keras.Sequential([keras.Input((4,)), normalization])
    assert keras_private_api.get_direct_weights(model) == []
    names = [weight.name for weight in keras_private_api.get_direct_weights(normalization)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]


def test_get_mask_after_masking_layer_returns_its_mask():
    output = layers.Masking()(np.array([[[1.0], [0.0]]], "float32"))
    assert np.asarray(keras_private_api.get_mask(output)).tolist() == [[True, False]]
    assert keras_private_api.get_mask(ops.convert_to_tensor(X)) is None


def test_set_mask_excludes_rows_from_loss():
    prediction = ops.convert_to_tensor([[1.0], [9.0]])
    keras_private_api.set_mask(prediction, ops.convert_to_tensor([True, False]))
    assert float(losses.MeanSquaredError()(np.zeros((2, 1)), prediction)) == 1


@pytest.mark.filterwarnings("ignore:.*does not represent logits")
def test_cached_logits_after_softmax_reach_loss_only_if_backend_recovers_them():
    logits, loss = ops.convert_to_tensor([[0.0, 3.0]]), losses.CategoricalCrossentropy(True)
    probabilities, labels = keras.activations.softmax(logits), np.array([[1.0, 0.0]])
    assert keras_private_api.has_cached_logits(probabilities)
    assert not keras_private_api.has_cached_logits(logits)
    is_recovered = float(loss(labels, probabilities)) == float(loss(labels, logits))
    assert is_recovered == get_model_support().recovers_logits


def test_override_recurrent_loop_applies_only_within_context():
    layer, calls = layers.GRU(1, kernel_initializer="ones", recurrent_initializer="ones"), []

    def record_loop(layer, sequences, initial_state, mask, training=False):
        calls.append(sequences.shape)
        return keras_private_api.run_recurrent_loop(layer, sequences, initial_state, mask, training)

    with keras_private_api.override_recurrent_loop(layer, record_loop):
        output = layer(X[..., None])
    np.testing.assert_array_equal(output, layer(X[..., None]))
    assert calls == [(2, 4, 1)]


def test_resolve_loss_with_crossentropy_chooses_by_shapes():
    loss = keras_private_api.resolve_loss("crossentropy", np.zeros(2), np.zeros((2, 3)))
    assert keras_private_api.get_loss_function(loss) is losses.sparse_categorical_crossentropy


def test_get_function_arguments_of_builtin_loss_returns_its_settings():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=7)
    arguments = keras_private_api.get_function_arguments(loss)
    assert (arguments["from_logits"], arguments["ignore_class"], arguments["axis"]) == (True, 7, -1)


def test_compute_loss_supports_override_without_training_parameter():
    class OverridingModel(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return x, y, y_pred, sample_weight

    assert keras_private_api.compute_loss(OverridingModel(), 1, 2, 3, 4, True) == (1, 2, 3, 4)


def test_sum_additional_losses_adds_regularizers():
    dense = create_dense(kernel_regularizer=keras.regularizers.L1(0.5))
    model = keras.Sequential([keras.Input((4,)), dense])
    assert float(keras_private_api.sum_additional_losses(model)) == 6


def test_list_output_losses_returns_path_loss_and_weight():
    model = build_two_output_model(loss_weights=[2.0, 3.0])
    model.compute_loss(X, model(X), model(X))
    actual = [(x.path, x.loss.name, x.weight) for x in keras_private_api.list_output_losses(model)]
    assert actual == [((0,), "mse", 2.0), ((1,), "mae", 3.0)]


def test_get_compile_arguments_returns_what_compile_received():
    arguments = {"loss_weights": [2.0, 3.0], "metrics": ["mse", "mae"], "weighted_metrics": None}
    assert keras_private_api.get_compile_arguments(build_two_output_model(**arguments)) == arguments
    assert keras_private_api.get_compile_arguments(keras.Sequential()) == dict.fromkeys(arguments)


def test_build_compiled_metrics_returns_each_with_its_output():
    assert not keras_private_api.has_compiled_metrics(build_two_output_model())
    model = build_two_output_model(metrics={"a": ["mae"]}, weighted_metrics={"b": ["mse"]})
    assert keras_private_api.has_compiled_metrics(model)
    metrics = keras_private_api.build_compiled_metrics(model, model(X), model(X))
    actual = [(metric.name, *fields) for metric, *fields in metrics]
    assert actual == [("mae", 1, "a", False), ("mse", 0, "b", True)]
    assert keras_private_api.flatten_outputs(model, {"a": 1, "b": 0}) == [0, 1]


@pytest.mark.parametrize("metric_class", [keras.metrics.AUC, keras.metrics.BinaryCrossentropy])
@pytest.mark.parametrize("from_logits", [False, True])
def test_expects_logits_returns_from_logits(metric_class, from_logits):
    assert keras_private_api.expects_logits(metric_class(from_logits=from_logits)) == from_logits


def test_to_snake_case_splits_acronym_and_words():
    assert keras_private_api.to_snake_case("SparseTopKAccuracy") == "sparse_top_k_accuracy"


def test_observe_lookups_sees_embedding_only_within_context():
    embedding, calls = layers.Embedding(5, 2, "ones"), []

    def record_lookup(table, indices, axis):
        calls.append((tuple(table.shape), np.asarray(indices).tolist(), axis))

    with keras_private_api.observe_lookups(record_lookup):
        embedding(np.array([3], "int32"))
    embedding(np.array([4], "int32"))
    assert calls == [((5, 2), [3], 0)]


def test_observe_sparse_crossentropy_sees_ignored_labels_as_zero():
    calls = []

    def record_labels(labels, output, from_logits, axis):
        calls.append((np.asarray(labels).tolist(), tuple(output.shape), axis))

    with keras_private_api.observe_sparse_crossentropy(record_labels):
        losses.SparseCategoricalCrossentropy(ignore_class=-1)(np.array([3, -1]), X)
    assert calls == [([3, 0], (2, 4), -1)]


def test_observe_variable_initialization_precedes_initializer():
    events = []

    def initialize_zeros(shape, dtype):
        events.append("initialize")
        return ops.zeros(shape, dtype)

    def record_shape(variable, initializer):
        events.append(tuple(variable.shape))

    with keras_private_api.observe_variable_initialization(record_shape):
        keras.Variable(initialize_zeros, (2, 4))
    assert events == [(2, 4), "initialize"]


def test_weight_loss_values_applies_weight_and_mask():
    values, weight, mask = np.ones(2, "float32"), np.array([2.0, 3.0]), np.array([True, False])
    terms, weights = keras_private_api.weight_loss_values(5 * values, weight, mask, "float32")
    assert np.array([terms, weights]).tolist() == [[10, 0], [2, 0]]


def test_override_loss_reduction_applies_only_within_context():
    def get_reduction(values, sample_weight, mask, reduction, dtype):
        return reduction

    loss = losses.MeanSquaredError(reduction="sum")
    with keras_private_api.override_loss_reduction(get_reduction):
        assert loss(X, X) == "sum"
    assert float(loss(X, X)) == 0


def test_override_hinge_labels_replaces_labels():
    with keras_private_api.override_hinge_labels(lambda labels: -labels):
        assert float(losses.Hinge()(np.ones((1, 1)), np.ones((1, 1)))) == 2


def test_override_batch_moments_sets_moving_statistics():
    def get_moments(layer, inputs, mask):
        return 3 * ops.ones(4), 5 * ops.ones(4)

    layer = layers.BatchNormalization(momentum=0)
    with keras_private_api.override_batch_moments(get_moments):
        layer(X, training=True)
    assert [weight[0] for weight in layer.get_weights()[2:]] == [3, 5]


def test_allow_tensor_learning_rates_applies_only_within_context():
    rate = ops.convert_to_tensor(0.25)
    with keras_private_api.allow_tensor_learning_rates():
        assert float(keras.optimizers.SGD(rate).learning_rate.numpy()) == 0.25
    with pytest.raises(ValueError, match="learning_rate"):
        keras.optimizers.SGD(rate)
