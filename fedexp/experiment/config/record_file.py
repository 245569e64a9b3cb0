"""Reads the versioned JSON files of a run directory."""

import json
from pathlib import Path
from typing import Any

from fedexp.core.errors import UsageError

RECORD_FILE = ".run.json"
RECORD_FORMAT = 2


def read_record_fields(run_directory: Path) -> dict[str, Any] | None:
    """Returns the fields of the run record in `run_directory`, or `None` if it has no record."""
    path = run_directory / RECORD_FILE
    return parse_versioned_json(path, path.read_bytes(), RECORD_FORMAT) if path.exists() else None


def parse_versioned_json(path: Path, content: bytes, latest_format: int) -> dict[str, Any]:
    """Parses a JSON object whose `format` field is a version number.

    Args:
        path: The file that `content` came from, for error messages.
        content: The JSON text.
        latest_format: The highest version that this release can read.

    Raises:
        UsageError: If `content` is not such an object, or its version exceeds `latest_format`.
    """
    try:
        fields: dict[str, Any] = json.loads(content)
        is_supported = fields["format"] <= latest_format
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from error
    if not is_supported:
        raise UsageError(
            f"{path} was written by a later fedexp: its format is {fields['format']}, but this "
            f"version reads formats up to {latest_format}. Upgrade fedexp to open it."
        )
    return fields
