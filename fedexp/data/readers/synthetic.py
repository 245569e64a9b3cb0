"""`dataset=synthetic`: Synthetic(alpha, beta) of the FedProx paper (Li et al., 2020)."""

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.prng import create_generator
from fedexp.data.dataset import Dataset, Examples

FEATURE_COUNT, CLASS_COUNT = 60, 10


def generate_synthetic(seed: int, clients: int, alpha: float, beta: float, iid: bool) -> Dataset:
    """Generates a dataset with 60 features and 10 classes.

    Args:
        seed: The seed of all draws.
        clients: The number of clients.
        alpha: The standard deviation of the mean of a client's model. It shifts all logits equally,
            so it changes no label.
        beta: The standard deviation of the mean of a client's features.
        iid: Whether all clients share one model and one feature distribution.
    """
    if iid and (alpha, beta) != (1, 1):
        raise UsageError("With dataset.iid=true, dataset.alpha and dataset.beta would be ignored.")
    standard_deviations = np.arange(1, FEATURE_COUNT + 1) ** -0.6
    shared_model = create_generator(seed, "synthetic").normal(size=(FEATURE_COUNT + 1, CLASS_COUNT))
    x, y = [], []
    for client in range(clients):
        rng = create_generator(seed, "synthetic", client)
        row_count = 50 + int(rng.lognormal(4, 2))
        model = shared_model if iid else rng.normal(rng.normal(0, alpha), size=shared_model.shape)
        feature_means = 0 if iid else rng.normal(rng.normal(0, beta), size=FEATURE_COUNT)
        x.append(
            rng.normal(feature_means, standard_deviations, (row_count, FEATURE_COUNT)).astype(
                np.float32
            )
        )
        y.append(np.argmax(x[-1] @ model[:-1] + model[-1], axis=1).astype(np.int32))
    client_indices = np.repeat(np.arange(clients), list(map(len, y)))
    examples = Examples(np.concatenate(x), np.concatenate(y), client_indices)
    return Dataset(examples, class_names=list(map(str, range(CLASS_COUNT))))
