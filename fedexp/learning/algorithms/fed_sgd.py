"""FedSGD (McMahan et al., 2017): each client takes one step, on its gradient over all its rows."""

from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.local_training import ClientInput, Trained
from fedexp.learning.optimizers import minus
from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe, algorithm


def build_fed_sgd(parts: AlgorithmComponents) -> Algorithm:
    optimizer = parts.client_optimizer

    def apply_gradient(trained: Trained, given: ClientInput) -> Trained:
        weights, gradients = given.weights.trainable, trained.update.trainable
        _, next_weights = optimizer.next(given.rates, optimizer.init(weights), weights, gradients)
        update = minus(weights, parts.model.apply_constraints(next_weights))
        return trained._replace(update=trained.update._replace(trainable=update))

    def train_client(given: Value, data: Value) -> Value:
        gradients = parts.learner.compute_full_gradient(given, data)
        return federated_map(apply_gradient, (gradients, given))

    return algorithm(parts, Recipe(train_client))
