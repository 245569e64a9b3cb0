import json
from dataclasses import fields

import pytest

from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.encoder_json import deserialize_feature

NUMERIC_FIELDS = {
    "column": "day",
    "is_date": True,
    "mean": 2.0,
    "deviation": 3.0,
    "flags_gaps": True,
    "periods": [7.0],
    "keeps_gaps": False,
}
STORED_FEATURES = [
    ["Scaled", NUMERIC_FIELDS],
    [
        "OneHot",
        {
            "column": "sex",
            "is_exact": False,
            "values": ["F", "M"],
            "missing_encoding": [0.5, 0.5],
            "keeps_gaps": True,
        },
    ],
    ["Dense", {"column": "x", "is_image": True, "bit_depth": 16, "keeps_precision": False}],
    [
        "Tokens",
        {
            "column": "note",
            "unit": "word",
            "length": 5,
            "limit": 9,
            "predicts_next": False,
            "vocabulary": ["a"],
        },
    ],
]
STORED_ENCODER = {
    "features": STORED_FEATURES,
    "readings": {"day": {"unit": "kg"}},
    "class_names": ["no", "yes"],
    "label": NUMERIC_FIELDS,
    "fitted": ["day"],
    "raw_inputs": ["x"],
}


def test_encoder_round_trip_reproduces_the_released_json():
    assert json.dumps(Encoder.from_json(STORED_ENCODER).to_json()) == json.dumps(STORED_ENCODER)


@pytest.mark.parametrize(("tag", "stored_fields"), STORED_FEATURES)
def test_feature_json_has_a_key_for_every_field(tag, stored_fields):
    assert len(fields(deserialize_feature(tag, stored_fields))) == len(stored_fields)


def test_encoder_to_json_returns_a_copy():
    encoder = Encoder.from_json(STORED_ENCODER)
    encoder.to_json()["readings"]["day"]["unit"] = ""
    assert encoder.parser_specs["day"]["unit"] == "kg"
