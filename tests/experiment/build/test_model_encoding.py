"""The data's encoding, the metrics and the predictions all follow the model's loss."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import train_experiment

import fedexp as fx
from fedexp.experiment.artifacts.personal_models import write_personal_models
from fedexp.experiment.artifacts.prediction import decode_outputs
from fedexp.experiment.artifacts.preprocessing_file import write_preprocessing
from fedexp.experiment.build.builder import prepare_data
from fedexp.experiment.build.component_factory import ComponentFactory
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.learning.models.task import Task

layers, losses = keras.layers, keras.losses
TABLE = "dataset=table dataset.path=rows.csv dataset.label=y dataset.client=site"
ARRAYS = "dataset=arrays dataset.path=rows.npz partition.clients=1"
CUSTOM_MODEL = f"model._target_={__name__}.pop_network"
IMAGES = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 1), np.uint8)
NETWORKS = []


def pop_network():
    return NETWORKS.pop()


def register_network(loss, *model_layers):
    NETWORKS[:] = [keras.Sequential(model_layers)]
    NETWORKS[0].compile(loss=loss)


def write_table(labels):
    """Writes `rows.csv`, in which the feature `x` is 100 plus the row's index."""
    frame = pd.DataFrame({"x": 100.0 + np.arange(len(labels)), "y": labels, "site": "a"})
    frame.to_csv("rows.csv", index=False)
    return frame


def encode_rows(overrides):
    """Returns the population that a run would train on, without tracing its process."""
    config = compose_config(f"{overrides} {CUSTOM_MODEL}".split())
    return prepare_data(ComponentFactory(config), load_clients(config)).source


def save_for_prediction(training, directory):
    training.experiment.model.to_keras(training.weights).save(directory / "model.keras")
    write_preprocessing(directory, training.experiment)


def create_sparse_loss(**settings):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **settings)


COUNTS = np.arange(30) * 3
LEVELS = np.array([3, 5, 8] * 4)


@pytest.mark.parametrize(
    ("loss", "units", "activation", "labels", "expected"),
    [
        ("mse", 1, None, LEVELS, LEVELS),
        ("mse", 1, None, COUNTS, (COUNTS - COUNTS.mean()) / COUNTS.std()),
        ("mse", 1, "relu", COUNTS, COUNTS),
        ("poisson", 1, None, COUNTS, COUNTS),
        (lambda y, x: abs(y - x), 1, None, COUNTS, (COUNTS - COUNTS.mean()) / COUNTS.std()),
        (lambda y, x: keras.ops.exp(x) - y * x, 1, None, COUNTS, COUNTS),
        ("binary_crossentropy", 1, "sigmoid", COUNTS / 100, COUNTS / 100),
        (create_sparse_loss(), 3, None, LEVELS, [0, 1, 2] * 4),
        (create_sparse_loss(), 10, None, LEVELS, LEVELS),
        (create_sparse_loss(), 30, None, COUNTS, np.arange(30)),
        (create_sparse_loss(ignore_class=-1), 2, None, [-1, 0, 1] * 4, [-1, 0, 1] * 4),
        (create_sparse_loss(ignore_class=255), 2, None, [1, 2, 255] * 4, [0, 1, 255] * 4),
    ],
)
def test_table_labels_with_custom_model_are_encoded_for_its_loss(
    working_directory, loss, units, activation, labels, expected
):
    write_table(labels).to_csv("test.csv", index=False)
    register_network(loss, layers.Dense(units, activation))
    population = encode_rows(f"{TABLE} dataset.test_path=test.csv")
    assert population.train.labels == pytest.approx(np.array(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("loss", "labels", "overrides", "message"),
    [
        ("mse", list("abc") * 4, "", "regression loss, but the label has 3 classes"),
        ("poisson", COUNTS, "dataset.known={y:{mean:5,deviation:2}}", "needs it unscaled"),
    ],
)
def test_labels_incompatible_with_loss_raise_usage_error(
    working_directory, loss, labels, overrides, message
):
    write_table(labels)
    register_network(loss, layers.Dense(1))
    with pytest.raises(fx.UsageError, match=message):
        encode_rows(f"{TABLE} {overrides}")


@pytest.mark.parametrize(
    ("create_layer", "input_range"),
    [
        (lambda: layers.Rescaling(1 / 127.5, -1), 255),
        (lambda: layers.Lambda(lambda x: x / 255), 255),
        (lambda: layers.Normalization(None, 120, 1), 255),
        (lambda: layers.Normalization(None, 0.5, 0.05), 1),
        (lambda: layers.LayerNormalization(axis=[1, 2]), 1),
        (lambda: layers.AveragePooling2D(8, 1, "same"), 1),
    ],
)
def test_autoencoder_with_preprocessing_layer_receives_images_scaled_once(
    working_directory, create_layer, input_range
):
    np.savez("rows.npz", x_train=IMAGES, x_test=IMAGES)
    register_network("mse", create_layer(), layers.Conv2D(1, 1, activation="sigmoid"))
    x, y = encode_rows(f"{ARRAYS} dataset.label=x").train.columns
    assert x == pytest.approx(IMAGES / 255 * input_range, rel=1e-6)
    assert y == pytest.approx(IMAGES / 255, rel=1e-6)


@pytest.mark.parametrize(
    ("transform", "message"), [("normalize", "scale it twice"), ("flip", "not those of its label")]
)
def test_transform_conflicting_with_model_raises_usage_error(working_directory, transform, message):
    np.savez("rows.npz", x=IMAGES, y=IMAGES)
    register_network("mse", layers.Rescaling(1 / 255), layers.Conv2D(1, 1))
    with pytest.raises(fx.UsageError, match=message):
        train_experiment(f"{ARRAYS} {CUSTOM_MODEL} composition.transforms=[{transform}]")


def test_16_bit_images_with_rescaling_model_stay_unscaled(working_directory):
    for index in range(4):
        (working_directory / f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("I;16", (2, 2), 300).save(working_directory / f"images/{index % 2}/{index}.png")
    register_network(
        create_sparse_loss(), layers.Rescaling(1 / 4095), layers.Flatten(), layers.Dense(2)
    )
    population = encode_rows("dataset=images dataset.path=images partition.clients=1")
    assert np.unique(population.train.features).tolist() == [300]


def test_predict_with_normalizing_regression_model_matches_keras_on_raw_rows(working_directory):
    frame = write_table(np.repeat([3, 5, 8], 8))
    register_network("mse", layers.Normalization(mean=111.5, variance=48), layers.Dense(1))
    training, _ = train_experiment(
        f"{TABLE} {CUSTOM_MODEL} rounds=6 sampler=all client_optimizer.lr=0.4"
    )
    save_for_prediction(training, working_directory)
    actual = fx.predict(working_directory, frame).prediction.to_numpy()
    assert actual == pytest.approx(np.ravel(training.experiment.model.keras(frame[["x"]].values)))
    assert np.abs(actual - frame.y).mean() < 1


def test_predict_with_saved_personal_lora_model_matches_trained_weights(working_directory):
    frame = write_table([0, 0, 0, 1] * 6)
    network = keras.Sequential([keras.Input((1,)), layers.Dense(2)])
    network.layers[0].enable_lora(1)
    network.save("lora.keras")
    overrides = "model=keras model.path=lora.keras process=ditto sampler=all client_optimizer.lr=1"
    training, _ = train_experiment(f"{TABLE} {overrides} rounds=2")
    experiment, metrics = training.experiment, training.evaluate_model()
    assert metrics["baseline/accuracy"] == np.mean(experiment.population.stores["test"].labels == 0)
    write_personal_models(working_directory, experiment, training.weights, training.client_states)
    save_for_prediction(training, working_directory)
    scaling = experiment.population.encoder.features[0]
    x = (frame[["x"]].to_numpy() - scaling.mean) / scaling.deviation
    personal_weights = experiment.recipe.personal(
        training.weights, training.client_states.get_state(0)
    )
    for client, weights in ((None, training.weights), ("a", personal_weights)):
        assert all(np.any(weight) for weight in weights.trainable)
        expected = np.asarray(keras.ops.softmax(experiment.model.to_keras(weights)(x)))
        actual = fx.predict(working_directory, frame, client).iloc[:, 1:].to_numpy()
        assert actual == pytest.approx(expected, abs=1e-5)

    expected_predictions = fx.predict(working_directory, frame)
    settings = json.loads((working_directory / "preprocessing.json").read_text())
    del settings["task"], settings["encoder"]["raw_inputs"]
    format_1 = json.dumps(settings | {"format": 1, "output": "class"})
    (working_directory / "preprocessing.json").write_text(format_1)
    assert fx.predict(working_directory, frame).equals(expected_predictions)


@pytest.mark.usefixtures("working_directory")
def test_normalization_with_other_column_order_raises_with_expected_order():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"weight": rng.normal(80, 15, 50), "height": rng.normal(1.7, 0.1, 50)})
    frame.assign(y=rng.normal(size=50), site="a").to_csv("rows.csv", index=False)

    def register_normalized_network():
        normalization = layers.Normalization(mean=[80, 1.7], variance=[225, 0.01])
        register_network("mse", normalization, layers.Dense(1))

    register_normalized_network()
    with pytest.raises(fx.UsageError, match="in the order weight, height"):
        encode_rows(TABLE)
    register_normalized_network()
    population = encode_rows(f"{TABLE} dataset.features=[weight,height]")
    assert population.train.features.mean(axis=0) == pytest.approx([80, 1.7], rel=0.1)


@pytest.mark.usefixtures("working_directory")
def test_numeric_features_with_logarithm_layer_stay_unscaled():
    write_table(COUNTS)
    register_network("mse", layers.Lambda(keras.ops.log1p), layers.Dense(1))
    assert set(encode_rows(TABLE).train.features.ravel()) <= set(range(100, 130))


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("shape", "divisor"), [((10, 4, 4, 1), 65_535), ((10, 4, 4), 65_535), ((10, 2, 8), 1)]
)
def test_uint16_arrays_with_image_shape_are_scaled(shape, divisor):
    x, y = (IMAGES * np.uint16(257)).reshape(shape), np.arange(10) % 2
    np.savez("rows.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    register_network(create_sparse_loss(), layers.Flatten(), layers.Dense(2))
    np.testing.assert_allclose(encode_rows(ARRAYS).train.features, x / divisor, rtol=1e-6)


@pytest.mark.usefixtures("working_directory")
def test_hinge_loss_with_signed_float_labels_predicts_class_names():
    np.savez("rows.npz", x=np.zeros((10, 2)), y=np.array([-1.0, 1.0] * 5))
    register_network("hinge", layers.Dense(1))
    encoder = encode_rows(ARRAYS).encoder
    task = Task("binary", "margins", "indicators")
    predictions = decode_outputs(np.array([[-2.0], [3.0]]), task, encoder)["prediction"]
    assert predictions.tolist() == ["-1", "1"]
