"""Each analytics process against NumPy, without a config, on both backends."""

import numpy as np
import numpy_aggregators as oracle
import pytest

import fedexp as fx
from fedexp.analytics.examples import canonical_sum, temperature
from fedexp.analytics.histogram import build_histogram_process
from fedexp.analytics.k_means import build_k_means_process
from fedexp.analytics.quantiles import build_quantiles_process
from fedexp.analytics.statistics import build_statistics_process

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("on_each_runtime")]

RNG = np.random.default_rng(0)
# The first feature's values differ only below float32 precision.
FEATURES = np.stack([1e9 + RNG.random(24), RNG.normal(0, 1e-3, 24), RNG.integers(-3, 4, 24)], 1)
FEATURES[RNG.choice(24, 5, replace=False), 1] = np.nan
FEATURE_NAMES = ["offset", "sparse", "discrete"]
WEIGHTS = (RNG.random(24) * (np.arange(24) % 7 > 0)).astype(np.float32)
with_and_without_weights = pytest.mark.parametrize(
    "weights", [None, WEIGHTS], ids=["unweighted", "weighted"]
)


def get_batch_type(weights):
    weight_types = {} if weights is None else {"weight": fx.TensorType(np.float32, [None])}
    return fx.to_type({"x": fx.TensorType(np.float64, [None, 3])} | weight_types)


def run_round(process, features, weights):
    """Runs the first round on three clients, of which one has no batches."""
    columns = {"x": features} if weights is None else {"x": features, "weight": weights}
    batches = [
        {name: column[start : start + 8] for name, column in columns.items()}
        for start in (0, 8, 16)
    ]
    return process.next(process.initialize(), [batches[:2], [], batches[2:]])


def iterate_features(state, weights):
    """Yields each feature's results, its present values, and their weights."""
    weights = np.ones(24) if weights is None else weights.astype(float)
    for index, values in enumerate(FEATURES.T):
        is_present = ~np.isnan(values)
        yield {name: state[name][index] for name in state}, values[is_present], weights[is_present]


@with_and_without_weights
def test_statistics_equal_numpy_in_float64(weights):
    process = build_statistics_process(get_batch_type(weights), FEATURE_NAMES)
    state = run_round(process, FEATURES, weights)
    for results, values, value_weights in iterate_features(state, weights):
        expected = {
            "count": len(values),
            "gaps": 24 - len(values),
            "mean": np.average(values, weights=value_weights),
            "deviation": np.sqrt(np.cov(values - values[0], aweights=value_weights)),
            "min": values[value_weights > 0].min(),
            "max": values[value_weights > 0].max(),
        }
        assert results == pytest.approx(expected, rel=1e-12, abs=1e-15)


@with_and_without_weights
@pytest.mark.parametrize("bin_count", [1, 5, 8])
def test_histogram_equals_numpy_in_float64(weights, bin_count):
    process = build_histogram_process(get_batch_type(weights), FEATURE_NAMES, bin_count)
    state = run_round(process, FEATURES, weights)
    for results, values, value_weights in iterate_features(state, weights):
        is_counted = value_weights > 0
        counts, edges = np.histogram(
            values[is_counted], bin_count, weights=value_weights[is_counted]
        )
        np.testing.assert_allclose(results["counts"], counts, rtol=1e-12)
        np.testing.assert_allclose(results["edges"], edges, rtol=1e-15, atol=1e-15)


@with_and_without_weights
def test_quantiles_equal_numpy_exactly(weights):
    levels = [0, 0.1, 0.25, 0.5, 1]
    process = build_quantiles_process(get_batch_type(weights), FEATURE_NAMES, levels)
    state = run_round(process, FEATURES, weights)
    for results, values, value_weights in iterate_features(state, weights):
        expected = np.quantile(values, levels, weights=value_weights, method="inverted_cdf")
        assert [results[f"{level * 100:g}%"] for level in levels] == expected.tolist()


def test_k_means_round_equals_lloyd_step():
    points = np.random.default_rng(0).normal(size=(24, 3))
    process = build_k_means_process(get_batch_type(None), points, 0, 4)
    centres = process.initialize()["centre"].T
    state, metrics = run_round(process, points, None)
    expected_centres = oracle.compute_k_means_step(points, centres)
    np.testing.assert_allclose(state["centre"].T, expected_centres, rtol=1e-12)
    squared_distances = ((points[:, None] - centres) ** 2).sum(axis=2)
    assert metrics["inertia"] == pytest.approx(squared_distances.min(axis=1).mean(), rel=1e-12)


def test_analytics_with_invalid_settings_raise_usage_error():
    batch_type = get_batch_type(None)
    with pytest.raises(fx.UsageError, match=r"process\.clusters=25 exceeds the 24 rows"):
        build_k_means_process(batch_type, FEATURES, 0, 25)
    with pytest.raises(fx.UsageError, match="needs finite features"):
        build_k_means_process(batch_type, FEATURES, 0, 2)
    with pytest.raises(fx.UsageError, match=r"distinct fractions.*\[0\.5, 0\.5\]"):
        build_quantiles_process(batch_type, FEATURE_NAMES, [0.5, 0.5])
    with pytest.raises(fx.UsageError, match=r"have the type int32\[\?,3\]"):
        build_statistics_process(fx.parse_type("<x=int32[?,3]>"), FEATURE_NAMES)


def test_canonical_sum_counts_clients_twice():
    process = canonical_sum()
    assert tuple(process.next(process.initialize(), [5, 6, 7])[0]) == (3, 3)


def test_temperature_threshold_rises_in_each_round():
    process = temperature(30)
    state, readings = process.initialize(), [[28.0, 30.5], [31.5], [], [20.0]]
    for expected_share in (0.5, 0.25, 0):
        state, metrics, reading_counts = process.next(state, readings)
        assert metrics["share_over_threshold"] == expected_share
        assert list(reading_counts) == [2, 1, 0, 1]
