"""Decides which runs in one process share their traced local functions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fedexp.core.ir.local_function import TraceCache
from fedexp.data.population import Population
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.experiment.config.options import DATA_GROUPS, TOP_LEVEL_RUNTIME_INPUTS
from fedexp.experiment.config.resolved_config import Config


def get_trace_cache(
    config: Config, population: Population | None, steps: Sequence[TransformStep]
) -> TraceCache:
    """Returns the cache that `config` shares with earlier runs that trace the same functions.

    The cache key has every setting that a trace may depend on. A user's function may capture any
    of its arguments, so with one the key also has the seed, the data's fingerprint and the code.
    """
    if population is None:
        return {}
    settings = config.result_affecting_settings
    inputs, switches = _collect_runtime_keys(config)
    traced_settings = {
        name: bool(value) if name in switches else value
        for name, value in settings.items()
        if name not in inputs and name.partition(".")[0] not in DATA_GROUPS
    }
    train, encoder = population.train, population.encoder
    key: list[Any] = [
        traced_settings,
        steps,
        list(population.stores),
        train.row_type,
        len(train.ids),
        population.class_count,
        encoder.token_encoder and encoder.token_encoder.vocabulary_size,
        encoder.label_encoder,
    ]
    target_keys = {name for name in traced_settings if name.endswith("._target_")}
    if target_keys or config["model"].traits.loads_model_file:
        key += [config.project_directory, config.seed, train.fingerprint, config.code_digests]
    if target_keys - {"model._target_"}:
        key.append(settings | {"name": None})
    return _get_traces(repr(key))


def _collect_runtime_keys(config: Config) -> tuple[set[str], set[str]]:
    """Returns the full keys of the `runtime_inputs` and `runtime_switches` in `config`."""
    inputs, switches = set(TOP_LEVEL_RUNTIME_INPUTS), set[str]()
    traced_groups = (config[group] for group in config.components if group not in DATA_GROUPS)
    for component in (nested for outer in traced_groups for nested in outer.walk_components()):
        if (option := component.declaration) is None:
            continue
        inputs |= {f"{component.group}.{name}" for name in option.runtime_inputs}
        switches |= {f"{component.group}.{name}" for name in option.runtime_switches}
        undeclared = set(TOP_LEVEL_RUNTIME_INPUTS) - set(option.runtime_inputs)
        inputs -= {name for name in undeclared if component.accepts_argument(name)}
    return inputs, switches


@lru_cache(maxsize=12)
def _get_traces(key: str) -> TraceCache:
    return {}
