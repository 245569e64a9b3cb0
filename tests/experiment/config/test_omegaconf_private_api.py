"""Fails when a release of OmegaConf changes the private API that fedexp uses."""

import pytest
import yaml

from fedexp.experiment.config.omegaconf_private_api import call_env_resolver, create_yaml_loader


def test_yaml_loader_parses_exponents_as_floats_and_dates_as_strings():
    loader = create_yaml_loader(b"lr: 1e-3\nday: 2024-01-02\n")
    assert loader.construct_document(loader.get_single_node()) == {"lr": 0.001, "day": "2024-01-02"}


def test_yaml_loader_with_duplicate_key_raises_yaml_error():
    with pytest.raises(yaml.YAMLError, match="duplicate key"):
        create_yaml_loader(b"seed: 1\nseed: 2\n").get_single_data()


def test_env_resolver_returns_variable_or_default(monkeypatch):
    monkeypatch.setenv("FEDEXP_TEST_VALUE", "3")
    assert call_env_resolver("FEDEXP_TEST_VALUE", 5) == "3"
    monkeypatch.delenv("FEDEXP_TEST_VALUE")
    assert call_env_resolver("FEDEXP_TEST_VALUE", 5) == "5"
    assert call_env_resolver("FEDEXP_TEST_VALUE", None) is None
    with pytest.raises(KeyError, match="FEDEXP_TEST_VALUE"):
        call_env_resolver("FEDEXP_TEST_VALUE")
