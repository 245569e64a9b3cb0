import numpy as np
import pandas as pd
import pytest
from support import load_test_population

from fedexp import UsageError
from fedexp.data.dataset import Examples
from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.feature_encodings import OneHotEncoder
from fedexp.data.preprocessing.known_encodings import KnownEncodings
from fedexp.data.readers.unlabelled import read_unlabelled

TABLE = "dataset=table dataset.path=train.csv dataset.test_path=test.csv dataset.label=outcome"
NEW_ROWS = pd.DataFrame({"sex": ["F", "M", "Male", "Male", None], "outcome": 0})

pytestmark = pytest.mark.usefixtures("working_directory")


def load_with_missing_values(missing_count, overrides=""):
    frame = pd.DataFrame({"sex": ["F"] * 150 + ["M"] * 50 + [None] * missing_count})
    frame.assign(outcome=np.arange(len(frame)) % 2).to_csv("train.csv", index=False)
    NEW_ROWS.to_csv("test.csv", index=False)
    return load_test_population(f"{TABLE} partition.clients=1 {overrides}")


def encode_rows(encoder, rows):
    columns, _ = read_unlabelled(rows, encoder, "utf-8", None)
    return next(encoder.encode(Examples(columns, np.zeros(len(rows))), by_value=True))["x"].tolist()


@pytest.mark.parametrize(
    ("missing_count", "override", "expected_missing"),
    [
        (0, "", [0.75, 0.25]),
        (1, "", [0.75, 0.25]),
        (20, "", [0, 0]),
        (0, "dataset.known={sex:[F,M]}", [0.5, 0.5]),
    ],
)
def test_one_hot_with_unseen_category_encodes_it_as_missing(
    missing_count, override, expected_missing, capsys
):
    population = load_with_missing_values(missing_count, override)
    expected = [[1, 0], [0, 1], *[expected_missing] * 3]
    assert population.stores["test"].features.tolist() == expected
    assert encode_rows(Encoder.from_json(population.encoder.to_json()), NEW_ROWS) == expected
    assert "'sex': 2 rows with an unseen category" in capsys.readouterr().err


def test_one_hot_saved_without_missing_encoding_encodes_missing_as_zeros():
    saved = load_with_missing_values(0).encoder.to_json()
    saved["features"] = [["OneHot", {"column": "sex", "is_exact": False, "values": ["F", "M"]}]]
    assert encode_rows(Encoder.from_json(saved), NEW_ROWS) == [[1, 0], [0, 1], *[[0, 0]] * 3]


def encode_with_known_levels(levels, data_values, is_private, is_exact=False):
    feature = OneHotEncoder("smoker", is_exact)
    feature.bind_input_values(data_values)
    KnownEncodings({"smoker": levels}, is_private=is_private).configure_encoder(feature)
    return feature.get_output_indices(data_values)[:-1].tolist()


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize(
    ("levels", "data_values"),
    [(["no", "yes"], ["yes", "no"]), ([False, True], ["TRUE", "false"]), ([1.0, 2], ["2", "1"])],
)
def test_known_encodings_with_parsed_yaml_levels_match_cells(levels, data_values, is_exact):
    assert encode_with_known_levels(levels, data_values, False, is_exact) == [1, 0]


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("levels", [["no", "yess"], [False, True]])
def test_known_encodings_with_misspelled_level_raise_usage_error(levels, is_private):
    with pytest.raises(UsageError, match=r"matches no row.*'yes'"):
        encode_with_known_levels(levels, ["no", "yes"], is_private)


def test_known_encodings_with_absent_level_raise_unless_private():
    with pytest.raises(UsageError, match="'former', which matches no row"):
        encode_with_known_levels(["former", "no", "yes"], ["no", "yes"], is_private=False)
    assert encode_with_known_levels(["former", "no", "yes"], ["no", "yes"], is_private=True) == [
        1,
        2,
    ]


def test_population_with_unseen_category_in_test_rows_counts_it_in_a_note():
    assert (
        "'sex': 2 rows with an unseen category" in load_with_missing_values(0).report["notes"][-1]
    )


def test_population_with_absent_known_level_raises_unless_the_aggregator_is_dp():
    known = "dataset.known={sex:[F,M,Male,X]}"
    with pytest.raises(UsageError, match="'X', which matches no row"):
        load_with_missing_values(0, known)
    population = load_with_missing_values(0, f"{known} aggregator=dp aggregator.noise_multiplier=1")
    assert population.encoder.features[0].values == ["F", "M", "Male", "X"]


def test_class_names_with_larger_test_file_keep_the_training_spelling():
    for name, suffix, repeat_count in (("a.csv", "", 2), ("b.csv", ".", 20)):
        incomes = [f"<=50K{suffix}", f">50K{suffix}"] * repeat_count
        pd.DataFrame({"age": 30.5, "income": incomes}).to_csv(name, index=False)
    overrides = "dataset=table dataset.path=a.csv dataset.test_path=b.csv dataset.label=income"
    population = load_test_population(f"{overrides} partition.clients=1")
    assert population.encoder.class_names == ["<=50K", ">50K"]
