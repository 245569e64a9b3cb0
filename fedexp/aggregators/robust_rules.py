"""The robust aggregation rules, as tensor functions.

`updates` is a float32 matrix with one row for each client, and each rule returns one row. A client
is absent if `is_present` is false or its weight is 0, and its row is then ignored. Counts are
int32 scalars. No shape depends on a tensor's values, so XLA can compile a rule for a padded cohort.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from fedexp.core.backend import get_backend
from fedexp.core.types.values import Tensor

_GRAM_CHUNK_WIDTH = 4096  # columns; bounds a float32 product's rounding error and temporary memory
_WEISZFELD_SMOOTHING = 1e-6


def count_true(mask: Tensor) -> Tensor:
    """Returns the number of true elements in `mask`, as an int32."""
    return ops.sum(ops.cast(mask, "int32"))


def compute_trimmed_mean(updates: Tensor, is_present: Tensor, trim_count: Tensor) -> Tensor:
    """Returns each column's mean without its `trim_count` lowest and highest values."""
    stop = count_true(is_present) - trim_count

    def average_middle_rows(columns: Tensor) -> Tensor:
        total = _sum_terms(lambda index: ops.take(columns, index, axis=0), trim_count, stop)
        return total / ops.cast(stop - trim_count, "float32")

    return get_backend().reduce_sorted_columns(average_middle_rows, updates, is_present)


def compute_multi_krum(
    updates: Tensor, is_present: Tensor, corrupt_count: Tensor, keep_count: Tensor
) -> Tensor:
    """Returns the mean of the `keep_count` rows with the lowest Krum scores."""
    ranking = ops.argsort(_create_krum_scorer(updates, corrupt_count)(is_present))
    total = _sum_terms(lambda rank: ops.take(updates, ranking[rank], axis=0), 0, keep_count)
    return total / ops.cast(keep_count, "float32")


def compute_bulyan(updates: Tensor, is_present: Tensor, corrupt_count: Tensor) -> Tensor:
    """Selects n - 2f rows by repeated Krum, and averages each column's n - 4f central values."""
    compute_scores = _create_krum_scorer(updates, corrupt_count)
    selected_count = count_true(is_present) - 2 * corrupt_count

    def remove_best_candidate(_: Tensor, is_candidate: Tensor) -> Tensor:
        # In JAX 0.11, argmin fails on float64.
        best_index = ops.argsort(compute_scores(is_candidate))[0]
        return is_candidate & ops.not_equal(_get_row_indices(updates), best_index)

    is_rejected = ops.fori_loop(0, selected_count, remove_best_candidate, is_present)
    keep_count = selected_count - 2 * corrupt_count
    return _compute_mean_near_median(updates, is_present & ~is_rejected, keep_count)


def compute_geometric_median(updates: Tensor, weights: Tensor, iteration_count: int) -> Tensor:
    """Returns the result of `iteration_count` smoothed Weiszfeld steps from the weighted mean.

    Each iterate is a convex combination of the rows, so its distance to each row follows from the
    pairwise distances. The steps therefore update only the combination's coefficients.
    """
    is_present = weights > 0
    weights = ops.where(is_present, ops.cast(weights, "float64"), 0)
    distances = _compute_squared_distances(updates, "float64")
    distances = ops.where(is_present[:, None] & is_present, distances, 0)

    def update_coefficients(_: Tensor, coefficients: Tensor) -> Tensor:
        mean_distances = ops.sum(distances * coefficients, axis=1)
        variance = ops.sum(coefficients * mean_distances) / 2
        iterate_distances = ops.sqrt(ops.maximum(mean_distances - variance, 0))
        coefficients = weights / ops.maximum(iterate_distances, _WEISZFELD_SMOOTHING)
        return coefficients / ops.sum(coefficients)

    coefficients = ops.fori_loop(
        0, iteration_count, update_coefficients, weights / ops.sum(weights)
    )
    present_indices = ops.argsort(ops.cast(~is_present, "int32"))

    def compute_term(rank: Tensor) -> Tensor:
        index = present_indices[rank]
        return ops.cast(coefficients[index], "float32") * ops.take(updates, index, axis=0)

    return _sum_terms(compute_term, 0, count_true(is_present))


def _compute_mean_near_median(updates: Tensor, is_present: Tensor, keep_count: Tensor) -> Tensor:
    """Returns the mean of the `keep_count` values of each column that are nearest its median."""
    count = count_true(is_present)

    def average_window(columns: Tensor) -> Tensor:
        lower, upper = (ops.take(columns, index // 2, axis=0) for index in (count - 1, count))
        median, indices = (lower + upper) / 2, _get_row_indices(columns)
        # The window moves past a row if the row `keep_count` further on is nearer the median.
        entering_values = ops.take(columns, ops.minimum(indices + keep_count, count - 1), axis=0)
        can_move = (indices + keep_count < count)[:, None]
        is_skipped = can_move & (median - columns > entering_values - median)
        offsets = indices[:, None] - ops.sum(ops.cast(is_skipped, "int32"), axis=0)
        window = ops.where((offsets >= 0) & (offsets < keep_count), columns, 0)
        return ops.sum(window, axis=0) / ops.cast(keep_count, "float32")

    return get_backend().reduce_sorted_columns(average_window, updates, is_present)


def _create_krum_scorer(updates: Tensor, corrupt_count: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns a function from a boolean mask of candidate rows to each row's Krum score.

    A score is the sum of the squared distances to the n - f - 2 nearest other candidates. It is
    finite for a candidate, and infinite for any other row.
    """
    distances = _compute_squared_distances(updates, "float32")
    sorted_distances, nearest_indices = ops.sort(distances), ops.argsort(distances)
    max_score = ops.convert_to_tensor(np.finfo(np.float64).max, "float64")

    def compute_scores(is_candidate: Tensor) -> Tensor:
        neighbour_count = ops.maximum(count_true(is_candidate) - corrupt_count - 2, 1)
        is_neighbour = ops.take(is_candidate, nearest_indices, axis=0)
        # Rank 0 is the row itself, at distance 0.
        ranks = ops.cumsum(ops.cast(is_neighbour, "int32"), axis=1) - 1
        terms = ops.where(is_neighbour & (ranks <= neighbour_count), sorted_distances, 0)
        return ops.where(is_candidate, ops.minimum(ops.sum(terms, axis=1), max_score), np.inf)

    return compute_scores


def _compute_squared_distances(updates: Tensor, product_dtype: str) -> Tensor:
    """Returns the rows' pairwise squared distances in float64. An overflow gives infinity."""
    gram = _compute_gram_matrix(updates, product_dtype)
    squared_norms = ops.diagonal(gram)
    # Exact symmetry makes mutual nearest neighbours tie, so that the lower index wins.
    distances = squared_norms[:, None] + squared_norms - (gram + ops.transpose(gram))
    distances = ops.where(ops.isnan(distances), np.inf, ops.maximum(distances, 0))
    indices = _get_row_indices(updates)
    return ops.where(ops.equal(indices[:, None], indices), 0, distances)


def _compute_gram_matrix(updates: Tensor, product_dtype: str) -> Tensor:
    """Multiplies chunks of columns in `product_dtype`, and sums the products in float64."""

    def multiply_by_transpose(chunk: Tensor) -> Tensor:
        chunk = ops.cast(chunk, product_dtype)
        return ops.cast(ops.einsum("ik,jk->ij", chunk, chunk), "float64")

    def add_chunk(index: Tensor, gram: Tensor) -> Tensor:
        chunk = ops.slice(updates, (0, index * _GRAM_CHUNK_WIDTH), (-1, _GRAM_CHUNK_WIDTH))
        return gram + multiply_by_transpose(chunk)

    chunk_count = updates.shape[1] // _GRAM_CHUNK_WIDTH
    gram = multiply_by_transpose(updates[:, chunk_count * _GRAM_CHUNK_WIDTH :])
    return ops.fori_loop(0, chunk_count, add_chunk, gram) if chunk_count else gram


def _sum_terms(compute_term: Callable[[Any], Tensor], start: Tensor, stop: Tensor) -> Tensor:
    """Returns the sum of `compute_term(index)` over the non-empty range from `start` to `stop`."""
    return ops.fori_loop(
        start + 1, stop, lambda index, total: total + compute_term(index), compute_term(start)
    )


def _get_row_indices(matrix: Tensor) -> Tensor:
    return ops.arange(ops.shape(matrix)[0], dtype="int32")
