"""The baseline without federation: one client has all rows, and its optimizer is never reset."""

from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.local_training import Trained
from fedexp.learning.models.keras_adapter import Model
from fedexp.learning.optimizers import Optimizer
from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe, algorithm


def build_pooled_baseline(model: Model, client_optimizer: Optimizer) -> Algorithm:
    parts = AlgorithmComponents(model, client_optimizer)

    def store_optimizer_state(trained: Trained) -> Trained:
        return trained._replace(state=trained.optimizer)

    def train_client(given: Value, data: Value) -> Value:
        trained = parts.learner.train(given, data, resume=lambda given: given.state)
        return federated_map(store_optimizer_state, trained)

    initial_state = parts.initial_client_optimizer_state
    return algorithm(parts, Recipe(train_client, client_state=initial_state, pools_clients=True))
