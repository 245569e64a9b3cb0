"""Algorithms in which some layers are private: they stay at each client, and are never sent."""

from collections.abc import Collection
from typing import Any

import keras

from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.local_training import ClientInput, Trained, get_final_weights
from fedexp.learning.models.keras_adapter import Model, Weights
from fedexp.learning.optimizers import Optimizer
from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe, algorithm


def build_fed_bn(parts: AlgorithmComponents) -> Algorithm:
    """FedBN (Li et al., 2021): BatchNorm's weights and statistics are private."""
    layers = [x for x in parts.model.layers if isinstance(x, keras.layers.BatchNormalization)]
    if not layers:
        raise UsageError("FedBN needs a model with a BatchNormalization layer that trains.")
    return _build_with_private_layers(parts, layers)


def build_fed_per(parts: AlgorithmComponents, layers: int) -> Algorithm:
    """FedPer (Arivazhagan et al., 2019): the last `layers` layers with weights are private."""
    if layers >= (layer_count := len(parts.model.layers)):
        raise UsageError(
            f"process.layers={layers} must be below {layer_count}, the number of the model's "
            "layers that have weights."
        )
    return _build_with_private_layers(parts, parts.model.layers[-layers:])


def build_local_baseline(model: Model, client_optimizer: Optimizer) -> Algorithm:
    """The baseline in which every layer is private, so each client trains alone."""
    return _build_with_private_layers(AlgorithmComponents(model, client_optimizer), model.layers)


def _build_with_private_layers(parts: AlgorithmComponents, layers: Collection[Any]) -> Algorithm:
    private_mask = parts.model.create_weight_mask(layers)

    def select_weights(weights: Weights, is_private: bool) -> Weights:
        selected = (
            tuple(leaf for leaf, flag in zip(leaves, flags, strict=True) if flag == is_private)
            for leaves, flags in zip(weights, private_mask, strict=True)
        )
        return Weights(*selected)

    def merge_weights(shared: Weights, private: Weights) -> Weights:
        groups = zip(map(iter, shared), map(iter, private), private_mask, strict=True)
        merged = (
            tuple(next(private_leaves if flag else shared_leaves) for flag in flags)
            for shared_leaves, private_leaves, flags in groups
        )
        return Weights(*merged)

    def get_initial_weights(given: ClientInput) -> Weights:
        return merge_weights(given.weights, given.state)

    def split_result(trained: Trained, given: ClientInput) -> Trained:
        final_weights = get_final_weights(get_initial_weights(given), trained)
        update = select_weights(trained.update, is_private=False)
        return trained._replace(update=update, state=select_weights(final_weights, is_private=True))

    def train_client(given: Value, data: Value) -> Value:
        trained = parts.learner.train(given, data, start=get_initial_weights)
        return federated_map(split_result, (trained, given))

    shared, private = (select_weights(parts.model.initial, flag) for flag in (False, True))
    recipe = Recipe(train_client, weights=shared, client_state=private, personal=merge_weights)
    return algorithm(parts, recipe)
