"""The declarations of the built-in options."""

from itertools import zip_longest

import pytest

from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.config.options import GROUPS, RUNNER_KEYS, TOP_LEVEL_RUNTIME_INPUTS
from fedexp.experiment.config.resolved_config import INPUT_PATH_KEYS, RESULT_NEUTRAL_KEYS, Component

OPTIONS = [(group, name) for group, options in GROUPS.items() for name in options]


@pytest.mark.parametrize("groups", [["process"], [name for name in GROUPS if name != "process"]])
def test_every_option_composes_with_its_declared_keys(groups, working_directory):
    """A process may reject other groups' options, so processes are composed separately."""
    default_config = compose_config([])
    for group in groups:
        assert default_config[group].option == next(iter(GROUPS[group]))
    required_overrides = {"keras": "model.path=a.keras", "inline": "dataset.clients=[1]"}
    for name in ("table", "arrays", "images", "leaf", "tff", "plays"):
        required_overrides[name] = "dataset.path=a"
    for names in zip_longest(*(GROUPS[group] for group in groups)):
        selection = {group: name for group, name in zip(groups, names, strict=True) if name}
        overrides = [f"{group}={name}" for group, name in selection.items()]
        config = compose_config(
            [
                *overrides,
                *(required_overrides[name] for name in names if name in required_overrides),
            ]
        )
        for group, name in selection.items():
            keys = set(GROUPS[group][name].key_names)
            assert (config[group].option, set(config[group].settings)) == (name, keys)


@pytest.mark.parametrize(("group", "name"), OPTIONS)
def test_option_keys_and_runtime_inputs_are_factory_parameters(group, name):
    option = GROUPS[group][name]
    component = Component(group, name, f"fedexp.{option.factory}", {})
    runner_keys = {key.name for key in RUNNER_KEYS.get(group, ())}
    for key in {*option.key_names, *option.runtime_inputs, *option.runtime_switches} - runner_keys:
        assert component.accepts_argument(key), key
    assert set(option.runtime_inputs) <= {*option.key_names, *TOP_LEVEL_RUNTIME_INPUTS}


def test_key_lists_derived_from_declarations_have_expected_keys():
    assert INPUT_PATH_KEYS == ("dataset.path", "dataset.test_path", "model.path")
    assert (
        *("output_dir", "checkpoint.every", "client_memory_gb"),
        *("executor.workers", "executor.address", "executor.timeout"),
    ) == RESULT_NEUTRAL_KEYS
