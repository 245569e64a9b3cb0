"""Ditto (Li et al., 2021): FedAvg, and personal models that are regularised towards its model."""

from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.algorithms.fed_prox import add_proximal_gradient
from fedexp.learning.local_training import ClientInput, Trained, get_final_weights
from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe, algorithm


def build_ditto(parts: AlgorithmComponents, mu: float) -> Algorithm:
    """`mu` is the paper's lambda. Each personal model starts from the initial weights."""
    train = parts.learner.train

    def store_personal_model(shared: Trained, personal: Trained, given: ClientInput) -> Trained:
        return shared._replace(state=get_final_weights(given.state, personal))

    def train_client(given: Value, data: Value) -> Value:
        personal = train(given, data, start=lambda x: x.state, correct=add_proximal_gradient)
        return federated_map(store_personal_model, (train(given, data), personal, given))

    recipe = Recipe(
        train_client,
        numbers={"mu": mu},
        client_state=parts.model.initial,
        personal=lambda _, personal_weights: personal_weights,
        passes=2,
    )
    return algorithm(parts, recipe)
