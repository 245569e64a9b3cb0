"""Federated averaging (McMahan et al., 2017), with a server optimizer (Reddi et al., 2021)."""

from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe, algorithm


def build_fed_avg(parts: AlgorithmComponents) -> Algorithm:
    return algorithm(parts, Recipe(parts.learner.train))
