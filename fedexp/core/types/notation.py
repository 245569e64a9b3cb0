"""Parser for the compact type notation."""

import re
from collections import deque

from fedexp.core.types.definitions import (
    AbstractType,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)

_TOKEN = re.compile(r"'\w+'\(shape=None\)|->|[\w/]+=|@?\w+|\[[^]]*]|\S")


def parse_type(notation: str) -> Type:
    """Parses the compact notation that `str` returns for a type.

    Args:
        notation: For example `{<x=float32[?,2],y=int32[?]>*}@CLIENTS`.

    Returns:
        The type. Its structs have no container.

    Raises:
        ValueError: If `notation` has a syntax error.
        TypeError: If a dtype is unknown, or the type is ill-formed, such as a sequence of
            sequences.
    """
    tokens = deque([*_TOKEN.findall(notation), ""])
    try:
        parsed = _parse_type_tokens(tokens)
        _expect_token(tokens, "")
    except (IndexError, KeyError) as error:
        raise ValueError(f"{notation!r} is not a type.") from error
    return parsed


def _parse_type_tokens(tokens: deque[str]) -> Type:
    if _accept_token(tokens, "{"):
        member = _parse_type_tokens(tokens)
        _expect_token(tokens, "}")
        return FederatedType(member, Placement[tokens.popleft()[1:]], all_equal=False)
    parsed = _parse_atom(tokens)
    while _accept_token(tokens, "*"):
        parsed = SequenceType(parsed)
    if tokens[0].startswith("@"):
        return FederatedType(parsed, Placement[tokens.popleft()[1:]], all_equal=True)
    return parsed


def _parse_atom(tokens: deque[str]) -> Type:
    match tokens.popleft():
        case "<":
            members = []
            while not _accept_token(tokens, ">"):
                name = tokens.popleft()[:-1] if tokens[0].endswith("=") else None
                members.append((name, _parse_type_tokens(tokens)))
                _accept_token(tokens, ",")
            return StructType(members)
        case "(":
            parameter = None if tokens[0] == "->" else _parse_type_tokens(tokens)
            _expect_token(tokens, "->")
            result = _parse_type_tokens(tokens)
            _expect_token(tokens, ")")
            return FunctionType(parameter, result)
        case "placement":
            return PlacementType()
        case word if word[0] == "'":
            return TensorType(word.split("'")[1], None)
        case word if word[0].isupper():
            return AbstractType(word)
        case word:
            dims = tokens.popleft()[1:-1].split(",") if tokens[0].startswith("[") else []
            return TensorType(word, [None if d == "?" else int(d) for d in dims])


def _accept_token(tokens: deque[str], token: str) -> bool:
    is_match = tokens[0] == token
    if is_match:
        tokens.popleft()
    return is_match


def _expect_token(tokens: deque[str], token: str) -> None:
    if not _accept_token(tokens, token):
        raise KeyError(token)
