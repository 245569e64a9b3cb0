"""The group `model`: its initial weights, and the built-in image architectures."""

import keras
import numpy as np
import pytest
from support import assert_same, train_experiment

from fedexp.core.prng import derive_keys
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.learning.models import architectures


@pytest.mark.parametrize("model", ["lenet", "cnn model.dropout=0.1"])
def test_built_in_model_after_global_keras_change_has_seeded_weights(model, working_directory):
    np.savez("rows.npz", x=np.zeros((20, 16, 16, 1)), y=np.arange(20) % 2)
    config = compose_config(f"dataset=arrays dataset.path=rows.npz model={model}".split())
    keras.mixed_precision.set_global_policy("float64")
    try:
        weights = build_experiment(config).model.keras.get_weights()
    finally:
        keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(int(derive_keys(0, "model")[0]) % 2**32)
    expected = config["model"].build(input_shape=lambda: (16, 16, 1), classes=lambda: 2)
    assert_same(weights, expected.get_weights())


def test_image_models_at_standard_sizes_have_expected_parameter_counts():
    assert architectures.build_lenet((28, 28), 10).count_params() == 44_426
    assert architectures.build_resnet18((224, 224, 3), 1000, 64, 2).count_params() == 11_689_512


def test_resnet18_with_one_client_trains_one_round():
    _, (metrics,) = train_experiment("model=resnet18 model.width=2 sampler.clients=1 rounds=1")
    assert metrics["clients/trained"] == 1
