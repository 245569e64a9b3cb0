"""The identity of runs that were stored without `executor.backend`."""

import pytest
from omegaconf import OmegaConf

from fedexp import UsageError
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.config.run_identity import check_resume_compatibility, compute_identity
from fedexp.experiment.config.validation import validate_config


def test_config_stored_without_backend_equals_config_with_default(working_directory):
    config = compose_config(["executor=reference"])
    stored_values = config.to_yaml_values()
    assert stored_values["executor"].pop("backend") == "tensorflow"
    assert validate_config(OmegaConf.create(stored_values), working_directory, [], set()) == config
    assert "executor.backend" not in config.parameters
    assert "executor.backend" not in compute_identity(config, "data")


def test_resume_with_another_backend_raises_usage_error(working_directory):
    recorded = compute_identity(compose_config(["executor=reference"]), "data")
    config = compose_config(["executor=reference", "executor.backend=jax"])
    assert config.parameters["executor.backend"] == "jax"
    with pytest.raises(UsageError, match=r"executor\.backend is jax, but the run has tensorflow"):
        check_resume_compatibility(recorded, compute_identity(config, "data"), config)
