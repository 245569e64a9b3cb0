"""The robust aggregators on hostile, padded and wide inputs, and as saved programs."""

import numpy as np
import numpy_aggregators as oracle
import pytest
from support import AggregatorHarness, assert_same

import fedexp as fx
from fedexp.aggregators import robust

UPDATES, WEIGHTS = oracle.generate_cohort(12, 23)
# Each aggregator with its default `corrupt`, and its oracle as a function of updates and weights.
RULES = {
    "median": (robust.build_median_aggregator(), lambda updates, _: oracle.compute_median(updates)),
    "trimmed_mean": (
        robust.build_trimmed_mean_aggregator(0.3),
        lambda updates, _: oracle.compute_trimmed_mean(updates, 0.3),
    ),
    "krum": (
        robust.build_krum_aggregator(),
        lambda updates, _: oracle.compute_krum(updates, (len(updates) - 3) // 2),
    ),
    "multi_krum": (
        robust.build_multi_krum_aggregator(),
        lambda updates, _: oracle.compute_krum(
            updates, (len(updates) - 3) // 2, (len(updates) + 4) // 2
        ),
    ),
    "bulyan": (
        robust.build_bulyan_aggregator(),
        lambda updates, _: oracle.compute_bulyan(updates, (len(updates) - 3) // 4),
    ),
    "geometric_median": (
        robust.build_geometric_median_aggregator(5),
        lambda updates, weights: oracle.compute_geometric_median(updates, weights, 5),
    ),
}


@pytest.mark.jax
@pytest.mark.parametrize("name", RULES)
def test_robust_aggregator_on_wide_padded_cohort_equals_oracle(name):
    """The updates span several column chunks, and the absent rows are NaN."""
    (aggregator, compute_expected), size = RULES[name], 8300
    harness = AggregatorHarness(aggregator, size)
    updates, weights = oracle.generate_cohort(12, size)
    for client_count in (3, 4, 7, 9, 11):
        is_present = np.random.default_rng(client_count).permutation(12) < client_count
        padded_updates = np.where(is_present[:, None], updates, np.nan)
        aggregate = harness.run(padded_updates, weights * is_present)
        expected = compute_expected(updates[is_present].astype(float), weights[is_present])
        assert_same(aggregate.result, expected, 1e-5)
        assert aggregate.count == client_count


@pytest.mark.jax
@pytest.mark.parametrize(
    "aggregator",
    [
        robust.build_median_aggregator(),
        robust.build_trimmed_mean_aggregator(0.3),
        robust.build_krum_aggregator(),
        robust.build_multi_krum_aggregator(2),
        robust.build_bulyan_aggregator(2),
    ],
)
def test_robust_aggregator_with_extreme_updates_stays_bounded(aggregator):
    harness = AggregatorHarness(aggregator, 23)
    for extreme_value in (1e25, np.inf, -np.inf, np.nan):
        updates = np.concatenate([np.full((2, 23), extreme_value, "float32"), UPDATES[2:]])
        assert np.abs(harness.run(updates, WEIGHTS).result).max() < 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"corrupt": 1}, r"corrupt=1 needs 5 .* or lower aggregator.corrupt\.$"),
        ({"keep": 8}, r"keep=8 needs 8 .* or lower aggregator.keep\.$"),
        ({"most_clients": 2}, r"The aggregator needs 3 .* Raise sampler.clients\.$"),
    ],
)
def test_multi_krum_with_small_cohort_names_limiting_key(settings, message):
    with pytest.raises(fx.UsageError, match=message):
        robust.build_multi_krum_aggregator(**{"most_clients": 4} | settings)


@pytest.mark.jax
def test_krum_with_too_few_clients_raises_or_skips_round():
    with pytest.raises(fx.UsageError, match=r"needs 11 clients per round, but .* at most 10"):
        robust.build_krum_aggregator(4, most_clients=10)
    harness = AggregatorHarness(robust.build_krum_aggregator(4), 23)
    assert harness.run(UPDATES[:10], WEIGHTS[:10]).count == 0


@pytest.mark.jax
def test_numpy_rule_receives_only_present_clients_at_full_precision():
    calls = []

    def record_arguments(updates, weights):
        calls.append((updates.copy(), weights.copy()))
        return updates[0]

    harness = AggregatorHarness(robust.robust(record_arguments, min_client_count=2), 23)
    assert harness.run(UPDATES[:3], np.array([0.1, 0, 0])).count == 0
    assert_same(harness.run(UPDATES[:3], np.array([0, 0.1, 0.2])).result, UPDATES[1])
    [(updates, weights)] = calls
    assert (updates.shape, weights.tolist()) == ((2, 23), [0.1, 0.2])


@pytest.mark.parametrize("name", RULES)
def test_robust_aggregator_is_bitwise_identical_across_workers_and_after_load(name, tmp_path):
    harness = AggregatorHarness(RULES[name][0], 23)
    expected = harness.run(UPDATES, WEIGHTS, fx.Engine(workers=1)).result
    assert_same(harness.run(UPDATES, WEIGHTS, fx.Engine(workers=2)).result, expected)
    fx.save(harness.next, tmp_path / "round.fx")
    harness.next = fx.load(tmp_path / "round.fx")
    assert_same(harness.run(UPDATES, WEIGHTS).result, expected)
