"""Type annotations of config keys, which pydantic validates, and their descriptions in English."""

from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, NewType, get_args, get_origin

from annotated_types import Interval, MaxLen, Predicate

MAX_SIZE_COUNT = 256  # entries in a list of sizes, such as layer widths


@dataclass(frozen=True)
class Constraint(Predicate):
    """A predicate whose `description` completes the sentence "The value must be ..."."""

    description: str


NestedOption = NewType("NestedOption", object)  # another option of the same group
Count = Annotated[int, Interval(ge=1, le=10**9)]
NonNegativeInteger = Annotated[int, Interval(ge=0, le=10**9)]
SmallCount = Annotated[int, Interval(ge=1, le=10_000)]
Seed = Annotated[int, Interval(ge=0, le=2**32 - 1)]
NonNegative = Annotated[float, Interval(ge=0, lt=1e38)]
Positive = Annotated[float, Interval(ge=1e-30, le=1e30)]
SmallPositive = Annotated[float, Interval(gt=0, le=1e6)]
Probability = Annotated[float, Interval(ge=0, le=1)]
FractionBelowOne = Annotated[float, Interval(ge=0, lt=1)]
PositiveFraction = Annotated[float, Interval(gt=0, le=1)]
OpenFraction = Annotated[float, Interval(gt=0, lt=1)]

# The description of each scalar type: alone, and as the items of a list.
_SCALAR_DESCRIPTIONS: dict[Any, tuple[str, str]] = {
    int: ("an integer", "integers"),
    float: ("a number", "numbers"),
    bool: ("true or false", "booleans"),
    str: ("a string", "names"),
    Path: ("a path", "paths"),
    Any: ("any value", "values"),
    NestedOption: ("an option of the same group", "options of the same group"),
}
_EXAMPLES: dict[tuple[type | None, Any], str] = {
    (list, int): "[64,32]",
    (list, float): "[0.1,0.9]",
    (list, str): "[age,sex]",
    (dict, str): "{zip:category}",
}
_BOUND_DESCRIPTIONS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class ValueType(NamedTuple):
    """The parts of a key's annotation. `choices` and `constraint` apply to each scalar."""

    scalar: Any = Any
    container: type | None = None
    is_optional: bool = False
    choices: tuple[str, ...] = ()
    constraint: Interval | Constraint | None = None

    @property
    def description(self) -> str:
        scalar, items = _SCALAR_DESCRIPTIONS[self.scalar]
        if self.container is list:
            return f"a list of {items}" + ", or null" * self.is_optional
        if self.container is dict:
            return f"a mapping from each name to {scalar}"
        return scalar + " or null" * self.is_optional

    @property
    def example(self) -> str | None:
        """A container's value in the syntax of an override."""
        return _EXAMPLES.get((self.container, self.scalar))

    @property
    def range_description(self) -> str | None:
        if not isinstance(self.constraint, Interval):
            return self.constraint.description if self.constraint else None
        bounds = {
            name: _format_bound(bound)
            for name in _BOUND_DESCRIPTIONS
            if (bound := getattr(self.constraint, name)) is not None
        }
        if bounds.keys() == {"ge", "le"}:
            return f"from {bounds['ge']} to {bounds['le']}"
        return ", and ".join(f"{_BOUND_DESCRIPTIONS[name]} {text}" for name, text in bounds.items())


def create_size_list_type(max_size: int) -> Any:
    """Returns the annotation of a bounded list of integers from 1 to `max_size`."""
    return Annotated[list[Annotated[int, Interval(ge=1, le=max_size)]], MaxLen(MAX_SIZE_COUNT)]


def parse_annotation(annotation: Any) -> ValueType:
    """Splits a key's `annotation` into its scalar type, container and constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return ValueType(annotation)
    if origin is Literal:
        return ValueType(str, choices=arguments)
    if origin in (list, dict):
        return parse_annotation(arguments[-1])._replace(container=origin)
    value_type = parse_annotation(arguments[0])
    if NoneType in arguments:
        return value_type._replace(is_optional=True)
    if isinstance(arguments[1], Interval | Constraint):
        return value_type._replace(constraint=arguments[1])
    return value_type


def _format_bound(bound: float) -> str:
    if isinstance(bound, int):
        return f"{bound:,}"
    return f"{bound:g}".replace("e+0", "e").replace("e+", "e")
