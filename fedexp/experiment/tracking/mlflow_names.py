"""Maps names to the keys that MLflow accepts: short, relative paths of letters and digits."""

import hashlib
import posixpath
import re

_MAX_KEY_LENGTH = 250
_INVALID_CHARACTER = r"[^\w/. -]"
_ESCAPE_SEQUENCE = re.compile(r"_x([0-9a-f]{2,6})_")


def encode_name(name: str) -> str:
    """Escapes each invalid character of `name` as `_xHH_`, and truncates with a hash suffix."""
    pattern = rf"{_INVALID_CHARACTER}|_(?=x[0-9a-f]{{2,6}}[\W_])"
    if posixpath.normpath(name) != name or name.startswith(("/", "..")) or name == ".":
        pattern += r"|/|^\."
    key = re.sub(pattern, lambda match: f"_x{ord(match[0]):02x}_", name) or "_"
    if len(key) > _MAX_KEY_LENGTH:
        suffix = hashlib.sha256(key.encode()).hexdigest()[:8]
        return f"{key[: _MAX_KEY_LENGTH - len(suffix) - 1]}_{suffix}"
    return key


def decode_name(key: str) -> str:
    """Inverts `encode_name`, unless `key` was truncated."""
    return _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), key)


def assign_metric_key(name: str, assigned_keys: dict[str, str]) -> str:
    """Returns the MLflow key of the metric `name`.

    Metric keys label charts, so an invalid character becomes `_` unless that key is in use.

    Args:
        name: The metric's name in fedexp.
        assigned_keys: The key of each metric of the run so far. An entry for `name` is added.
    """
    if name not in assigned_keys:
        readable_key = encode_name(re.sub(_INVALID_CHARACTER, "_", name))
        is_in_use = readable_key in assigned_keys.values()
        assigned_keys[name] = encode_name(name) if is_in_use else readable_key
    return assigned_keys[name]
