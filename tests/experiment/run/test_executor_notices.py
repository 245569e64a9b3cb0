"""What a run without `executor=jax` says about it."""

import os

import pytest

from fedexp.core.backend import get_backend_name
from fedexp.core.errors import UsageError
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.executor_notices import generate_executor_notices

pytestmark = pytest.mark.jax

IDLE_NOTICE = "NVIDIA H100 is idle. To use it, install the extra `gpu` and add executor=jax."


def build_reference_experiment(*overrides):
    executor = ["executor=reference", f"executor.backend={get_backend_name()}"]
    return build_experiment(compose_config([*executor, *overrides]))


@pytest.mark.parametrize(
    ("override", "script", "expected"),
    [
        ("model=linear", "echo '97, NVIDIA A100'; echo '0, NVIDIA H100'", [IDLE_NOTICE]),
        ("model=linear", "echo '10, NVIDIA H100'", []),
        ("model=linear", "echo 'No devices were found'; exit 6", []),
        ("+experiment=canonical_sum", "echo '0, NVIDIA H100'", []),
    ],
    ids=["idle", "busy", "no_driver", "no_model"],
)
def test_idle_gpu_notice_follows_nvidia_smi(override, script, expected, tmp_path, monkeypatch):
    (executable := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert list(generate_executor_notices(build_reference_experiment(override))) == expected


def test_tf32_without_jax_executor_raises_usage_error():
    with pytest.raises(UsageError, match="precision=tf32 needs executor=jax, not reference"):
        build_reference_experiment("model=linear", "precision=tf32")
