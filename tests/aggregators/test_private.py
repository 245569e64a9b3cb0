"""The `dp` aggregator: its clipping, its noise and its settings."""

import numpy as np
import numpy_aggregators as oracle
import pytest
from support import AggregatorHarness, assert_same

import fedexp as fx
from fedexp.aggregators.private import build_dp_aggregator
from fedexp.core.privacy_sampling import PrivacySampling

POISSON, UNIFORM = PrivacySampling("poisson", 100, 1000), PrivacySampling("uniform", 100, 1000)
RUNTIMES = [
    pytest.param(lambda: fx.Engine(workers=1), id="one_worker"),
    pytest.param(lambda: fx.Engine(workers=2), id="two_workers"),
    pytest.param(lambda: fx.Engine(fanout=2), id="tree"),
    pytest.param(lambda: fx.Engine(lowering="vectorized"), id="vectorized"),
    pytest.param(fx.Reference, id="reference", marks=pytest.mark.jax),
    pytest.param(lambda: fx.Reference(fanout=2), id="reference_tree", marks=pytest.mark.jax),
]


def build_seeded_dp(sampling=POISSON, clip=0.5, delta=1e-5, account=lambda _: None, **settings):
    return build_dp_aggregator(sampling, 100, 0, account, clip, delta, noise_seed=0, **settings)


@pytest.mark.parametrize("target_epsilon", [0.5, 8])
def test_dp_with_target_epsilon_calibrates_within_one_percent(target_epsilon):
    accountants = []
    build_seeded_dp(target_epsilon=target_epsilon, account=accountants.append)
    assert 0.99 * target_epsilon < accountants[0].compute_epsilon(100) <= target_epsilon


@pytest.mark.jax
def test_dp_without_noise_equals_clipped_sum_over_expected_cohort_size():
    updates = np.random.default_rng(0).normal(size=(7, 9)) * 0.2
    harness = AggregatorHarness(build_seeded_dp(noise_multiplier=0), 9)
    expected = oracle.clip_updates(updates, 0.5).sum(axis=0) / 100
    assert_same(harness.run(updates, np.arange(1.0, 8)).result, expected, 1e-7)


@pytest.mark.parametrize("runtime_factory", RUNTIMES)
@pytest.mark.parametrize(("sampling", "sensitivity"), [(POISSON, 1), (UNIFORM, 2)])
def test_dp_adds_fresh_noise_once_per_round_even_if_empty(runtime_factory, sampling, sensitivity):
    harness = AggregatorHarness(build_seeded_dp(sampling, noise_multiplier=1.5), 40_000)
    aggregates = [
        harness.run(np.zeros((client_count, 40_000)), np.ones(client_count), runtime_factory())
        for client_count in (9, 0)
    ]
    for aggregate in aggregates:
        assert aggregate.result.std() == pytest.approx(1.5 * sensitivity * 0.5 / 100, rel=0.015)
        assert aggregate.count == 100
    assert abs(np.corrcoef(aggregates[0].result, aggregates[1].result)[0, 1]) < 0.02


@pytest.mark.jax
def test_dp_with_adaptive_clipping_splits_noise_between_updates_and_count():
    harness = AggregatorHarness(build_seeded_dp(noise_multiplier=6, quantile=0.5), 20_000)
    max_norms = []
    for client_count in [60] + [0] * 299:
        aggregate = harness.run(np.zeros((client_count, 20_000)), np.ones(client_count))
        max_norms.append(aggregate.metrics["privacy/clip"])
    update_noise = oracle.compute_update_noise_multiplier(6, 100 / 20)
    assert aggregate.result.std() == pytest.approx(update_noise * max_norms[-1] / 100, rel=0.02)
    noisy_counts = -np.diff(np.log(max_norms)) / 0.2 * 100
    assert noisy_counts[0] == pytest.approx(60 / 2, abs=15)
    assert noisy_counts[1:].std() == pytest.approx(100 / 20, rel=0.12)


@pytest.mark.parametrize(("quantile", "client_count"), [(0.9, 100), (0.9, 60), (0.2, 30)])
def test_dp_adaptive_clip_with_dropout_converges_to_quantile(quantile, client_count):
    aggregator = build_seeded_dp(clip=1.0, noise_multiplier=0.1, quantile=quantile, count_noise=0.5)
    harness, norms = AggregatorHarness(aggregator, 9), np.linspace(1, 3, client_count)
    updates = np.outer(norms, np.full(9, 1 / 3))
    for _ in range(200):
        max_norm = harness.run(updates, np.ones(client_count)).metrics["privacy/clip"]
    assert max_norm == pytest.approx(np.quantile(norms, quantile), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set either"),
        ({"noise_multiplier": 1, "target_epsilon": 1}, "Set either"),
        ({"noise_multiplier": 1, "delta": 0.01}, "published in full"),
        ({"noise_multiplier": 1, "count_noise": 3}, "ignored"),
        (
            {
                "noise_multiplier": 1.1,
                "quantile": 0.5,
                "sampling": PrivacySampling("poisson", 2, 99),
            },
            "count_noise",
        ),
    ],
)
def test_dp_with_invalid_settings_raises_usage_error(settings, message):
    with pytest.raises(fx.UsageError, match=message):
        build_seeded_dp(**settings)
