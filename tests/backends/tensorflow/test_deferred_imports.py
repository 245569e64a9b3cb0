import sys
from importlib.util import find_spec

import pytest

from fedexp.backends.tensorflow.deferred_imports import defer_imports
from fedexp.backends.tensorflow.process_settings import _DEFERRED_MODULES


def test_deferred_module_is_imported_at_first_attribute_access(working_directory):
    (working_directory / "optional_module.py").write_text("ANSWER = 42")
    (working_directory / "library.py").write_text("import optional_module")
    with defer_imports("optional_module"):
        import library
    assert "optional_module" not in sys.modules
    assert library.optional_module.ANSWER == sys.modules["optional_module"].ANSWER == 42
    assert "ANSWER" in dir(library.optional_module)


def test_deferred_keras_wrappers_remain_usable():
    import keras
    from sklearn.base import BaseEstimator

    assert issubclass(keras.wrappers.SKLearnClassifier, BaseEstimator)


@pytest.mark.parametrize("module_name", _DEFERRED_MODULES)
def test_module_deferred_at_startup_exists(module_name):
    assert find_spec(module_name) is not None
