"""Every use of MLflow's private API: its SQLite tables, its repository cache, and its limits.

MLflow is imported inside the functions, since commands import this module before they need MLflow.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path, PurePath
from urllib.parse import urlparse
from urllib.request import url2pathname

ARTIFACTS_DIRECTORY = "artifacts"
DIRECTORY_TAG = "folder"  # the tag with the path of a run's directory
_LOCATION_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

_LOCK_TIMEOUT_SECONDS = 60
_OUTDATED_ROOTS_QUERY = f"""
    SELECT DISTINCT artifact_location FROM experiments
    WHERE artifact_location LIKE 'file:%/{ARTIFACTS_DIRECTORY}' AND artifact_location != ?
"""


def get_max_value_lengths() -> tuple[int, int]:
    """Returns the maximum number of characters in a parameter's value, and in a tag's value."""
    from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH, MAX_TAG_VAL_LENGTH

    return MAX_PARAM_VAL_LENGTH, MAX_TAG_VAL_LENGTH


def clear_artifact_repository_cache() -> None:
    """Makes MLflow look up artifact locations again.

    It caches them for the whole process by run id alone, and a copy of a store has the same ids.
    """
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()


def relocate_store(database: Path) -> None:
    """Points experiments, runs and models at the artifacts directory beside `database`.

    MLflow stores absolute locations, which are wrong once the store is moved or copied, and its
    API cannot change them.
    """
    if not database.is_file():
        return
    new_root = database.with_name(ARTIFACTS_DIRECTORY)
    # A read-only or damaged database is left to MLflow, which reads it or reports the error.
    with (
        suppress(sqlite3.DatabaseError),
        closing(sqlite3.connect(database, timeout=_LOCK_TIMEOUT_SECONDS)) as connection,
        connection,
    ):
        for (old_uri,) in connection.execute(_OUTDATED_ROOTS_QUERY, [new_root.as_uri()]).fetchall():
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?",
                [new_root.as_uri(), old_uri],
            )
            old_root = to_local_path(old_uri)
            _relocate_artifacts(connection, old_root, new_root)
            _relocate_directory_tags(connection, old_root.parent, new_root.parent)


def to_local_path(uri: str) -> Path:
    """Converts a `file:` URI, as MLflow stores it, to a path."""
    return Path(url2pathname(urlparse(uri).path))


def _relocate_artifacts(connection: sqlite3.Connection, old_root: Path, new_root: Path) -> None:
    for table, column in _LOCATION_COLUMNS:
        query = f"SELECT rowid, {column} FROM {table} WHERE {column} LIKE 'file:%'"
        for row_id, uri in connection.execute(query).fetchall():
            if new_path := _find_moved_path(to_local_path(uri), old_root, new_root):
                update = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
                connection.execute(update, [new_path.as_uri(), row_id])


def _relocate_directory_tags(
    connection: sqlite3.Connection, old_root: Path, new_root: Path
) -> None:
    query = "SELECT rowid, value FROM tags WHERE key = ?"
    for row_id, directory in connection.execute(query, [DIRECTORY_TAG]).fetchall():
        if new_path := _find_moved_path(Path(directory), old_root, new_root):
            connection.execute("UPDATE tags SET value = ? WHERE rowid = ?", [str(new_path), row_id])


def _find_moved_path(path: Path, old_root: PurePath, new_root: Path) -> Path | None:
    """Returns `path` rebased onto `new_root`.

    Returns `None` if `path` is outside `old_root`, or if it exists and the rebased path does not.
    """
    if not path.is_relative_to(old_root):
        return None
    new_path = new_root / path.relative_to(old_root)
    return new_path if new_path.exists() or not path.exists() else None
