"""Oracles for the aggregators: each rule in plain NumPy, written from its paper.

`updates` is a matrix with one row for each client. Ties go to the lowest index.
"""

import math
from statistics import NormalDist

import numpy as np


def generate_cohort(client_count, size):
    """Returns float32 updates of different norms, and positive weights."""
    rng = np.random.default_rng(0)
    updates = rng.normal(size=(client_count, size)) * rng.uniform(0.1, 1, (client_count, 1))
    return updates.astype("float32"), rng.integers(1, 50, client_count).astype(float)


def compute_mean(updates, weights):
    """Returns the weighted mean (McMahan et al., 2017)."""
    return np.average(updates, axis=0, weights=weights)


def clip_updates(updates, max_norm):
    """Scales each row to an L2 norm of at most `max_norm` (McMahan et al., 2018)."""
    clipped_updates = np.array(updates, dtype=np.float64)
    for row in clipped_updates:
        norm = np.linalg.norm(row)
        if norm > max_norm:
            row *= max_norm / norm
    return clipped_updates


def compute_next_clip(max_norm, norms, quantile, rate):
    """Returns the geometric update of `max_norm`, without noise (Andrew et al., 2021)."""
    unclipped_fraction = sum(norm <= max_norm for norm in norms) / len(norms)
    return max_norm * math.exp(-rate * (unclipped_fraction - quantile))


def compute_update_noise_multiplier(total_multiplier, count_noise):
    """Returns the updates' noise multiplier, by Theorem 1 of Andrew et al. (2021)."""
    # The count's terms are centred on zero, so its sensitivity is 1/2.
    return 1 / math.sqrt(total_multiplier**-2 - (2 * count_noise) ** -2)


def compute_median(updates):
    """Returns the coordinate-wise median (Yin et al., 2018)."""
    return np.median(updates, axis=0)


def compute_trimmed_mean(updates, share):
    """Averages each column without floor(share * n) values at each end (Yin et al., 2018)."""
    trim_count = math.floor(share * len(updates))
    return np.sort(updates, axis=0)[trim_count : len(updates) - trim_count].mean(axis=0)


def _compute_krum_scores(updates, neighbour_count):
    scores = []
    for i, update in enumerate(updates):
        distances = [np.sum((update - other) ** 2) for j, other in enumerate(updates) if j != i]
        scores.append(sum(sorted(distances)[:neighbour_count]))
    return scores


def compute_krum(updates, corrupt_count, keep_count=1):
    """Averages the `keep_count` updates with the lowest scores (Blanchard et al., 2017)."""
    scores = _compute_krum_scores(updates, len(updates) - corrupt_count - 2)
    return updates[np.argsort(scores, kind="stable")[:keep_count]].mean(axis=0)


def compute_bulyan(updates, corrupt_count):
    """Returns Bulyan on Krum, for `4 * corrupt_count + 3` or more rows (El Mhamdi et al., 2018)."""
    candidates, selected_indices = list(range(len(updates))), []
    for _ in range(len(updates) - 2 * corrupt_count):
        # If `corrupt_count` is below 2, Krum's neighbour count reaches 0 before the last selection.
        neighbour_count = max(1, len(candidates) - corrupt_count - 2)
        scores = _compute_krum_scores(updates[candidates], neighbour_count)
        selected_indices.append(candidates.pop(int(np.argmin(scores))))
    selected_updates = updates[sorted(selected_indices)]
    distances = np.abs(selected_updates - np.median(selected_updates, axis=0))
    nearest_rows = np.argsort(distances, axis=0, kind="stable")[: len(updates) - 4 * corrupt_count]
    return np.take_along_axis(selected_updates, nearest_rows, axis=0).mean(axis=0)


def compute_geometric_median(updates, weights, iteration_count, smoothing=1e-6):
    """Takes smoothed Weiszfeld steps from the weighted mean (Pillutla et al., 2022)."""
    centre = compute_mean(updates, weights)
    for _ in range(iteration_count):
        distances = np.linalg.norm(updates - centre, axis=1)
        centre = compute_mean(updates, weights / np.maximum(smoothing, distances))
    return centre


def keep_top_k(vector, k):
    """Zeroes all but the `k` entries of largest magnitude (Stich et al., 2018)."""
    indices = np.argsort(-np.abs(vector), kind="stable")[:k]
    sparse_vector = np.zeros(len(vector))
    sparse_vector[indices] = vector[indices]
    return sparse_vector


def find_adjacent_levels(vector, bits):
    """Returns the quantization levels below and above each entry (Suresh et al., 2017).

    There are `2**bits` levels from the minimum to the maximum. For an entry that equals a level,
    both results are that level.
    """
    levels = np.linspace(float(min(vector)), float(max(vector)), 2**bits)
    lower_levels = [levels[levels <= value].max() for value in vector]
    upper_levels = [levels[levels >= value].min() for value in vector]
    return np.array(lower_levels), np.array(upper_levels)


def forge_little_is_enough(honest_updates, client_count, corrupt_count):
    """Returns the update that each corrupt client sends (Baruch et al., 2019)."""
    honest_count = client_count - corrupt_count
    supporter_count = math.floor(client_count / 2 + 1) - corrupt_count  # needed for a majority
    z = NormalDist().inv_cdf((honest_count - supporter_count) / honest_count)
    return np.mean(honest_updates, axis=0) - z * np.std(honest_updates, axis=0)


def compute_k_means_step(points, centres):
    """Returns the centres after one step of Lloyd (1982). An empty cluster keeps its centre."""
    labels = np.array([np.argmin(np.sum((centres - point) ** 2, axis=1)) for point in points])
    next_centres = np.array(centres, dtype=np.float64)
    for label in np.unique(labels):
        next_centres[label] = points[labels == label].mean(axis=0)
    return next_centres
