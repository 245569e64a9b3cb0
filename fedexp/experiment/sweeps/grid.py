"""Grid sweeps: one job for each combination of the listed values."""

import sys
from itertools import islice, product
from math import prod
from typing import Any

from fedexp.core.errors import UsageError
from fedexp.experiment.sweeps.plan import plan_jobs
from fedexp.experiment.sweeps.sweep import Sweep

_MAX_COMBINATIONS = 10_000


def run_grid(sweep: Sweep) -> None:
    """Validates every combination of the overrides of `sweep`, and then runs the jobs."""
    choices = [_expand_override(override) for override in sweep.overrides]
    if not 0 < (combination_count := prod(map(len, choices))) <= _MAX_COMBINATIONS:
        raise UsageError(
            f"A sweep must have from 1 to {_MAX_COMBINATIONS:,} combinations of values, but this "
            f"one has {'more' if combination_count else 'none'}."
        )
    jobs, notes = plan_jobs(list(product(*choices)), sweep.compose_job_config)
    sweep.check_backends(jobs)
    summary = f"The sweep has {len(jobs)} job{'s' if len(jobs) > 1 else ''}"
    if len(jobs) < combination_count:
        summary += f", from {combination_count} combinations"
    print(*notes, f"{summary}.", sep="\n", file=sys.stderr)
    with sweep.open_parent_run(jobs[0].config):
        sweep.run_jobs(jobs)


def _expand_override(override: Any) -> list[str]:
    """Returns one single-valued override for each value of Hydra's parsed `override`."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise UsageError(
            f"{override.key_or_group} has an interval, which needs hydra/sweeper=optuna."
        )
    values = islice(override.sweep_string_iterator(), _MAX_COMBINATIONS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]
