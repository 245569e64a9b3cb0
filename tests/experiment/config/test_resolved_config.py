"""Components, their traits, and the settings that derive from them."""

import pytest

from fedexp.experiment.config.declarations import Traits
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.config.options import GROUPS

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("executor.threads=2", (2, False, "tensorflow")),
        ("executor=devices", (1, True, "tensorflow")),
        ("executor=reference", (1, False, "tensorflow")),
        ("executor=reference executor.backend=jax", (1, False, "jax")),
        ("executor=debug executor.backend=jax", (1, False, "jax")),
        ("executor._target_=a.b executor.backend=jax", (1, False, "jax")),
    ],
)
def test_process_settings_follow_executor(overrides, expected):
    assert compose_config(overrides.split()).process_settings == expected


def test_process_settings_with_backend_trait_use_that_backend(monkeypatch):
    option = GROUPS["executor"]["local"]._replace(name="fixed", traits=Traits(backend="jax"))
    monkeypatch.setitem(GROUPS["executor"], "fixed", option)
    assert compose_config(["executor=fixed"]).process_settings.backend == "jax"


def test_traits_of_user_target_are_neutral():
    process = compose_config(["process=statistics", "process._target_=a.b"])["process"]
    assert (process.is_custom, process.traits) == (True, Traits())


def test_walk_components_yields_nested_aggregators_with_their_traits():
    overrides = "aggregator=clipped aggregator.inner=top_k aggregator.inner.inner=dp"
    components = compose_config(overrides.split())["aggregator"].walk_components()
    assert [(c.label, c.traits.encodes_updates, c.traits.is_private) for c in components] == [
        ("clipped", False, False),
        ("top_k", True, False),
        ("dp", False, True),
    ]


def test_build_with_runner_key_does_not_pass_it_to_factory():
    executor = compose_config(["executor=reference"])["executor"]
    assert executor.runner_settings == {"backend": "tensorflow"}
    assert type(executor.build()).__name__ == "Reference"
