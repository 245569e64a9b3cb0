"""Turns combinations of overrides into jobs, and drops the keys that a job does not use."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from typing import NamedTuple

from fedexp.experiment.config.overrides import get_override_key
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.validation import UnusedKeyError

ConfigComposer = Callable[[Sequence[str]], Config]


class PlannedJob(NamedTuple):
    overrides: list[str]
    config: Config


class SweepPlan(NamedTuple):
    jobs: list[PlannedJob]
    notes: list[str]


def plan_jobs(
    combinations: Sequence[Sequence[str]], compose: ConfigComposer, allow_unused_keys: bool = False
) -> SweepPlan:
    """Returns one job for each distinct config among `combinations`, and notes for the user.

    Args:
        combinations: The overrides of each candidate job.
        compose: Returns the validated config for a list of overrides.
        allow_unused_keys: Whether to accept a key that no job uses.

    Raises:
        UnusedKeyError: If no job uses a key, and `allow_unused_keys` is false.
    """
    jobs: dict[str, PlannedJob] = {}
    errors_by_dropped_key: dict[str, UnusedKeyError] = {}
    used_keys: set[str] = set()
    with redirect_stderr(warnings := io.StringIO()):
        for combination in combinations:
            job = _plan_job(list(combination), compose, errors_by_dropped_key)
            used_keys.update(map(get_override_key, job.overrides))
            jobs.setdefault(repr(job.config.result_affecting_settings), job)
    for key, error in errors_by_dropped_key.items():
        if not allow_unused_keys and key not in used_keys:
            raise error
    notes = list(dict.fromkeys(warnings.getvalue().splitlines()))
    notes += [f"{key} is left out of the jobs that do not use it." for key in errors_by_dropped_key]
    return SweepPlan(list(jobs.values()), notes)


def _plan_job(
    overrides: list[str], compose: ConfigComposer, errors_by_dropped_key: dict[str, UnusedKeyError]
) -> PlannedJob:
    """Drops the unused ones of `overrides`, and adds their keys to `errors_by_dropped_key`."""
    while True:
        try:
            return PlannedJob(overrides, compose(overrides))
        except UnusedKeyError as error:
            unused = [
                override
                for override in overrides
                if f"{get_override_key(override)}.".startswith(f"{error.key}.")
            ]
            if not unused:
                raise
            errors_by_dropped_key.update(dict.fromkeys(map(get_override_key, unused), error))
            overrides = [override for override in overrides if override not in unused]
