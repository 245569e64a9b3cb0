"""The records that declare a built-in option: its keys, its factory and its traits."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from fedexp.experiment.config.value_types import ValueType, parse_annotation

REQUIRED = "???"  # OmegaConf's marker for a value that the user must supply


class Key(NamedTuple):
    """A config key.

    Attributes:
        name: The name inside its option or section.
        annotation: The type and range that pydantic validates.
        description: The help text in the config reference.
        default: The value if the config sets none.
        affects_result: If false, the value may differ between a run and its resumption.
    """

    name: str
    annotation: Any
    description: str
    default: Any = REQUIRED
    affects_result: bool = True

    @property
    def value_type(self) -> ValueType:
        return parse_annotation(self.annotation)


class KeySection(NamedTuple):
    """Top-level keys with a common prefix, such as `evaluation`."""

    name: str
    keys: tuple[Key, ...]


class Traits(NamedTuple):
    """What the runner must know about an option before building it.

    The defaults are the traits of a user's `_target_`.
    """

    # dataset
    is_tabular: bool = False  # has the keys `sheet` and `encoding`, which prediction reuses
    # composition
    has_fixed_batches: bool = False  # `batch_size` and `epochs` determine a client's batches
    # model
    loads_model_file: bool = False  # the model is the user's, like that of a `_target_`
    accepts_tokens: bool = False
    # process
    is_analytics: bool = False  # computes a result from the rows, and trains no network
    holds_out_rows: bool = True  # needs test rows
    uses_raw_rows: bool = False  # needs features in their original units
    is_single_pass: bool = False  # requires composition.epochs=1
    full_participation: bool = False  # `sampler.clients` defaults to all clients
    resets_sampler: bool = False  # as an override, it discards the experiment's sampler
    unused_groups: tuple[str, ...] = ()
    # aggregator
    is_private: bool = False  # gives differential privacy
    encodes_updates: bool = False  # the server decodes what the clients send
    # conditions
    is_instantaneous: bool = False  # has no simulated clock
    # executor
    uses_gpus: bool = False
    backend: str | None = None  # if set, the executor runs only on this backend


class Option(NamedTuple):
    """A built-in choice of a config group.

    Attributes:
        name: The value in `GROUP=NAME`.
        description: One line for `fedexp list` and the config reference.
        factory: The import path of the function or class that builds it, relative to `fedexp`.
        keys: Its settings, which are the factory's keyword arguments.
        runtime_inputs: The arguments that no traced function depends on, because they reach the
            program as values or are used outside it. Runs that differ only in these share traces.
            An option whose factory takes `seed` or `rounds` may list those too.
        runtime_switches: Like `runtime_inputs`, but the trace depends on whether the value is 0.
        traits: What the runner must know before building it.
    """

    name: str
    description: str
    factory: str
    keys: tuple[Key, ...] = ()
    runtime_inputs: tuple[str, ...] = ()
    runtime_switches: tuple[str, ...] = ()
    traits: Traits = Traits()

    @property
    def key_names(self) -> list[str]:
        return [key.name for key in self.keys]

    @property
    def defaults(self) -> dict[str, Any]:
        return {key.name: deepcopy(key.default) for key in self.keys}


def index_options(*options: Option) -> dict[str, Option]:
    """Returns a group's `options` by name. The first one is the group's default."""
    return {option.name: option for option in options}


def flatten_keys(keys: Sequence[Key | KeySection], prefix: str = "") -> Iterator[Key]:
    """Yields `keys` and the keys of their sections, with full names that start with `prefix`."""
    for key in keys:
        if isinstance(key, KeySection):
            yield from flatten_keys(key.keys, f"{prefix}{key.name}.")
        else:
            yield key._replace(name=prefix + key.name)
