from contextlib import closing

import pytest

from fedexp.runtime.engine.execution.worker_pool import WorkerPool


@pytest.mark.parametrize("max_pending", [2, 4, 9])
def test_map_jobs_yields_in_order_with_at_most_max_pending_unread(max_pending):
    started_jobs = []

    def run_job(index):
        started_jobs.append(index)
        return -index

    with closing(WorkerPool(1)) as pool:
        results = pool.map_jobs(run_job, 4, max_pending, inline=False)
        assert next(results) == 0
        assert len(started_jobs) <= max_pending
        assert (list(results), started_jobs) == ([-1, -2, -3], [0, 1, 2, 3])
