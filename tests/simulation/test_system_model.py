import numpy as np
import pytest

from fedexp.simulation.system_model import SystemModel

CLIENTS = np.arange(20_000)


def test_draw_work_shares_matches_dropout_and_straggler_rates():
    shares = SystemModel(0, dropout=0.2, stragglers=0.5).draw_work_shares(1, CLIENTS)
    partial_shares = shares[(shares > 0) & (shares < 1)]
    actual = np.mean(shares == 0), len(partial_shares) / len(shares), partial_shares.mean()
    assert actual == pytest.approx((0.2, 0.4, 0.5), abs=0.01)
    dropping_model = SystemModel(0, dropout=0.2, stragglers=0.5, drop_stragglers=True)
    assert np.array_equal(dropping_model.draw_work_shares(1, CLIENTS), shares == 1)
    assert not np.array_equal(dropping_model.draw_work_shares(2, CLIENTS), shares == 1)


def test_compute_durations_is_log_normal_around_the_median():
    homogeneous_model = SystemModel(0, speed=50, upload=8, download=16, spread=0)
    assert homogeneous_model.compute_durations(CLIENTS[:1], 100, 4 * 10**6, 10**6) == pytest.approx(
        [2 + 2 + 1]
    )
    log_factors = np.log(
        SystemModel(0, speed=50, spread=0.7).compute_durations(CLIENTS, 100, 0, 0) / 2
    )
    assert (np.median(log_factors), log_factors.std()) == pytest.approx((0, 0.7), abs=0.02)
