"""The parsing of config files, and its limits."""

from pathlib import Path

import pytest
from config_files import write_file

from fedexp import UsageError
from fedexp.cli.main import run_command
from fedexp.experiment.config.hydra_composition import compose_config

TABLE_OVERRIDES = ["dataset=table", "dataset.path=a.csv"]
EXPERIMENT = "defaults:\n  - override /model: cnn\nname: zürich\nrounds: 3\n"


def create_expanding_config(reference):
    """Nine levels, each with nine references to the one before."""
    levels = (f"  l{i}: &l{i} [{', '.join([reference(i - 1)] * 9)}]\n" for i in range(1, 10))
    return f"model:\n  _target_: a.b\n  l0: &l0 [x]\n{''.join(levels)}"


@pytest.mark.parametrize(
    "content",
    [EXPERIMENT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    + [EXPERIMENT.replace("\n", "\r\n")],
    ids=["utf-8", "byte-order mark", "utf-16", "crlf"],
)
def test_experiment_file_in_any_unicode_encoding_composes(working_directory, content):
    write_file(working_directory / "experiments/mine.yaml", content)
    config = compose_config(["+experiment=mine"])
    assert (config.name, config.rounds, config["model"].option) == ("zürich", 3, "cnn")


def test_yaml_category_names_are_parsed_as_strings(working_directory):
    Path("experiments").mkdir()
    Path("experiments/mine.yaml").write_text(
        "composition: {shuffle: no}\n"
        "dataset:\n  ignore: [No]\n  known: {smoker: [no, yes], on: [007, 12:30, 5]}\n"
    )
    config = compose_config([*TABLE_OVERRIDES, "+experiment=mine"])
    assert config["dataset"].settings["known"] == {
        "smoker": ["no", "yes"],
        "on": ["007", "12:30", 5],
    }
    assert config["dataset"].settings["ignore"] == ["No"]
    assert config["composition"].settings["shuffle"] is False


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"name: {'[' * 5000}{']' * 5000}", "limit of 32 levels"),
        ("".join(f"{' ' * i}a:\n" for i in range(1000)), "limit of 32 levels"),
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "32 levels"),
        ("name: &self [*self]", "limit of 32 levels"),
        (create_expanding_config(lambda i: f"*l{i}"), "aliases expand to more than the limit"),
        (create_expanding_config(lambda i: f"'${{model.l{i}}}'"), "limit of 20,000 values"),
        (create_expanding_config(lambda i: f"'a${{..l{i}}}'"), "limit of 20,000 values"),
        ("name: ${output_dir}\noutput_dir: ${name}", "circular"),
        (f"name: {'x' * 3_000_000}", "limit is 2,097,152"),
    ],
    ids=range(9),
)
def test_config_file_exceeding_limit_raises_usage_error(
    content, message, working_directory, capsys
):
    Path("experiments").mkdir()
    Path("experiments/large.yaml").write_text(content)
    with pytest.raises(UsageError, match=message):
        compose_config(["+experiment=large"])
    Path("extra/experiment").mkdir(parents=True)
    Path("extra/experiment/other.yaml").write_text(f"# @package _global_\n{content}")
    assert run_command(["run", "--config-dir", "extra", "+experiment=other"]) == 2
    assert message in capsys.readouterr().err
