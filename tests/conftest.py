import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from fedexp.core.backend import get_backend_name
from fedexp.experiment.tracking.mlflow_store import get_mlflow_environment
from fedexp.runtime.machine import pin

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each new process, its spare threads would spin
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.update(get_mlflow_environment())

_MAX_FROZEN_OBJECTS = 2_500_000
_SLOWEST_FILES = """
    sweeps resume random_models released_runs subprocesses stored_runs cluster fed_avg algorithms
    protection_checks training runner engine disk_space custom_models private_runs prediction docs
    random_programs key_validation validation table remote_store kernels engine_comparison"""

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["tensorflow", "jax"],
        default="tensorflow",
        help="With jax, only the tests marked `jax` run, and TensorFlow cannot be imported.",
    )


def pytest_configure(config):
    if config.option.backend == "jax":
        sys.modules["tensorflow"] = None
        # Compilation dominates these tests, and LLVM's optimizer is most of it.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if not config.option.numprocesses:  # xdist's controller runs no test
        pin(1, backend=config.option.backend)


def pytest_ignore_collect(collection_path, config):
    """A file for the other backend may fail on import, so its marks are read from its text."""
    if not collection_path.match("test_*.py"):
        return None
    if config.option.backend == "jax":
        return "pytest.mark.jax" not in collection_path.read_text("utf-8") or None
    return "jax" in collection_path.parent.name or None


def pytest_collection_modifyitems(config, items):
    """The longest files start first, so that no core idles at the end."""
    if config.option.backend == "jax":
        items[:] = [item for item in items if item.get_closest_marker("jax")]
    ranks = {f"test_{name}": rank for rank, name in enumerate(_SLOWEST_FILES.split())}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["FEDEXP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _freeze_survivors():
    """Traces accumulate, and each full garbage collection would traverse them all."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _collect_frozen_garbage():
    """Frozen objects become garbage too. Collecting them takes a second, so it is done rarely."""
    yield
    if gc.get_freeze_count() > _MAX_FROZEN_OBJECTS:
        gc.unfreeze()
        gc.collect()
        gc.freeze()


@pytest.fixture(params=["engine", "reference"])
def on_each_runtime(request):
    """Runs the test's computations on the engine, and again on the reference executors."""
    import fedexp as fx

    engine_class = fx.JaxEngine if get_backend_name() == "jax" else fx.Engine
    with fx.using(engine_class() if request.param == "engine" else fx.Reference()):
        yield


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A working directory with `own.py`. A module shares it, because a new MLflow store is slow."""
    directory = tmp_path_factory.mktemp("a project, 100% ours?")
    shutil.copy(Path(__file__).with_name("user_module.py"), directory / "own.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        yield directory
