import json
from pathlib import Path

import pytest
from mlflow import MlflowClient

from fedexp.cli.main import run_command
from fedexp.experiment.storage.run_directory import read_mlflow_link
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri
from fedexp.experiment.tracking.mlflow_writer import MlflowWriter


def test_column_name_with_punctuation_is_logged_and_compared(project, capsys):
    rows = "".join(f"{i % 3},{i % 7},{'ab'[i % 2]}\n" for i in range(40))
    Path("Zürich (1).csv").write_text(f"dose (mg),Größe/,y\n{rows}")
    command = ["run", "name=doses", "dataset=table", "dataset.path=Zürich (1).csv", "rounds=1"]
    command += ["dataset.label=y", "model=linear"]
    for kind in ("number", "category"):
        assert (
            run_command([*command, f'dataset.types={{"dose (mg)": {kind}, Größe/: number}}']) == 0
        )
    capsys.readouterr()
    assert run_command(["compare", "doses", "--json"]) == 0
    assert [row["settings"] for row in json.loads(capsys.readouterr().out)] == [
        {"dataset.types.dose (mg)": kind} for kind in ("category", "number")
    ]
    assert run_command(["compare", "doses", "dataset.types.dose (mg)=number", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 1


def test_writer_with_rejected_entity_stores_the_others(project):
    (run := project / "outputs/writer/run").mkdir(parents=True)
    writer, uri = MlflowWriter(), get_tracking_uri(project / "outputs")
    writer.connect_to_store("", uri, str(project / "outputs"))
    writer.open_run(str(run), "writer", "run", str(project), None)
    store, run_id = MlflowClient(uri), read_mlflow_link(run)["id"]
    store.log_param(run_id, "existing", "old")
    with pytest.raises(Exception, match="existing"):
        writer.log_params_and_tags(str(run), {"a": "1", "existing": "new", "z": "2"}, {"tag": "3"})
    writer.log_metrics(str(run), 1, {"before": 1.0, "rejected": "text", "after": 2.0}, 0)
    with pytest.raises(Exception, match="valid double"):
        writer.end_run(str(run), "FINISHED")
    stored = store.get_run(run_id)
    assert stored.data.params == {"a": "1", "existing": "old", "z": "2"}
    assert stored.data.metrics == {"before": 1.0, "after": 2.0}
    assert (stored.data.tags["tag"], stored.info.status) == ("3", "FINISHED")
    assert not read_mlflow_link(run)["is_sent"]
