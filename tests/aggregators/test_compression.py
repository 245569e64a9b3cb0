"""Quantization, stochastic rounding, and the sizes of compressed messages."""

import numpy as np
import numpy_aggregators as oracle
import pytest
from support import AggregatorHarness

import fedexp as fx
from fedexp.aggregators.clipping import build_clipping_aggregator
from fedexp.aggregators.compression import (
    build_quantizing_aggregator,
    build_top_k_aggregator,
    round_stochastically,
)
from fedexp.aggregators.mean import build_mean_aggregator
from fedexp.aggregators.robust import build_median_aggregator
from fedexp.compiler.process_summary import summarize_stages

UPDATE = oracle.generate_cohort(12, 23)[0][0]
MEAN, MEDIAN = build_mean_aggregator(), build_median_aggregator()


def find_levels_by_leaf(bits):
    """Returns the levels below and above `UPDATE`, which the harness splits into two tensors."""
    levels = [oracle.find_adjacent_levels(leaf, bits) for leaf in np.split(UPDATE, [6])]
    return np.concatenate(levels, axis=1)


@pytest.mark.jax
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_quantization_of_one_update_rounds_to_adjacent_level(bits):
    harness = AggregatorHarness(build_quantizing_aggregator(MEAN, bits), 23)
    rounded_update = harness.run(UPDATE[None], np.ones(1)).result
    assert abs(rounded_update - find_levels_by_leaf(bits)).min(axis=0).max() < 1e-5


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_quantization_over_many_clients_is_unbiased(bits):
    harness = AggregatorHarness(build_quantizing_aggregator(MEAN, bits), 23)
    mean_update = harness.run(np.tile(UPDATE, (4000, 1)), np.ones(4000)).result
    lower_levels, upper_levels = find_levels_by_leaf(bits)
    max_standard_error = (upper_levels - lower_levels) / 2 / 4000**0.5
    assert np.all(abs(mean_update - UPDATE) <= 4 * max_standard_error + 1e-5)


@pytest.mark.jax
@pytest.mark.usefixtures("on_each_runtime")
def test_round_stochastically_uses_shifted_golden_ratio_thresholds():
    """At this length, thresholds that were computed in float32 would be wrong."""
    values = np.random.default_rng(0).uniform(-5, 5, 100_000).astype(np.float32)
    thresholds = (np.arange(len(values)) * (1 + 5**0.5) / 2 + 0.25) % 1
    rounded_values = fx.local_computation(round_stochastically)(values, np.int64(2**60 + 2**22))
    np.testing.assert_array_equal(rounded_values, np.floor(values) + (values % 1 > thresholds))


@pytest.mark.jax
@pytest.mark.parametrize(
    ("aggregator", "message_byte_count"),
    [
        (MEAN, 4000),
        (build_quantizing_aggregator(MEAN, 8), 1000 + 16),
        (build_quantizing_aggregator(MEDIAN, 2), 251 + 16),
        (build_clipping_aggregator(build_top_k_aggregator(MEAN, 0.05), 1), 400),
    ],
)
def test_uploaded_bytes_equal_encoded_message_size(aggregator, message_byte_count):
    bytes_up = summarize_stages(AggregatorHarness(aggregator, 1000).next.program)[0].bytes_up
    assert 0 < bytes_up - message_byte_count <= 20  # the weight and the counts
