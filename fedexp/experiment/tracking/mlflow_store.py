"""The location of the MLflow store, and the environment in which MLflow is imported."""

import os
from pathlib import Path
from urllib.parse import quote

from fedexp.core.errors import UsageError
from fedexp.experiment.tracking.mlflow_private_api import relocate_store

DATABASE_FILE = "mlflow.db"
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


def get_tracking_uri(output_directory: Path) -> str:
    """Returns `MLFLOW_TRACKING_URI` if it is set, or else the database in `output_directory`."""
    return os.environ.get("MLFLOW_TRACKING_URI") or to_sqlite_uri(output_directory / DATABASE_FILE)


def to_sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(database.as_posix(), safe='/:')}"


def prepare_existing_store(output_directory: Path) -> str:
    """Returns the tracking URI for `output_directory`, after relocating a store that has moved.

    Raises:
        UsageError: If `output_directory` has no database and `MLFLOW_TRACKING_URI` is not set.
    """
    database = output_directory / DATABASE_FILE
    if "MLFLOW_TRACKING_URI" not in os.environ and not database.exists():
        raise UsageError(
            f"There are no runs in {output_directory}. Start one with 'fedexp run', "
            "or pass another directory as --output-dir."
        )
    relocate_store(database)
    return get_tracking_uri(output_directory)


def get_mlflow_environment() -> dict[str, str]:
    """Returns `os.environ`, with defaults that stop MLflow from contacting other hosts."""
    return _ENVIRONMENT_DEFAULTS | dict(os.environ)
