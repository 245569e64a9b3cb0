"""Validation of whole configs."""

import subprocess
import sys

import pytest
from commands import FEDEXP_COMMAND, get_clean_environment
from config_files import write_file

from fedexp import UsageError
from fedexp.experiment.config.directories import find_config_files
from fedexp.experiment.config.hydra_composition import compose_config

MEMORY_LIMIT_BYTES = 6 * 2**30


def test_every_shipped_experiment_composes(working_directory):
    names = find_config_files("experiments", working_directory)
    assert {"quickstart", "fashion_mnist", "canonical_sum", "temperature"} <= set(names)
    assert [compose_config([f"+experiment={name}"]).name for name in names] == list(names)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+experiment=quickstrat", "Did you mean 'quickstart'"),
        ("quickstart", r"\+experiment=quickstart"),
        ("modle=cnn", "Did you mean 'model'"),
        ("model=cn", "Did you mean 'cnn'"),
        ("round=3", "Did you mean 'rounds'"),
        ("evaluation.evry=3", "Did you mean 'every'"),
        ("client_optimizer.momentun=0.9", "Did you mean 'momentum'"),
        ("+mu=1", r"no key 'mu'.*process\.mu"),
        ("+process.mu=1", "belongs to process=fedprox"),
        ("+process.nu=1", "takes no keys"),
        ("aggregator=clipped aggregator.inner=medain", "Did you mean 'median'"),
        ("aggregator=clipped aggregator.inner.share=0.1", "aggregator.inner=trimmed_mean"),
        ("lr=0.1", "client_optimizer.lr or server_optimizer.lr"),
        ("partition.alpha=0.1", "belongs to partition=dirichlet"),
        ("+experiment=quickstart partition=iid partition.alpha=0.1", "partition=dirichlet"),
        ("executor.lowering=vectorised", "Did you mean 'vectorized'"),
        ("model=keras", r"model\.path needs a value"),
        ("rounds=1.5", "rounds must be an integer"),
        ("rounds=0", "rounds must be from 1"),
        ("evaluation=3", "has the keys"),
        ("client_optimizer.lr=nan", r"client_optimizer\.lr must be at least 0"),
        ("model.hidden=64", "list of integers"),
        ("model.hidden=[64,-1]", r"model\.hidden must be from 1"),
        ("seed=${nothing}", "nothing"),
        ("dataset=table dataset.path=a dataset.types={a:numbr}", "Did you mean 'number'"),
        ("dataset=table dataset.path=a dataset.features=age", "a list of names"),
        ("dataset=table dataset.path=${package:absent}", "pip install --no-deps absent"),
        ("dataset._target_=a.b dataset.test_fraction=2", "test_fraction must be above 0"),
        ("seed=1,2", "multirun"),
        ("model.hidden=[1,2", r"cannot parse 'model.hidden=\[1,2"),
    ],
)
def test_invalid_override_raises_usage_error_with_hint(overrides, message, working_directory):
    with pytest.raises(UsageError, match=message):
        compose_config(overrides.split())


def test_replaced_experiment_option_drops_its_keys(working_directory, capsys):
    partition = compose_config(["+experiment=quickstart", "partition=iid"])["partition"]
    assert partition.to_dict() == {"name": "iid", "clients": 20}
    assert "partition.alpha" in capsys.readouterr().err


def test_target_replacing_option_receives_only_explicit_keys(working_directory):
    write_file(
        working_directory / "experiments/mine.yaml", "client_optimizer: {_target_: a.b, lr: 0.05}\n"
    )
    assert compose_config(["+experiment=mine"])["client_optimizer"].settings == {"lr": 0.05}
    replaced = compose_config(
        ["+experiment=quickstart", "composition._target_=a.b", "composition.epochs=1"]
    )
    assert replaced["composition"].settings == {"epochs": 1}


def test_nested_aggregators_from_file_and_overrides_are_merged(working_directory):
    nested = "defaults:\n  - override /aggregator: clipped\naggregator: {inner: quantized}\n"
    write_file(working_directory / "experiments/mine.yaml", nested)
    overrides = [
        "+experiment=mine",
        "aggregator.inner.bits=2",
        "aggregator.inner.inner=trimmed_mean",
    ]
    assert compose_config(overrides)["aggregator"].to_dict()["inner"] == {
        "name": "quantized",
        "inner": {"name": "trimmed_mean", "share": 0.2},
        "bits": 2,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: cnn\n", "override /model"),
        ("sampler: {client: 3}\n", "Did you mean 'clients'"),
        ("rounds: 1\nrounds: 2\n", "duplicate key"),
        ("", "is empty"),
        ("seed: 1\nrounds:\xa02\nname: a\n", "non-breaking space"),
        ("- rounds: 1\n", "keys and values"),
        ("defaults:\n  - override /modle: cnn\n", "modle"),
    ],
)
def test_invalid_experiment_file_raises_usage_error(working_directory, content, message):
    write_file(working_directory / "experiments/mine.yaml", content)
    with pytest.raises(UsageError, match=message):
        compose_config(["+experiment=mine"])


def test_relative_paths_resolve_from_project_directory(working_directory):
    config = compose_config(["dataset=fashion_mnist", "dataset.path=data"])
    assert config["dataset"].settings["path"] == working_directory / "data"
    assert config.output_dir == working_directory / "outputs"


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("--help", 0, "fedexp run +experiment=quickstart"),
        ("run --help", 0, "--multirun"),
        ("data --json", 0, '"classes": 10'),
        ("list", 0, "fashion_mnist"),
        ("run +experiment=quickstart --cfg job", 0, "alpha: 0.5"),
        ("run +experiment=quickstart sampler.client=3", 2, "Did you mean 'clients'?"),
        ("run roundz=3 --cfg job", 2, "Did you mean 'rounds'?"),
        ("run model=keras --cfg job", 0, "path: ???"),
        ("run model=cn", 2, "Did you mean 'cnn'?"),
        ("run --multirnu", 2, "Did you mean '--multirun'?"),
        ("rnu", 2, "Did you mean 'run'?"),
        ("ui", 2, "There are no runs"),
    ],
)
def test_lightweight_command_imports_neither_tensorflow_nor_mlflow(
    arguments, status, expected, working_directory
):
    command = [sys.executable, "-X", "importtime", "-m", "fedexp", *arguments.split()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == status
    assert expected in (process.stderr if status else process.stdout)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not imported & {"tensorflow", "mlflow"}
    assert "Traceback" not in process.stderr
    assert not list(working_directory.iterdir())


def test_layer_list_exceeding_length_limit_raises_usage_error(working_directory):
    with pytest.raises(UsageError, match="257 entries, and the limit is 256"):
        compose_config([f"model.hidden={[4] * 257}"])


def test_model_exceeding_memory_limit_exits_with_usage_error(working_directory):
    command = f'ulimit -v {MEMORY_LIMIT_BYTES // 1024}; exec "$@"'
    arguments = ["run", "model.hidden=[65536,65536,65536]"]
    process = subprocess.run(
        ["bash", "-c", command, "bash", *FEDEXP_COMMAND, *arguments],
        capture_output=True,
        text=True,
        env=get_clean_environment(),
    )
    assert (process.returncode, "Traceback" in process.stderr) == (2, False)
    assert "and the limit is 0.8 GB" in process.stderr


def test_jax_backend_without_jax_names_the_extra(working_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(UsageError, match=r"fedexp\[jax\]"):
        compose_config(["executor=reference", "executor.backend=jax"])
