"""A run's identity: its config, its data and the user's code. Resuming requires that it match."""

import hashlib
from functools import cache
from typing import Any

from fedexp.core.errors import UsageError
from fedexp.experiment.config.resolved_config import (
    FILE_PREFIX,
    IMPLICIT_DEFAULTS,
    MODULE_PREFIX,
    RESULT_NEUTRAL_KEYS,
    Config,
    to_parameters,
)

INPUTS_PARAMETER = "inputs"  # the logged parameter that holds `compute_inputs_digest`

Identity = dict[str, str]

_DATA_KEY = "the data"
_MAX_SHOWN_LENGTH = 60
_SECRET_HASH_LENGTH = 16


def compute_identity(config: Config, data_fingerprint: str) -> Identity:
    """Returns the identity of a run. Files count by content, not by path, so a project can move."""
    return _get_masked_settings(config) | {_DATA_KEY: data_fingerprint} | config.code_digests


def check_resume_compatibility(recorded: Identity, current: Identity, config: Config) -> None:
    """Raises `UsageError` unless the identities differ only by an increase of `rounds`."""
    recorded, current = IMPLICIT_DEFAULTS | recorded, IMPLICIT_DEFAULTS | current
    exempt_keys = ("rounds", *config.restated_keys)
    if differences := [
        _describe_difference(key, recorded.get(key), current.get(key))
        for key in recorded | current
        if key not in exempt_keys and recorded.get(key) != current.get(key)
    ]:
        raise UsageError(f"Cannot resume: {'; '.join(differences)}.")
    recorded_rounds = int(recorded["rounds"])
    if recorded_rounds > config.rounds:
        raise UsageError(
            f"Cannot resume with rounds={config.rounds}: "
            f"the run has {recorded_rounds:,} rounds, and can only take more."
        )
    for key, value in config.flat_settings.items() if recorded_rounds != config.rounds else ():
        if (key.endswith(".target_epsilon") and value is not None) or (
            key.endswith(".schedule") and value in ("linear", "cosine")
        ):
            raise UsageError(
                f"Cannot resume with rounds={config.rounds}: "
                f"{key} was planned for {recorded_rounds} rounds."
            )


def compute_inputs_digest(config: Config, data_digest: str | None) -> str:
    """Returns a digest of what logged parameters omit: data, code and environment variables."""
    parameters = config.parameters
    secret_hashes = [
        value for key, value in _get_masked_settings(config).items() if value != parameters[key]
    ]
    return compute_short_digest((data_digest, [*config.code_digests.values(), *secret_hashes]))


def compute_short_digest(value: object) -> str:
    """Returns the first 12 hexadecimal digits of the SHA-256 of `repr(value)`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _get_masked_settings(config: Config) -> dict[str, str]:
    """Returns the settings that affect results, without paths, and with secrets hashed."""
    excluded_keys = (*RESULT_NEUTRAL_KEYS, *config.paths)
    settings = to_parameters(config.to_stored(_mask_value))
    return {key: value for key, value in settings.items() if key not in excluded_keys}


def _mask_value(interpolation: str, value: Any) -> str:
    return f"{interpolation} {_hash_secret(interpolation, repr(value))}"


@cache
def _hash_secret(salt: str, secret: str) -> str:
    """Uses a password hash, since `secret` may be a password."""
    return hashlib.scrypt(
        secret.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=_SECRET_HASH_LENGTH // 2
    ).hex()


def _describe_difference(key: str, recorded: str | None, current: str | None) -> str:
    if key.startswith((_DATA_KEY, MODULE_PREFIX, FILE_PREFIX)):
        return f"{key} has changed"
    if current and recorded and "${" in current:
        prefix = current[:-_SECRET_HASH_LENGTH]
        if prefix == recorded[:-_SECRET_HASH_LENGTH]:
            return f"the value of {key} has changed (to accept that, add '{key}={prefix[:-1]}')"
    current_text, recorded_text = (str(value)[:_MAX_SHOWN_LENGTH] for value in (current, recorded))
    return f"{key} is {current_text}, but the run has {recorded_text}"
