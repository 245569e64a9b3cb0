"""The JSON form of the feature encoders, which released runs store in `preprocessing.json`.

Tags and keys are spelled out here, so that renaming a class or a field does not change the format.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

from fedexp.data.preprocessing.feature_encodings import ArrayEncoder, NumericEncoder, OneHotEncoder
from fedexp.data.text import TokenEncoder

FeatureEncoder = NumericEncoder | OneHotEncoder | ArrayEncoder | TokenEncoder

_TAGS: dict[type, str] = {
    NumericEncoder: "Scaled",
    OneHotEncoder: "OneHot",
    ArrayEncoder: "Dense",
    TokenEncoder: "Tokens",
}
_CLASSES_BY_TAG = {tag: encoder_class for encoder_class, tag in _TAGS.items()}
_FIELD_NAMES_BY_KEY: dict[type, dict[str, str]] = {
    NumericEncoder: {
        "column": "column",
        "is_date": "is_date",
        "mean": "mean",
        "deviation": "deviation",
        "flags_gaps": "has_missing_indicator",
        "periods": "periods",
        "keeps_gaps": "keeps_missing",
    },
    OneHotEncoder: {
        "column": "column",
        "is_exact": "is_exact",
        "values": "values",
        "missing_encoding": "missing_encoding",
        "keeps_gaps": "keeps_missing",
    },
    ArrayEncoder: {
        "column": "column",
        "is_image": "is_image",
        "bit_depth": "bit_depth",
        "keeps_precision": "keeps_precision",
    },
    TokenEncoder: {
        "column": "column",
        "unit": "unit",
        "length": "length",
        "limit": "max_vocabulary_size",
        "predicts_next": "predicts_next",
        "vocabulary": "vocabulary",
    },
}


def serialize_feature(encoder: FeatureEncoder) -> list[Any]:
    """Returns `[tag, fields]` for `encoder`."""
    return [_TAGS[type(encoder)], serialize_fields(encoder)]


def deserialize_feature(tag: str, fields: Mapping[str, Any]) -> FeatureEncoder:
    """Returns the encoder for which `serialize_feature` gave `[tag, fields]`."""
    encoder: FeatureEncoder = deserialize_fields(_CLASSES_BY_TAG[tag], fields)
    return encoder


def serialize_fields(encoder: FeatureEncoder) -> dict[str, Any]:
    """Returns copies of the fields of `encoder` by their JSON keys."""
    field_names = _FIELD_NAMES_BY_KEY[type(encoder)]
    return {key: copy(getattr(encoder, name)) for key, name in field_names.items()}


def deserialize_fields[Instance](
    encoder_class: type[Instance], fields: Mapping[str, Any]
) -> Instance:
    """Builds an `encoder_class` from `fields`. A key that an older run lacks gets its default."""
    field_names = _FIELD_NAMES_BY_KEY[encoder_class]
    return encoder_class(**{field_names[key]: value for key, value in fields.items()})
