"""`checkpoint.npz`: the state from which a run resumes, as arrays and JSON, without pickle."""

import json
import time
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from fedexp.core.types.definitions import StructType, Type, flatten_type, get_member_type
from fedexp.core.types.values import Array, from_host_leaves, to_host_leaves
from fedexp.data.io.file_discovery import translate_read_errors
from fedexp.experiment.config.record_file import parse_versioned_json
from fedexp.experiment.config.run_identity import Identity, check_resume_compatibility
from fedexp.experiment.run.training import TrainingSession
from fedexp.experiment.storage.atomic_files import replace_file
from fedexp.experiment.storage.migrations import migrate_identity
from fedexp.experiment.storage.npz import write_array
from fedexp.experiment.storage.run_directory import History, parse_history
from fedexp.simulation.cohort_schedulers import SchedulerState

CHECKPOINT_FILE = "checkpoint.npz"
CHECKPOINT_FORMAT = 2
_METADATA_MEMBER = "facts.json"
_MIN_INTERVAL_SECONDS, _MAX_TIME_FRACTION = 5.0, 0.005
_WRITE_BYTES_PER_SECOND = 3e8  # estimates the cost of client states added since the last save


class CheckpointManager:
    """Saves and restores `training` in `run_directory`, for the run with this `identity`."""

    def __init__(self, run_directory: Path, training: TrainingSession, identity: Identity) -> None:
        self._path, self._training = run_directory / CHECKPOINT_FILE, training
        self._config = training.experiment.config
        state_type = training.experiment.process.state_type
        self._identity = identity | {"the state's type": str(state_type)}
        self._state_type = _strip_placements(state_type)
        self._last_save_time, self._last_save_seconds = time.monotonic(), 0.0

    def is_due(self, round_: int, is_last: bool) -> bool:
        """Whether to save after `round_`.

        Without `checkpoint.every`, saving takes at most `_MAX_TIME_FRACTION` of the run's time.
        """
        if (interval := self._config.checkpoint["every"]) is not None:
            return bool(interval) and (is_last or round_ % interval == 0)
        state_seconds = self._training.client_states.byte_count / _WRITE_BYTES_PER_SECOND
        save_seconds = max(self._last_save_seconds, state_seconds)
        min_interval = max(_MIN_INTERVAL_SECONDS, save_seconds / _MAX_TIME_FRACTION)
        return is_last or time.monotonic() - self._last_save_time >= min_interval

    def save_checkpoint(self, round_: int, history: History) -> None:
        """Replaces the checkpoint atomically. `round_` is -1 before the evaluation at step 0."""
        start_time = time.monotonic()
        # A private run's checkpoint holds its secret keys.
        permissions = 0o600 if self._training.experiment.accountant else 0o666
        try:
            with (
                replace_file(self._path, permissions) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                archive.writestr(_METADATA_MEMBER, self._serialize_metadata(round_, history))
                self._write_arrays(archive)
        finally:
            self._last_save_time = time.monotonic()
            self._last_save_seconds = self._last_save_time - start_time

    def restore_checkpoint(self) -> tuple[int, History] | None:
        """Loads the checkpoint into the session, and returns its round and metric history.

        Returns `None` if there is no checkpoint.

        Raises:
            UsageError: If the checkpoint is unreadable, or belongs to a run with another identity.
        """
        if not self._path.exists():
            return None
        training = self._training
        with translate_read_errors(self._path, KeyError), np.load(self._path) as archive:
            serialized = archive.zip.read(_METADATA_MEMBER)
            metadata = parse_versioned_json(self._path, serialized, CHECKPOINT_FORMAT)
            recorded = migrate_identity(metadata["identity"], metadata["format"], self._identity)
            check_resume_compatibility(recorded, self._identity, self._config)
            leaf_count = len(flatten_type(self._state_type))
            leaves = (_decode_strings(archive[f"server/{index}"]) for index in range(leaf_count))
            training.state = from_host_leaves(leaves, self._state_type)
            training.client_metrics = {
                name: archive[f"figures/{index}"] for index, name in enumerate(metadata["figures"])
            }
            with archive.zip.open("client_states") as records:
                training.client_states.restore_states(archive["clients"], records)
        training.scheduler_state = SchedulerState(**metadata["timeline"])
        training.has_trained, training.consecutive_drop_count, lowerings = metadata["progress"]
        training.lowerings = set(lowerings)
        return metadata["round"], parse_history(metadata["history"])

    def _serialize_metadata(self, round_: int, history: History) -> str:
        training = self._training
        lowerings = sorted(training.lowerings)
        metadata = {
            "format": CHECKPOINT_FORMAT,
            "identity": self._identity,
            "round": round_,
            "history": history,
            "timeline": asdict(training.scheduler_state),
            "progress": [training.has_trained, training.consecutive_drop_count, lowerings],
            "figures": list(training.client_metrics),
        }
        return json.dumps(metadata)

    def _write_arrays(self, archive: zipfile.ZipFile) -> None:
        training, states = self._training, self._training.client_states
        for index, leaf in enumerate(to_host_leaves(training.state, self._state_type)):
            write_array(archive, f"server/{index}", _encode_strings(leaf))
        for index, column in enumerate(training.client_metrics.values()):
            write_array(archive, f"figures/{index}", column)
        write_array(archive, "clients", np.array(states.clients, int))
        with archive.open("client_states", "w", force_zip64=True) as member:
            states.write_states(member)


def _strip_placements(type_: Type) -> Type:
    member_type = get_member_type(type_)
    if isinstance(member_type, StructType):
        return member_type.with_members(map(_strip_placements, member_type))
    return member_type


def _encode_strings(array: Array) -> Array:
    """Converts bytes to hexadecimal, since NumPy would pickle them or strip trailing zeros."""
    return np.vectorize(bytes.hex, [str])(array) if array.dtype == object else array


def _decode_strings(array: Array) -> Array:
    return np.vectorize(bytes.fromhex, [object])(array) if array.dtype.kind == "U" else array
