"""Heuristics on names and values that detect identifier columns, which a model would memorise."""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from fedexp.core.types.values import Array

MAX_ROWS_PER_ID = 50  # a value with more rows is a code, unless the name says otherwise
MIN_ID_COUNT = 20
_MAX_CODE_COUNT = 50  # `ward_id` may have this many values, and still be a code
_MIN_UNIQUE_ROWS, _MIN_COUNTER_ROWS = 10, 100
_MIN_KEY_VALUE = 100_000
_MIN_Z_SCORE = 5

_PERSON = (
    "(patient|subject|subj|participant|respondent|individual|user|customer|student|donor|paciente)"
)
# Alone or before `number`, these may be a count, a position or a measurement.
_PERSON_PREFIX = "(pat|pt|patienten|person|member|cust|employee|child|household|family)"
_RECORD = "(record|rec|row|case|encounter|admission|account|serial|sample|study|chart|fall|nhs)"
_ID, _NUMBER = "(id|identifier|uid|uuid|guid)", "(no|nr|nbr|num|number|nummer|code|key|#)"
_PERSON_ID = re.compile(
    rf"(.*_)?({_PERSON}_?({_ID}|{_NUMBER})|{_PERSON_PREFIX}_?{_ID}|{_ID}_{_PERSON}|mrn|ssn|usubjid)"
    rf"|{_PERSON}_name|full_name|medical_record_{_NUMBER}"
)
_PERSON_OR_CATEGORY = re.compile(rf"{_PERSON}|person|e_?mail(_address)?|phone(_number)?")
_BARE_ID = re.compile(rf"{_ID}|seqn")
_RECORD_ID = re.compile(
    rf"(.*_)?(({_RECORD}|{_PERSON_PREFIX})_?({_ID}|{_NUMBER})|{_ID})|id_.*|pid|eid"
)
_COUNTER = re.compile(rf"{_RECORD}|index|idx|no|nr|#|s_?no")
_NAME_PART = re.compile(r"(first|last|given|family|sur)_?name")
_CODE = re.compile(
    r"zip|post_?(code|al|leit)|plz|icd|diag|snomed|loinc|county|country|city|tract"
    r"|(^|_)(dx|drg|cpt|atc|ndc|fips|drug|procedure|type|class|category|status|state|region)\d*(_|$)"
)
_TIME = re.compile(
    r"(^|_)(t|time|timestamp|age|year|quarter|month|week|day|hour|minute|second|step|period|cycle"
    r"|trend|epoch|rank)s?(_|$)"
)
_SERIAL_VALUE = re.compile(r"([^\W\d]{1,12}[-_ #]?)\d{3,}")
_RANDOM_VALUE = re.compile(r"[0-9a-fA-F-]{16,}|[^@\s]+@[^@\s]+")


class NameHint(IntEnum):
    """What a column's name suggests, ordered from a categorical code to a person's identifier."""

    CODE = 0
    NONE = 1
    COUNTER = 2
    NAME_PART = 3
    RECORD_ID = 4
    BARE_ID = 5
    PERSON = 6
    PERSON_ID = 7


def get_name_hint(header: str) -> NameHint:
    """Classifies the column name `header`."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFKC", header))
    name = "_".join(re.findall(r"[^\W_]+|#", snake_case.casefold()))
    if _PERSON_ID.fullmatch(name):
        return NameHint.PERSON_ID
    if _CODE.search(name):
        return NameHint.CODE
    for pattern, hint in (
        (_PERSON_OR_CATEGORY, NameHint.PERSON),
        (_BARE_ID, NameHint.BARE_ID),
        (_RECORD_ID, NameHint.RECORD_ID),
        (_COUNTER, NameHint.COUNTER),
        (_NAME_PART, NameHint.NAME_PART),
    ):
        if re.fullmatch(pattern, name):
            return hint
    return NameHint.CODE if _TIME.search(name) else NameHint.NONE


def is_identifier_by_name(
    hint: NameHint, value_count: int, row_count: int, has_digits: bool
) -> bool:
    """Whether the name's `hint` and the counts suffice to classify a column as an identifier.

    Args:
        value_count: The number of distinct values.
        row_count: The number of rows with a value.
        has_digits: Whether every value has a digit, which distinguishes subject S01 from maths.
    """
    is_unique = value_count == row_count >= _MIN_UNIQUE_ROWS
    has_many_values = value_count >= MIN_ID_COUNT
    match hint:
        case NameHint.PERSON_ID | NameHint.BARE_ID | NameHint.NAME_PART:
            return value_count > 2
        case NameHint.PERSON:
            is_sparse = has_many_values and row_count <= MAX_ROWS_PER_ID * value_count
            return is_unique or is_sparse or (has_digits and value_count > 4)
        case NameHint.RECORD_ID:
            return is_unique or has_too_many_values_for_code(value_count, row_count)
        case _:
            return False


def has_too_many_values_for_code(value_count: int, row_count: int) -> bool:
    has_few_rows_each = value_count >= MIN_ID_COUNT and row_count <= MIN_ID_COUNT * value_count
    return has_few_rows_each or value_count > _MAX_CODE_COUNT


def has_identifier_format(values: Sequence[str]) -> bool:
    """Whether all `values` are a shared prefix and a number (P0001), hashes or email addresses."""
    matches = list(map(_SERIAL_VALUE.fullmatch, values))
    prefixes = {match[1] if match else None for match in matches}
    return (len(prefixes) == 1 and None not in prefixes) or all(
        map(_RANDOM_VALUE.fullmatch, values)
    )


def is_row_counter(sorted_values: Array) -> bool:
    """Whether the unique integers `sorted_values` are too dense to be measurements."""
    span = sorted_values[-1] - sorted_values[0] + 1
    return bool(len(sorted_values) >= max(_MIN_COUNTER_ROWS, span / 2))


def has_key_values(sorted_values: Array) -> bool:
    """Whether `sorted_values` resemble database keys: consecutive, or large and not rounded."""
    if sorted_values[0] >= _MIN_KEY_VALUE and np.gcd.reduce(sorted_values.astype(np.int64)) == 1:
        return True
    return bool(np.median(np.diff(sorted_values)) == 1)


def determines_column(ranks: Array, column: Array, is_categorical: bool) -> bool:
    """Whether rows with equal `ranks` agree in `column`, while rows with adjacent ranks do not.

    A measurement that predicts `column` also does so for adjacent values; an identifier does not.
    """
    within_distances, between_distances, random_distances = _compute_distances(
        ranks, column, is_categorical
    )
    # With fewer expected disagreements, chance alone could produce almost none.
    if not len(between_distances) or np.mean(random_distances > 0) * len(within_distances) < 25:
        return False
    return bool(
        within_distances.mean() <= 0.1 * between_distances.mean()
        and between_distances.mean() >= 0.5 * random_distances.mean()
    )


def clusters_column(ranks: Array, column: Array, is_categorical: bool) -> bool:
    """Whether rows with equal `ranks` are significantly closer in `column` than adjacent ones."""
    within, between, _ = _compute_distances(ranks, column, is_categorical)
    standard_error = np.sqrt(
        sum(distances.var() / len(distances) for distances in (within, between))
    )
    return bool(between.mean() - within.mean() > _MIN_Z_SCORE * standard_error)


def _compute_distances(
    ranks: Array, column: Array, is_categorical: bool
) -> tuple[Array, Array, Array]:
    """Returns the distances in `column` between rows with equal, adjacent and random `ranks`."""
    shuffled = np.random.default_rng(0).permutation(len(ranks))
    order = shuffled[np.argsort(ranks[shuffled], kind="stable")]
    differences = (np.diff(column[rows].astype(np.float64)) for rows in (order, shuffled))
    distances, random_distances = (
        np.abs(np.sign(difference) if is_categorical else difference) for difference in differences
    )
    is_same_value = np.diff(ranks[order]) == 0
    return distances[is_same_value], distances[~is_same_value], random_distances
