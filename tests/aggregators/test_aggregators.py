"""Each built-in aggregator against its NumPy oracle, on both backends."""

import numpy as np
import numpy_aggregators as oracle
import pytest
from support import AggregatorHarness, assert_same, create_runtime

import fedexp as fx
from fedexp.aggregators import robust
from fedexp.aggregators.clipping import build_clipping_aggregator
from fedexp.aggregators.compression import build_top_k_aggregator
from fedexp.aggregators.mean import build_mean_aggregator
from fedexp.aggregators.secure import build_secure_sum_aggregator

pytestmark = pytest.mark.jax

UPDATES, WEIGHTS = oracle.generate_cohort(12, 23)
SPARSE_UPDATES = np.array([oracle.keep_top_k(update, 6) for update in UPDATES])
MEAN, MEDIAN = build_mean_aggregator(), robust.build_median_aggregator()
CLIPPED_UPDATES_MEAN = oracle.compute_mean(UPDATES.clip(-1, 1), WEIGHTS)
CASES = {
    "mean": (MEAN, oracle.compute_mean(UPDATES, WEIGHTS)),
    "clipped": (
        build_clipping_aggregator(MEAN, 2),
        oracle.compute_mean(oracle.clip_updates(UPDATES, 2), WEIGHTS),
    ),
    "median": (MEDIAN, oracle.compute_median(UPDATES)),
    "trimmed_mean": (
        robust.build_trimmed_mean_aggregator(0.3),
        oracle.compute_trimmed_mean(UPDATES, 0.3),
    ),
    "krum": (robust.build_krum_aggregator(), oracle.compute_krum(UPDATES, 4)),
    "multi_krum": (robust.build_multi_krum_aggregator(2), oracle.compute_krum(UPDATES, 2, 10)),
    "bulyan": (robust.build_bulyan_aggregator(2), oracle.compute_bulyan(UPDATES, 2)),
    "geometric_median": (
        robust.build_geometric_median_aggregator(5),
        oracle.compute_geometric_median(UPDATES, WEIGHTS, 5),
    ),
    "numpy_rule": (robust.robust(oracle.compute_mean), oracle.compute_mean(UPDATES, WEIGHTS)),
    "top_k": (build_top_k_aggregator(MEAN, 0.25), oracle.compute_mean(SPARSE_UPDATES, WEIGHTS)),
    "secure_sum": (build_secure_sum_aggregator(22, 1, 13), CLIPPED_UPDATES_MEAN),
    "secure_sum_int64": (build_secure_sum_aggregator(22, 1, 10**6), CLIPPED_UPDATES_MEAN),
    "nested": (
        build_top_k_aggregator(build_clipping_aggregator(MEDIAN, 1), 0.25),
        oracle.compute_median(oracle.clip_updates(SPARSE_UPDATES, 1)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_aggregator_with_absent_clients_equals_oracle_on_each_topology(name):
    aggregator, expected = CASES[name]
    harness = AggregatorHarness(aggregator, 23)
    padded_cohort = np.insert(UPDATES, 3, 0, axis=0), np.insert(WEIGHTS, 3, 0)
    for runtime in (create_runtime(), create_runtime(fanout=3), fx.Reference(fanout=5)):
        aggregate = harness.run(*padded_cohort, runtime=runtime)
        assert_same(aggregate.result, expected, 1e-5)
        assert aggregate.count == 12
    for weights in (np.zeros(2), np.zeros(0)):
        aggregate = harness.run(np.zeros((len(weights), 23)), weights)
        assert (aggregate.count, aggregate.result.any()) == (0, False)


def test_adaptive_clipping_norm_follows_geometric_update():
    max_norm, norms = 0.5, np.linalg.norm(UPDATES, axis=1)
    harness = AggregatorHarness(build_clipping_aggregator(MEAN, max_norm, quantile=0.7), 23)
    for _ in range(15):
        assert_same(harness.run(UPDATES, WEIGHTS).metrics["aggregator/clip"], max_norm, 1e-5)
        max_norm = oracle.compute_next_clip(max_norm, norms, 0.7, 0.2)
