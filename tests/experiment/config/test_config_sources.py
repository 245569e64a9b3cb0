"""How Hydra finds the built-in options and the user's files."""

import pytest
from config_files import write_file
from hydra.core.object_type import ObjectType

from fedexp import UsageError
from fedexp.experiment.config.hydra_composition import compose_config, initialize_hydra
from fedexp.experiment.config.hydra_private_api import get_hydra_application
from fedexp.experiment.config.options import GROUPS


def test_project_files_override_built_in_configs(working_directory):
    write_file(working_directory / "experiments/quickstart.yaml", "rounds: 7\n")
    write_file(
        working_directory / "experiments/more/mine.yaml",
        "defaults:\n  - /experiment/quickstart\nseed: 2\n",
    )
    write_file(working_directory / "experiments/broken.yaml", "rounds: [\n")
    write_file(working_directory / "conf/model/mlp.yaml", "name: mlp\nhidden: [3]\n")
    config = compose_config(["+experiment=more/mine"])
    assert (config.rounds, config.seed, config["model"].settings) == (7, 2, {"hidden": [3]})
    with pytest.raises(UsageError, match=r"(?s)broken\.yaml.*line 2"):
        compose_config(["+experiment=broken"])


def test_hydra_lists_built_in_and_project_options(working_directory):
    write_file(working_directory / "conf/model/wide.yaml", "name: mlp\n")
    with initialize_hydra(working_directory):
        loader = get_hydra_application().config_loader
        assert set(loader.get_group_options("", ObjectType.GROUP)) == {*GROUPS, "hydra"}
        for group, options in GROUPS.items():
            project_options = ["wide"] * (group == "model")
            assert loader.get_group_options(group) == sorted([*options, *project_options])


def test_project_option_extends_built_in_option_through_defaults(working_directory):
    write_file(working_directory / "conf/model/wide.yaml", "defaults: [cnn, _self_]\nhidden: [9]\n")
    model = compose_config(["model=wide"])["model"]
    assert model.to_dict() == {"name": "cnn", "filters": [32, 64], "hidden": [9], "dropout": 0.0}


def test_project_option_file_is_available_as_inner_aggregator(working_directory):
    write_file(working_directory / "conf/aggregator/coarse.yaml", "name: quantized\nbits: 2\n")
    aggregator = compose_config(["aggregator=clipped", "aggregator.inner=coarse"])["aggregator"]
    expected = {"name": "quantized", "bits": 2, "inner": {"name": "mean"}}
    assert aggregator.to_dict()["inner"] == expected


def test_mutated_settings_do_not_change_declared_defaults(working_directory):
    overrides = ["aggregator=clipped", "model=cnn"]
    compose_config(overrides)["model"].settings["hidden"].append(1)
    assert compose_config(overrides)["model"].settings["hidden"] == [128]
