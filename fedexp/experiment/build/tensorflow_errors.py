"""On the backend jax, reports an error in TensorFlow as a usage error that names its component."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fedexp.core.backend import get_backend_name, require_tensorflow
from fedexp.core.errors import SourceLocation, UsageError
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.resolved_config import Component, Config
from fedexp.experiment.config.user_code import find_user_modules

_Frames = list[tuple[FrameType, int]]  # with line numbers, outermost first


@contextmanager
def translate_tensorflow_errors(config: Config) -> Iterator[None]:
    """Raises `UsageError` if the block fails because a user's component needs TensorFlow."""
    try:
        yield
    except Exception as error:
        if get_backend_name() == "tensorflow" or not (components := _list_user_components(config)):
            raise
        errors = list(_iterate_error_chain(error))
        frames = [x for cause in errors for x in traceback.walk_tb(cause.__traceback__)]
        if not (any(map(_is_missing_tensorflow, errors)) or _needs_tensorflow(frames)):
            raise
        raise UsageError(_describe_error(config, components, frames)) from error


def _list_user_components(config: Config) -> list[Component]:
    nested = (x for component in config.components.values() for x in component.walk_components())
    return [x for x in nested if x.is_custom or x.traits.loads_model_file]


def _iterate_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error` and its contexts, since Keras and fedexp wrap the errors of a user's code."""
    while error is not None:
        yield error
        error = error.__context__


def _is_missing_tensorflow(error: BaseException) -> bool:
    return isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "tensorflow"


def _needs_tensorflow(frames: _Frames) -> bool:
    codes = {frame.f_code for frame, _ in frames}
    if load_clients.__code__ in codes:  # a dataset may be read with TensorFlow on either backend
        return False
    packages = {_get_module_name(frame).partition(".")[0] for frame, _ in frames}
    return "tensorflow" in packages or require_tensorflow.__code__ in codes


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _describe_error(config: Config, components: list[Component], frames: _Frames) -> str:
    """Names the components that match `frames` most closely, and the user's line among `frames`."""
    modules = find_user_modules(config.user_targets, config.project_directory)
    user_frames = [entry for entry in frames if _get_module_name(entry[0]) in modules]
    function_paths = {
        f"{_get_module_name(frame)}.{frame.f_code.co_qualname.partition('.')[0]}"
        for frame, _ in user_frames
    }
    is_in_layer = any(_get_module_name(frame).startswith("keras.src.layers") for frame, _ in frames)
    module_names = {_get_module_name(frame) for frame, _ in user_frames}
    suspects = (
        [x for x in components if x.target in function_paths]
        or [x for x in components if x.group == "model" and is_in_layer]
        or [x for x in components if x.target.rpartition(".")[0] in module_names]
        or components
    )
    names = (
        f"{x.group}._target_={x.target}" if x.is_custom else f"{x.group}={x.label}"
        for x in suspects
    )
    locations = [f"at {SourceLocation(x.f_code.co_filename, line)}" for x, line in user_frames[-1:]]
    return "\n  ".join(
        [
            f"{' or '.join(names)} needs TensorFlow, but the backend is jax.",
            *locations,
            "Use keras.ops and fedexp.local_computation instead, or run it with executor=local.",
        ]
    )
