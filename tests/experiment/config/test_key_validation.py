"""Validation of each key's type and range."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from omegaconf import OmegaConf
from PIL import Image
from tff_files import write_tff_database

from fedexp import UsageError
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.declarations import Key, flatten_keys
from fedexp.experiment.config.directories import SHIPPED_DIRECTORY
from fedexp.experiment.config.key_validation import validate_value
from fedexp.experiment.config.options import GROUPS
from fedexp.experiment.config.options.top_level import TOP_LEVEL_KEYS
from fedexp.experiment.config.validation import validate_config
from fedexp.experiment.config.value_types import Count, NonNegative, create_size_list_type

NUMBERS = 0, -1, math.nan, 10**400, 1e300
WRONG_TYPES = "many", [["a"]], {"a": {"b": 1}}
# Each option's required settings, so that an error can only be about the key under test.
REQUIRED_SETTINGS = {
    "table": {"path": "rows.csv", "label": "y", "client": "site"},
    "arrays": {"path": "rows.npz"},
    "images": {"path": "pictures"},
    "leaf": {"path": "leaf.json"},
    "tff": {"path": "rows.sqlite.lzma", "features": ["x"]},
    "plays": {"path": "play.md"},
    "shakespeare": {"path": "rows.sqlite.lzma"},
    "stackoverflow": {"path": "rows.sqlite.lzma"},
    "inline": {"clients": [1]},
    "keras": {"path": "model.keras"},
}
KEYS = [(None, None, key) for key in flatten_keys(TOP_LEVEL_KEYS)] + [
    (group, name, key)
    for group, options in GROUPS.items()
    for name, option in options.items()
    for key in flatten_keys(option.keys, f"{group}.")
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        Path("rows.csv").write_text("site,x,y\n" + "a,1,0\na,2,1\nb,3,0\nb,4,1\n" * 5)
        np.savez("rows.npz", x=np.eye(20), y=np.arange(20) % 2)
        Path("pictures/cat").mkdir(parents=True)
        for index in range(20):
            Image.new("L", (2, 2)).save(f"pictures/cat/{index}.png")
        rows = {"a": {"x": [[0.0]] * 5, "y": [0, 1, 0, 1, 0]}}
        Path("leaf.json").write_text(json.dumps({"users": ["a"], "user_data": rows}))
        Path("play.md").write_text("**KING**\nTo be.\n\n" * 5)
        row = {"x": [0.0], "label": [1], "snippets": [b"To be"], "tokens": [b"to be"]}
        write_tff_database("rows.sqlite", [(split, "a", row) for split in ("train", "test")])
        yield directory


@pytest.fixture(scope="module")
def default_values():
    root = OmegaConf.to_container(OmegaConf.load(SHIPPED_DIRECTORY / "conf/config.yaml"))
    del root["defaults"]
    return root | {group: {"name": next(iter(options))} for group, options in GROUPS.items()}


def list_candidate_values(key):
    containers = {list: [[n] for n in NUMBERS], dict: [{"x": n} for n in NUMBERS]}
    return [*WRONG_TYPES, *NUMBERS, *containers.get(key.value_type.container, [])]


def is_valid_value(key, value):
    """A momentum may be 0, any string is a name or a directory, and any value an inline client."""
    if key.name in ("name", "output_dir"):
        return not isinstance(value, list | dict) and len(str(value)) < 200
    if key.annotation == list[Any]:
        return key.name == "dataset.clients" and isinstance(value, list)
    scalar, constraint = key.value_type.scalar, key.value_type.constraint
    if value not in (0, [0]) or scalar not in (bool, int, float):
        return False
    return scalar is bool or (
        constraint.ge == 0 if hasattr(constraint, "ge") else constraint.func(0)
    )


@pytest.mark.parametrize(("group", "option", "key"), KEYS, ids=lambda x: getattr(x, "name", x))
def test_key_with_invalid_value_raises_usage_error_before_training(
    group, option, key, default_values, data_directory
):
    selection = {group: {"name": option, **REQUIRED_SETTINGS.get(option, {})}} if group else {}
    config = OmegaConf.create(default_values | selection)
    for value in (value for value in list_candidate_values(key) if not is_valid_value(key, value)):
        OmegaConf.update(config, key.name, value, merge=False)
        with pytest.raises(UsageError, match=re.escape(key.name)):
            build_experiment(validate_config(config, data_directory, [], set()))


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Count, "3", 3),
        (NonNegative, 3, 3.0),
        (NonNegative, "1e-3", 0.001),
        (bool, "No", False),
        (bool, 1, True),
        (str, 2024, "2024"),
        (Path, "a", Path("a")),
        (Count | None, None, None),
        (list[str], [2024, "${a}"], ["2024", "${a}"]),
        (dict[str, Any], {2024: {1: 2}}, {"2024": {1: 2}}),
    ],
)
def test_validate_value_with_convertible_value_returns_declared_type(annotation, value, expected):
    assert repr(validate_value(Key("key", annotation, ""), value)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Count, True, "must be an integer, but it is True."),
        (Count, 3.0, "must be an integer, but it is 3.0."),
        (Count, "3.0", "must be an integer, but it is '3.0'."),
        (Count, None, "must be an integer, but it is None."),
        (Count | None, 0, "must be from 1 to 1,000,000,000, but it is 0."),
        (NonNegative, True, "must be a number, but it is True."),
        (NonNegative, math.nan, "must be at least 0, and below 1e38, but it is nan."),
        (NonNegative, "inf", "must be at least 0, and below 1e38, but it is 'inf'."),
        (bool, 2, "must be true or false, but it is 2."),
        (bool, 1.0, "must be true or false, but it is 1.0."),
        (Path, 1, "must be a path, but it is 1."),
        (create_size_list_type(8), [1, 9], "must be from 1 to 8, but it is [1, 9]."),
        (create_size_list_type(8), [4] * 257, "has 257 entries, and the limit is 256."),
        (list[str], "a", "must be a list of names, but it is 'a'. An example is [age,sex]."),
    ],
)
def test_validate_value_with_invalid_value_names_key_and_expectation(annotation, value, message):
    with pytest.raises(UsageError) as error:
        validate_value(Key("key", annotation, ""), value)
    assert str(error.value) == f"key {message}"
