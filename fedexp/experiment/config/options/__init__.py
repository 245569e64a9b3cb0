"""The registry of built-in options: Hydra's source of defaults, and the schema for validation."""

from pathlib import Path

from fedexp.experiment.config.declarations import Key, Option, flatten_keys
from fedexp.experiment.config.options.aggregation import AGGREGATORS, ATTACKS, INNER_KEY
from fedexp.experiment.config.options.client_data import COMPOSITIONS, PARTITIONS, TRANSFORMS_KEY
from fedexp.experiment.config.options.cohorts import CONDITIONS, SAMPLERS
from fedexp.experiment.config.options.datasets import DATASETS, HOLDOUT_KEYS, KNOWN_KEY
from fedexp.experiment.config.options.executors import BACKEND_KEY, EXECUTORS, THREADS_KEY
from fedexp.experiment.config.options.models import MODELS
from fedexp.experiment.config.options.optimization import (
    CLIENT_OPTIMIZERS,
    SCHEDULE_KEYS,
    SERVER_OPTIMIZERS,
)
from fedexp.experiment.config.options.processes import PROCESSES
from fedexp.experiment.config.options.top_level import TOP_LEVEL_KEYS

GROUPS: dict[str, dict[str, Option]] = {
    "dataset": DATASETS,
    "partition": PARTITIONS,
    "composition": COMPOSITIONS,
    "model": MODELS,
    "process": PROCESSES,
    "client_optimizer": CLIENT_OPTIMIZERS,
    "server_optimizer": SERVER_OPTIMIZERS,
    "aggregator": AGGREGATORS,
    "attack": ATTACKS,
    "sampler": SAMPLERS,
    "conditions": CONDITIONS,
    "executor": EXECUTORS,
}
# The runner acts on these keys, unless the factory or the `_target_` has such a parameter.
RUNNER_KEYS: dict[str, tuple[Key, ...]] = {
    "dataset": (*HOLDOUT_KEYS, KNOWN_KEY),
    "composition": (TRANSFORMS_KEY,),
    "client_optimizer": SCHEDULE_KEYS,
    "server_optimizer": SCHEDULE_KEYS,
    "executor": (THREADS_KEY, BACKEND_KEY),
}
# The keys that are validated under a `_target_` too. Its other keys are passed as they are.
TARGET_KEYS: dict[str, tuple[Key, ...]] = {
    "dataset": HOLDOUT_KEYS,
    "client_optimizer": SCHEDULE_KEYS,
    "server_optimizer": SCHEDULE_KEYS,
    "aggregator": (INNER_KEY,),
}
# The runner uses these outside traced code. An option that takes one must declare it as well.
TOP_LEVEL_RUNTIME_INPUTS = ("name", "seed", "rounds", "evaluation.every")
# These groups run before tracing, and reach it only through the data that they produce.
DATA_GROUPS = ("dataset", "partition")


def get_default_option(group: str) -> Option:
    return next(iter(GROUPS[group].values()))


def find_options_with_key(group: str, key_name: str) -> list[str]:
    """Returns the names of the options of `group` that have the key `key_name`."""
    return [name for name, option in GROUPS[group].items() if key_name in option.key_names]


def list_result_neutral_keys() -> tuple[str, ...]:
    """Returns the full names of the keys that change no result, starting with `output_dir`."""
    keys = [*flatten_keys(TOP_LEVEL_KEYS), *_list_option_keys()]
    return tuple(dict.fromkeys(key.name for key in keys if not key.affects_result))


def list_input_path_keys() -> tuple[str, ...]:
    """Returns the full names of the options' keys that name files to read."""
    path_keys = (key for key in _list_option_keys() if key.annotation in (Path, Path | None))
    return tuple(dict.fromkeys(key.name for key in path_keys))


def _list_option_keys() -> list[Key]:
    return [
        key
        for group, options in GROUPS.items()
        for option in options.values()
        for key in flatten_keys(option.keys, f"{group}.")
    ]
