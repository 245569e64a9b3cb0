"""Run directories: their paths, their run records, and their links to MLflow runs."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from fedexp import __version__
from fedexp.experiment.config.record_file import RECORD_FILE, RECORD_FORMAT, read_record_fields
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.run_identity import Identity, compute_identity, compute_short_digest
from fedexp.experiment.storage.atomic_files import write_text

JOB_DIRECTORY_PREFIX = "job_"
MLFLOW_LINK_FILE = ".mlflow.json"

History = dict[int, dict[str, float]]


@dataclass
class RunRecord:
    """The progress of a run. The field names are the keys of `.run.json`.

    Attributes:
        name: The run's name in MLflow.
        origin: The project directory, in which the command was started.
        parent: The directory of the run's sweep, if it belongs to one.
        status: RUNNING, FINISHED, PRUNED, FAILED or KILLED.
        identity: The settings and digests that a resumed run must match.
        history: The metrics of each step.
        format: The format version of the file that the record was read from.
    """

    name: str
    origin: str
    parent: str | None = None
    status: str = "RUNNING"
    identity: Identity = field(default_factory=dict)
    history: History = field(default_factory=dict)
    format: int = RECORD_FORMAT

    @classmethod
    def from_directory(cls, run_directory: Path) -> Self | None:
        """Reads the record in `run_directory`. Returns `None` if there is none."""
        if (fields := read_record_fields(run_directory)) is None:
            return None
        fields["history"] = parse_history(fields["history"])
        return cls(**fields)

    def write_to_directory(self, run_directory: Path) -> None:
        """Atomically replaces the record in `run_directory`, in the latest format."""
        fields = asdict(self) | {"format": RECORD_FORMAT}
        write_text(run_directory / RECORD_FILE, json.dumps(fields))


def parse_history(history: dict[str, Any]) -> History:
    """Converts the string keys of a `history` that was read from JSON to integer steps."""
    return {int(step): metrics for step, metrics in history.items()}


def collect_metric_names(*histories: History) -> set[str]:
    """Returns the name of every metric that any step of `histories` has."""
    return {name for history in histories for metrics in history.values() for name in metrics}


def read_mlflow_link(run_directory: Path) -> dict[str, Any]:
    """Returns the link from `run_directory` to its MLflow run.

    Returns:
        A dict with the MLflow run's `id`, which is empty if there is no such run; `is_sent`, which
        is true if MLflow has stored the whole run; and, if there is a run, its `experiment` id.
    """
    with suppress(FileNotFoundError):
        return dict(json.loads((run_directory / MLFLOW_LINK_FILE).read_bytes()))
    return {"id": "", "is_sent": False}


def update_mlflow_link(run_directory: Path, **changes: Any) -> None:
    """Atomically sets the fields in `changes` in the MLflow link of `run_directory`."""
    link = read_mlflow_link(run_directory) | changes
    write_text(run_directory / MLFLOW_LINK_FILE, json.dumps(link))


def find_linked_runs(output_directory: Path) -> list[Path]:
    """Returns the run directories under `output_directory` that have an MLflow link."""
    return [link.parent for link in output_directory.glob(f"*/*/{MLFLOW_LINK_FILE}")]


def generate_run_directory_path(config: Config) -> Path:
    """Returns a unique, timestamped path in the experiment directory of `config`."""
    return config.experiment_directory / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid4().hex[:8]}"


def get_job_directory(config: Config, data_fingerprint: str) -> Path:
    """Returns a job's directory, whose name depends on neither its sweep nor the project's path."""
    project = config.project_directory
    input_paths = {
        key: path.relative_to(project) if path.is_relative_to(project) else path
        for key, path in config.paths.items()
        if key != "output_dir"
    }
    identity = compute_identity(config, data_fingerprint), input_paths, __version__
    return config.experiment_directory / f"{JOB_DIRECTORY_PREFIX}{compute_short_digest(identity)}"
