"""Fails when a release of Hydra changes the private API that fedexp uses."""

import inspect

import pytest

from fedexp.experiment.config.hydra_composition import initialize_hydra
from fedexp.experiment.config.hydra_private_api import get_hydra_application, parse_config_header


@pytest.mark.parametrize(
    ("method", "expected_parameters"),
    [
        ("compose_config", "config_name overrides run_mode"),
        ("get_sanitized_cfg", "cfg cfg_type"),
        ("get_mode", "config_name overrides"),
        ("show_cfg", "config_name overrides cfg_type package resolve"),
        ("show_info", "info config_name overrides"),
        ("run", "config_name task_function overrides"),
        ("multirun", "config_name task_function overrides"),
    ],
)
def test_hydra_application_method_has_expected_parameters(method, expected_parameters, tmp_path):
    with initialize_hydra(tmp_path):
        signature = inspect.signature(getattr(get_hydra_application(), method))
    names = expected_parameters.split()
    assert list(signature.bind(*names).arguments) == names


def test_parse_config_header_returns_package_directive():
    assert parse_config_header("# @package _global_\nseed: 1\n") == {"package": "_global_"}
    assert parse_config_header("seed: 1\n") == {"package": None}
