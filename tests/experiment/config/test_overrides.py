"""Overrides whose values contain characters that Hydra's grammar lacks."""

from pathlib import Path

import pytest

from fedexp import UsageError
from fedexp.cli.main import run_command
from fedexp.experiment.config.hydra_composition import compose_config

TABLE_OVERRIDES = ["dataset=table", "dataset.path=a.csv"]


@pytest.mark.parametrize(
    "name",
    [
        "Zürich.csv", "visits (1).csv", "visits (1, 2).csv", "export(2)", "O'Brien & Co.csv",
        "患者.csv", "a=b;c#1!.csv", "data[0-9].csv", "my data/a+b~.csv", 'say "x".csv',
    ],
)  # fmt: skip
def test_path_override_with_special_characters_is_preserved(name, working_directory):
    config = compose_config(["dataset=table", f"dataset.path={name}"])
    assert config["dataset"].settings["path"] == working_directory / name


def test_path_override_with_tilde_expands_to_home(working_directory):
    assert compose_config(["output_dir=~/runs"]).output_dir == Path.home() / "runs"


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("dataset.label=Größe (cm)", "label", "Größe (cm)"),
        ("dataset.features=[Größe, dose (mg),'a,b']", "features", ["Größe", "dose (mg)", "a,b"]),
        ("dataset.types={dose (mg):number,ü:code}", "types", {"dose (mg)": "number", "ü": "code"}),
        ("dataset.types={'a:b': code}", "types", {"a:b": "code"}),
        ("dataset.types.dose (mg)=number", "types", {"dose (mg)": "number"}),
        ("dataset.types.Sepal.Length=number", "types", {"Sepal.Length": "number"}),
        ("dataset.label=1.50", "label", "1.50"),
        ("dataset.known={città:[Forlì,Roma]}", "known", {"città": ["Forlì", "Roma"]}),
    ],
)
def test_column_override_with_special_characters_is_preserved(
    override, key, expected, working_directory
):
    assert compose_config([*TABLE_OVERRIDES, override])["dataset"].settings[key] == expected


def test_sweep_over_non_ascii_paths_reads_each_file(working_directory, capsys):
    for name in ("Zürich", "Genève (2)"):
        Path(f"{name}.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    sweep_overrides = [
        "dataset.path=Zürich.csv,Genève (2).csv",
        "dataset.label=y",
        "process=statistics",
    ]
    assert run_command(["run", "-m", "dataset=table", "rounds=1", *sweep_overrides]) == 0
    assert "2 finished" in capsys.readouterr().out


def test_override_exceeding_depth_limit_raises_usage_error(working_directory):
    with pytest.raises(UsageError, match="limit of 32 levels"):
        compose_config([f"model.hidden={'[' * 5000}{']' * 5000}"])
