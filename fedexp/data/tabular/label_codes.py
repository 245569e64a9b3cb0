"""Rejects a table whose clients use different codes for the same classes."""

from collections.abc import Sequence

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.preprocessing.feature_encodings import normalize_category

_MIN_CLIENT_ROWS = 20
_MAX_CLASSES = 21
_POSITIVE_LABELS = {"1", "y", "yes", "t", "true", "pos", "positive"}
_NEGATIVE_LABELS = {"0", "n", "no", "f", "false", "neg", "negative"}


def check_label_codes(
    column: str,
    labels: Array,
    class_names: Sequence[str],
    clients: Array,
    client_names: Sequence[str],
) -> None:
    """Raises if the clients' sets of classes look like recodings of each other.

    Args:
        column: The label column's name.
        labels: Each row's index into `class_names`.
        clients: Each row's index into `client_names`.
    """
    if not 2 < (class_count := len(class_names)) <= _MAX_CLASSES:
        return
    pair_indices = clients.astype(np.int64) * class_count + labels
    counts = np.bincount(pair_indices, minlength=len(client_names) * class_count).reshape(
        -1, class_count
    )
    client_by_codes: dict[tuple[str, ...], str] = {}
    for client in np.flatnonzero(counts.sum(axis=1) >= _MIN_CLIENT_ROWS).tolist():
        codes = tuple(class_names[index] for index in np.flatnonzero(counts[client]).tolist())
        client_by_codes.setdefault(codes, client_names[client])
    codings = {codes: client for codes, client in client_by_codes.items() if len(codes) > 1}
    checks = _are_shifted, _are_synonyms, _are_abbreviated
    if len(codings) > 1 and any(check(list(codings)) for check in checks):
        listing = "; ".join(f"'{client}' has {', '.join(c)}" for c, client in codings.items())
        raise UsageError(
            f"The clients seem to code the label '{column}' differently: {listing}. Recode it. "
            f"If these are {class_count} distinct classes, set dataset.types={{{column}:category}}."
        )


def _are_shifted(codings: Sequence[tuple[str, ...]]) -> bool:
    """Whether some `codings` start at 0 and others at 1, or use -1 and 1."""
    code_sets = set(map(frozenset, codings))
    class_count = len(codings[0])
    from_zero, from_one = (
        frozenset(map(str, range(start, start + class_count))) for start in (0, 1)
    )
    return code_sets <= {from_zero, from_one, *[frozenset(("-1", "1"))] * (class_count == 2)}


def _are_synonyms(codings: Sequence[tuple[str, ...]]) -> bool:
    """Whether each of `codings` is one spelling of yes and one of no."""
    keys = [set(map(normalize_category, codes)) for codes in codings]
    return all(
        len(codes) == 2 and codes & _POSITIVE_LABELS and codes & _NEGATIVE_LABELS for codes in keys
    )


def _are_abbreviated(codings: Sequence[tuple[str, ...]]) -> bool:
    """Whether one of `codings` has class names, and the others their initials or indices."""
    spellings = sorted(
        (sorted(map(normalize_category, codes)) for codes in codings), key=lambda s: len("".join(s))
    )
    *short_spellings, names = spellings
    initials = [name[0] for name in names]
    numbers = [list(map(str, range(start, start + len(names)))) for start in (0, 1)]
    are_words = all(name[0].isalpha() for name in names)
    return are_words and all(codes in (initials, *numbers) for codes in short_spellings)
