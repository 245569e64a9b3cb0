"""Each test fails if MLflow changes a private detail that `mlflow_private_api` relies on."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fedexp.experiment.tracking.mlflow_private_api import (
    ARTIFACTS_DIRECTORY,
    DIRECTORY_TAG,
    clear_artifact_repository_cache,
    get_max_value_lengths,
    relocate_store,
)
from fedexp.experiment.tracking.mlflow_store import DATABASE_FILE, to_sqlite_uri


def create_client(directory):
    uri = to_sqlite_uri(directory / DATABASE_FILE)
    return MlflowClient(uri, uri)


def create_run(directory):
    client = create_client(directory)
    experiment_id = client.get_experiment_by_name("test").experiment_id
    return client.create_run(experiment_id, tags={DIRECTORY_TAG: str(directory / "run")}).info


def copy_store(directory, tmp_path):
    copy = Path(shutil.copytree(directory, tmp_path / "copy"))
    relocate_store(copy / DATABASE_FILE)
    return copy


@pytest.fixture(name="original", scope="module")
def create_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    create_client(directory).create_experiment("test", (directory / ARTIFACTS_DIRECTORY).as_uri())
    return directory


def test_relocate_store_after_copy_updates_every_location(original, tmp_path):
    client, run = create_client(original), create_run(original)
    model = client.create_logged_model(run.experiment_id, "model", run.run_id)
    client.create_registered_model("registered")
    client.create_model_version("registered", model.artifact_location)

    client = create_client(copy := copy_store(original, tmp_path))

    locations = [
        client.get_experiment(run.experiment_id).artifact_location,
        client.get_run(run.run_id).info.artifact_uri,
        client.get_logged_model(model.model_id).artifact_location,
        client.get_model_version("registered", "1").source,
        client.get_model_version_download_uri("registered", "1"),
    ]
    root = (copy / ARTIFACTS_DIRECTORY).as_uri()
    assert [location for location in locations if not location.startswith(root)] == []
    assert client.get_run(run.run_id).data.tags[DIRECTORY_TAG] == str(copy / "run")


def test_clear_artifact_repository_cache_redirects_uploads_to_copied_store(original, tmp_path):
    def upload_file(directory, name):
        (tmp_path / name).touch()
        create_client(directory).log_artifact(run_id, str(tmp_path / name))

    run_id = create_run(original).run_id
    upload_file(original, "first.txt")
    copy = copy_store(original, tmp_path)

    upload_file(copy, "cached.txt")
    clear_artifact_repository_cache()
    upload_file(copy, "cleared.txt")

    assert {path.name for path in original.rglob("*.txt")} == {"first.txt", "cached.txt"}
    assert {path.name for path in copy.rglob("*.txt")} == {"first.txt", "cleared.txt"}


@pytest.mark.parametrize(("method", "index"), [("log_param", 0), ("set_tag", 1)])
def test_get_max_value_lengths_matches_store_limits(original, method, index, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRUNCATE_LONG_VALUES", "false")
    log_value, run_id = getattr(create_client(original), method), create_run(original).run_id
    max_length = get_max_value_lengths()[index]

    log_value(run_id, "longest", "x" * max_length)
    with pytest.raises(MlflowException, match="exceeds the maximum length"):
        log_value(run_id, "too_long", "x" * (max_length + 1))
