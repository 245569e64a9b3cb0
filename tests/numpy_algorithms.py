"""Federated algorithms in plain NumPy, written from their papers as a check on the package.

Weights are one flat float64 vector. `cohorts` holds one list of client ids for each round.
`client` and `server` are factories of optimizers; a client's is created anew in every round.
Means over a cohort are weighted by rows unless a docstring says otherwise. Every client is
assumed to have at least one row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Problem:
    """A model and the data of clients 0 to `population` - 1."""

    initial: np.ndarray
    gradient: Callable[[np.ndarray, Any], np.ndarray]  # of the mean loss on a batch
    batches: Callable[[int], list[Any]]  # one round's local steps, epochs already repeated
    rows: Callable[[int], int]  # distinct rows, however many epochs there are
    everything: Callable[[int], Any]  # all of a client's rows as one batch
    population: int


class Sgd:
    """SGD with heavy-ball (Polyak, 1964) or Nesterov momentum, in PyTorch's convention."""

    def __init__(self, lr, momentum=0.0, weight_decay=0.0, nesterov=False):
        self.lr, self.momentum = lr, momentum
        self.weight_decay, self.nesterov = weight_decay, nesterov
        self.v = 0.0

    def step(self, w, g):
        g = g + self.weight_decay * w
        self.v = self.momentum * self.v + g
        direction = g + self.momentum * self.v if self.nesterov else self.v
        return w - self.lr * direction


class Adam:
    """Kingma and Ba, 2015, Algorithm 1. Epsilon is added after the bias correction."""

    def __init__(self, lr, beta1, beta2, epsilon, bias_correction=True):
        self.lr, self.beta1, self.beta2, self.epsilon = lr, beta1, beta2, epsilon
        self.bias_correction = bias_correction
        self.m, self.v, self.t = 0.0, 0.0, 0

    def compute_second_moment(self, g):
        return self.beta2 * self.v + (1 - self.beta2) * g**2

    def step(self, w, g):
        self.t += 1
        self.m = self.beta1 * self.m + (1 - self.beta1) * g
        self.v = self.compute_second_moment(g)
        m, v = self.m, self.v
        if self.bias_correction:
            m, v = m / (1 - self.beta1**self.t), v / (1 - self.beta2**self.t)
        return w - self.lr * m / (np.sqrt(v) + self.epsilon)


class AdamW(Adam):
    """Loshchilov and Hutter, 2019, with the decay multiplied by the learning rate."""

    def __init__(self, lr, beta1, beta2, epsilon, weight_decay, bias_correction=True):
        super().__init__(lr, beta1, beta2, epsilon, bias_correction)
        self.weight_decay = weight_decay

    def step(self, w, g):
        return super().step(w, g) - self.lr * self.weight_decay * w


class Yogi(Adam):
    """Reddi et al., 2021, Algorithm 2, from zero accumulators; any bias correction is Adam's."""

    def __init__(self, lr, beta1, beta2, epsilon, bias_correction):
        # No default, as libraries disagree on it.
        super().__init__(lr, beta1, beta2, epsilon, bias_correction)

    def compute_second_moment(self, g):
        return self.v - (1 - self.beta2) * g**2 * np.sign(self.v - g**2)


class Adagrad:
    """Reddi et al., 2021, Algorithm 2, from zero accumulators."""

    def __init__(self, lr, epsilon, beta1=0.0):
        self.lr, self.epsilon, self.beta1 = lr, epsilon, beta1
        self.m, self.v = 0.0, 0.0

    def step(self, w, g):
        self.m = self.beta1 * self.m + (1 - self.beta1) * g
        self.v = self.v + g**2
        return w - self.lr * self.m / (np.sqrt(self.v) + self.epsilon)


def _get_initial_weights(problem):
    return np.array(problem.initial, dtype=np.float64)


def _average_by_row_count(problem, cohort, values):
    return np.average(values, axis=0, weights=[problem.rows(i) for i in cohort])


def _compute_full_gradient(problem, cohort, w):
    return _average_by_row_count(
        problem, cohort, [problem.gradient(w, problem.everything(i)) for i in cohort]
    )


def _train_client(problem, w, batches, optimizer, *, shift=0.0, pull=0.0, anchor=0.0):
    """Takes one step for each batch on loss(w) + <shift, w> + (pull / 2) |w - anchor|^2."""
    for batch in batches:
        w = optimizer.step(w, problem.gradient(w, batch) + shift + pull * (w - anchor))
    return w


def run_fed_avg(problem, cohorts, client, server):
    """McMahan et al., 2017, with the server optimizer of Reddi et al., 2021, Algorithm 1."""
    w, optimizer = _get_initial_weights(problem), server()
    for cohort in cohorts:
        trained = [_train_client(problem, w, problem.batches(i), client()) for i in cohort]
        w = optimizer.step(w, w - _average_by_row_count(problem, cohort, trained))
    return w


def run_fed_sgd(problem, cohorts, server):
    """McMahan et al., 2017: one server step on the cohort's full-batch gradient."""
    w, optimizer = _get_initial_weights(problem), server()
    for cohort in cohorts:
        w = optimizer.step(w, _compute_full_gradient(problem, cohort, w))
    return w


def run_fed_prox(problem, cohorts, client, server, mu):
    """Li et al., 2020. The penalty is part of the loss, so it passes through any momentum."""
    w, optimizer = _get_initial_weights(problem), server()
    for cohort in cohorts:
        trained = [
            _train_client(problem, w, problem.batches(i), client(), pull=mu, anchor=w)
            for i in cohort
        ]
        w = optimizer.step(w, w - _average_by_row_count(problem, cohort, trained))
    return w


def run_fed_nova(problem, cohorts, lr, momentum):
    """Wang et al., 2020, with the cohort's mean normalizer as the effective number of steps."""
    w = _get_initial_weights(problem)
    for cohort in cohorts:
        normalizers, directions = [], []
        for i in cohort:
            batches = problem.batches(i)
            # A gradient with k remaining steps is applied 1 + m + ... + m^(k-1) times in all.
            a = sum((1 - momentum**k) / (1 - momentum) for k in range(1, len(batches) + 1))
            normalizers.append(a)
            directions.append((w - _train_client(problem, w, batches, Sgd(lr, momentum))) / a)
        w = w - _average_by_row_count(problem, cohort, normalizers) * _average_by_row_count(
            problem, cohort, directions
        )
    return w


def run_scaffold(problem, cohorts, lr, server_lr):
    """Karimireddy et al., 2020, Algorithm 1, option II; unweighted.

    Returns the weights, the server's variate and the variates of the clients that took part.
    """
    w = _get_initial_weights(problem)
    c, variates = np.zeros_like(w), {}
    for cohort in cohorts:
        updates, variate_deltas = [], []
        for i in cohort:
            batches, old_variate = problem.batches(i), variates.get(i, np.zeros_like(w))
            y = _train_client(problem, w, batches, Sgd(lr), shift=c - old_variate)
            variates[i] = old_variate - c + (w - y) / (len(batches) * lr)
            updates.append(y - w)
            variate_deltas.append(variates[i] - old_variate)
        w = w + server_lr * np.mean(updates, axis=0)
        # Dividing by the population keeps c the mean over all clients, absent ones included.
        c = c + np.sum(variate_deltas, axis=0) / problem.population
    return w, c, variates


def run_fed_dyn(problem, cohorts, lr, alpha):
    """Acar et al., 2021, Algorithm 1, with SGD from the server's weights as solver; unweighted."""
    w = _get_initial_weights(problem)
    h, gradients = np.zeros_like(w), {}
    for cohort in cohorts:
        trained = []
        for i in cohort:
            old_gradient = gradients.get(i, np.zeros_like(w))
            y = _train_client(
                problem, w, problem.batches(i), Sgd(lr), shift=-old_gradient, pull=alpha, anchor=w
            )
            gradients[i] = old_gradient - alpha * (y - w)
            trained.append(y)
        h = h - alpha * sum(y - w for y in trained) / problem.population
        w = np.mean(trained, axis=0) - h / alpha
    return w


def run_mime_lite(problem, cohorts, lr, momentum):
    """Karimireddy et al., 2020 ("Mime"), on SGD with undampened momentum, v = m v + g."""
    w = _get_initial_weights(problem)
    v = np.zeros_like(w)
    for cohort in cohorts:
        # As v is frozen within a round, momentum is a constant added to each gradient.
        trained = [
            _train_client(problem, w, problem.batches(i), Sgd(lr), shift=momentum * v)
            for i in cohort
        ]
        v = momentum * v + _compute_full_gradient(problem, cohort, w)
        w = _average_by_row_count(problem, cohort, trained)
    return w


def run_fed_exp(problem, cohorts, lr, epsilon):
    """Jhunjhunwala et al., 2023, Algorithm 1; unweighted, and returning the last iterate."""
    w = _get_initial_weights(problem)
    for cohort in cohorts:
        deltas = [w - _train_client(problem, w, problem.batches(i), Sgd(lr)) for i in cohort]
        mean = np.mean(deltas, axis=0)
        extrapolation = sum(d @ d for d in deltas) / (2 * len(cohort) * (mean @ mean + epsilon))
        w = w - max(1.0, extrapolation) * mean
    return w


def run_fed_per(problem, cohorts, client, is_local):
    """Arivazhagan et al., 2019: the entries under the mask `is_local` stay at each client.

    Returns the server's weights and, for each client that took part, its whole vector as its last
    training left it. Only the masked entries of that vector carry over between rounds.
    """
    w, client_weights = _get_initial_weights(problem), {}
    for cohort in cohorts:
        for i in cohort:
            initial_weights = np.where(is_local, client_weights.get(i, problem.initial), w)
            client_weights[i] = _train_client(
                problem, initial_weights, problem.batches(i), client()
            )
        w = np.where(
            is_local, w, _average_by_row_count(problem, cohort, [client_weights[i] for i in cohort])
        )
    return w, client_weights


def run_ditto(problem, cohorts, client, lam):
    """Li et al., 2021, with FedAvg as the global solver.

    Returns the server's weights and the personal models of the clients that took part.
    """
    w, personal = _get_initial_weights(problem), {}
    for cohort in cohorts:
        trained = []
        for i in cohort:
            batches, personal_weights = (
                problem.batches(i),
                personal.get(i, _get_initial_weights(problem)),
            )
            trained.append(_train_client(problem, w, batches, client()))
            personal[i] = _train_client(
                problem, personal_weights, batches, client(), pull=lam, anchor=w
            )
        w = _average_by_row_count(problem, cohort, trained)
    return w, personal


def run_local(problem, cohorts, client):
    """The baseline that shares nothing. Returns the weights of the clients that took part."""
    models = {}
    for cohort in cohorts:
        for i in cohort:
            weights = models.get(i, _get_initial_weights(problem))
            models[i] = _train_client(problem, weights, problem.batches(i), client())
    return models


def fine_tune_weights(problem, weights, client_id, client):
    """Wang et al., 2019: personalize `weights` by one round's training on one client."""
    start = np.array(weights, dtype=np.float64)
    return _train_client(problem, start, problem.batches(client_id), client())


def run_fed_buff(problem, flushes, client, server_lr):
    """Nguyen et al., 2022; unweighted but for staleness.

    `flushes` holds one list of (client id, staleness) for each server step.
    """
    history = [_get_initial_weights(problem)]
    for flush in flushes:
        total = 0.0
        for i, staleness in flush:
            stale_weights = history[-1 - staleness]
            update = stale_weights - _train_client(
                problem, stale_weights, problem.batches(i), client()
            )
            total = total + update / np.sqrt(1 + staleness)
        history.append(history[-1] - server_lr * total / len(flush))
    return history[-1]
