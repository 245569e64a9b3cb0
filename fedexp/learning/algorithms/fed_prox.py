"""FedProx (Li et al., 2020): a client's loss gains (mu / 2) ‖w - w_server‖²."""

from functools import partial

from fedexp.learning.local_training import ClientInput
from fedexp.learning.optimizers import Tensors, minus, plus
from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe, algorithm


def build_fed_prox(parts: AlgorithmComponents, mu: float) -> Algorithm:
    train_client = partial(parts.learner.train, correct=add_proximal_gradient)
    return algorithm(parts, Recipe(train_client, numbers={"mu": mu}))


def add_proximal_gradient(gradients: Tensors, weights: Tensors, given: ClientInput) -> Tensors:
    return plus(gradients, given.numbers["mu"], minus(weights, given.weights.trainable))
