"""Migrates the configs and identities of earlier run formats to the latest format."""

import ast

from omegaconf import DictConfig

from fedexp.experiment.config.resolved_config import FILE_PREFIX, INPUT_PATH_KEYS, MODULE_PREFIX
from fedexp.experiment.config.run_identity import Identity

# Strings in files of format 1. They are fixed, whatever the options are called in later releases.
_V1_PRIVATE_AGGREGATOR = "dp"
_V1_MODEL_FROM_FILE = "keras"
_V1_CODE_DIGESTS_KEY = "your own code or model"


def migrate_config(config: DictConfig, format_version: int) -> None:
    """Updates a `config` that was saved with `format_version`, in place.

    Format 1 derived the privacy noise from `seed`, which is now expressed by `noise_seed`.
    """
    aggregator = config.aggregator if format_version == 1 else None
    while isinstance(aggregator, DictConfig):
        if aggregator.get("name") == _V1_PRIVATE_AGGREGATOR:
            aggregator.noise_seed = config.seed
        aggregator = aggregator.get("inner")


def migrate_identity(recorded: Identity, format_version: int, current: Identity) -> Identity:
    """Returns the `recorded` identity in the latest format.

    Format 1 has absolute paths, and one list of digests for the model file and the target modules.

    Args:
        recorded: The identity in a run record or a checkpoint.
        format_version: The format of that file.
        current: The identity of the run being started. It supplies the entries that format 1 did
            not record, such as the digests of modules that the targets import.
    """
    if format_version > 1:
        return recorded
    migrated = {
        key: value
        for key, value in recorded.items()
        if key in current or key not in INPUT_PATH_KEYS
    }
    for key, value in recorded.items():
        is_aggregator_name = key.startswith("aggregator.") and key.endswith(".name")
        if is_aggregator_name and value == _V1_PRIVATE_AGGREGATOR:
            migrated[f"{key.removesuffix('name')}noise_seed"] = recorded["seed"]
    digests = ast.literal_eval(migrated.pop(_V1_CODE_DIGESTS_KEY))
    recorded_digests = dict(zip(_list_v1_digest_keys(recorded), digests, strict=False))
    return migrated | {
        key: recorded_digests.get(key, digest)
        for key, digest in current.items()
        if key.startswith((MODULE_PREFIX, FILE_PREFIX))
    }


def _list_v1_digest_keys(recorded: Identity) -> list[str]:
    """Returns the identity key of each digest in format 1's list, in the list's order."""
    has_model_file = recorded.get("model.name") == _V1_MODEL_FROM_FILE
    module_keys = [
        MODULE_PREFIX + target.rpartition(".")[0]
        for key, target in recorded.items()
        if key.endswith("._target_")
    ]
    return [f"{FILE_PREFIX}model.path", *module_keys] if has_model_file else module_keys
