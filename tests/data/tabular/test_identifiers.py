import json
import uuid

import numpy as np
import pandas as pd
import pytest
from support import load_test_population

from fedexp import UsageError

TABLE = "dataset=table dataset.path=a.csv dataset.client=site dataset.label=outcome"
PATIENTS = np.repeat(np.arange(200), 4)

pytestmark = pytest.mark.usefixtures("working_directory")


def load_visits(columns, overrides=""):
    """Loads 200 patients, each with four rows at one site and one random label."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": PATIENTS % 3, "outcome": rng.integers(0, 2, 200)[PATIENTS]})
    frame["hr"] = rng.integers(50, 120, len(frame))
    frame.assign(**columns).to_csv("a.csv", index=False)
    return load_test_population(f"{TABLE} {overrides}")


def get_feature_names(population):
    return [feature.column for feature in population.encoder.features]


def draw_integers(low, high, size=800):
    return np.random.default_rng(1).integers(low, high, size)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("patient_id", [f"P{i:04}" for i in PATIENTS]),
        ("PatientID", PATIENTS),
        ("mrn", [f"{7 * i:06}" for i in PATIENTS]),
        ("subject", PATIENTS // 20),
        ("encounter_id", np.arange(800) // 2),
        ("zper", draw_integers(10**6, 10**7, 200)[PATIENTS]),
        ("who", [f"Anna {chr(65 + i % 26)}{chr(97 + i // 26)}son" for i in PATIENTS]),
        ("ref", [uuid.uuid5(uuid.NAMESPACE_OID, str(i)) for i in np.arange(800) % 700]),
    ],
)
def test_table_with_repeated_identifier_requires_group(column, values):
    with pytest.raises(UsageError, match=f"dataset.group={column.lower()}"):
        load_visits({column: values})
    population = load_visits({column: values}, f"dataset.group={column}")
    assert get_feature_names(population) == ["hr"]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("id", np.arange(800)),
        ("Record No.", np.arange(800) * 37 + 10**8),
        ("visit_id", [f"{i:05}" for i in range(800)]),
        ("x7", np.random.default_rng(0).permutation(800) + 1000),
        ("row", pd.Series(PATIENTS).groupby(PATIENTS % 3).cumcount()),
        ("first_name", np.tile(["Ann", "Bo", "Cy", "Di"], 200)),
    ],
)
def test_table_with_unlinked_identifier_omits_it_from_the_encoder(column, values):
    population = load_visits({column: values})
    assert get_feature_names(population) == ["hr"]
    assert list(population.encoder.to_json()["readings"]) == ["hr"]
    assert "is an identifier" in population.report["notes"][0]


def test_table_with_measurements_and_codes_keeps_them_as_features():
    level = draw_integers(0, 150)
    columns = {
        "outcome": level > 70,
        "level": level,
        "income": draw_integers(10**4, 10**6),
        "zip": [f"{i * 40:05}" for i in level],
        "postcode": [f"SW{i} 1AA" for i in level],
        "diagnosis": [f"C{i:03}" for i in level],
        "admission_type_id": level % 8,
        "ward_id": level % 12,
        "visit_number": np.arange(800) % 4,
        "day": np.arange(800),
        "lipid": draw_integers(100, 400),
        "family": level % 9,
        "pid": level % 7,
        "subject": np.tile(["art", "maths", "law", "music"], 200),
    }
    assert set(get_feature_names(load_visits(columns))) == {"hr", *columns} - {"outcome"}


@pytest.mark.parametrize(
    "override", ["dataset.features=[hr,patient_id]", "dataset.types={patient_id:number}"]
)
def test_table_with_identifier_named_by_the_user_keeps_it(override):
    population = load_visits({"patient_id": PATIENTS}, override)
    assert get_feature_names(population) == ["hr", "patient_id"]


@pytest.mark.parametrize("override", ["dataset.holdout=clients", "process=statistics"])
def test_table_with_repeated_identifier_that_no_split_separates_needs_no_group(override):
    assert get_feature_names(load_visits({"patient_id": PATIENTS}, override)) == ["hr"]


def test_table_grouped_by_a_finer_identifier_raises():
    columns = {"patient_id": PATIENTS, "visit_id": np.arange(800) // 2}
    with pytest.raises(UsageError, match=r"dataset\.group=patient_id"):
        load_visits(columns, "dataset.group=visit_id")
    population = load_visits(columns, "dataset.group=patient_id")
    assert "_id" not in json.dumps(population.encoder.to_json())


def test_table_with_identifier_in_train_and_test_files_raises():
    test_rows = pd.DataFrame({"site": 0, "outcome": [0, 1], "hr": 70, "patient_id": [500, 501]})
    test_rows.to_csv("b.csv", index=False)
    population = load_visits({"patient_id": PATIENTS}, "dataset.test_path=b.csv")
    assert population.train.sizes.sum() == 800
    test_rows.assign(patient_id=[500, 7]).to_csv("b.csv", index=False)
    with pytest.raises(UsageError, match="both trained and tested on"):
        load_visits({"patient_id": PATIENTS}, "dataset.test_path=b.csv")


@pytest.mark.parametrize(
    ("column", "values", "attributes"),
    [
        ("zper", 125_000 + PATIENTS, {}),
        ("pseudonym", draw_integers(10**7, 10**8, 200)[PATIENTS], {}),
        ("hhid", 7 * PATIENTS, {}),
        ("pt", PATIENTS, {"site": 0, "age": draw_integers(20, 90, 200)[PATIENTS]}),
        (
            "animal",
            PATIENTS % 100,
            {"site": PATIENTS // 100, "sex": draw_integers(0, 2, 200)[PATIENTS]},
        ),
    ],
)
def test_table_with_numeric_identifier_and_varying_label_requires_group(column, values, attributes):
    outcome = np.random.default_rng(2).integers(0, 2, 800)
    with pytest.raises(UsageError, match=f"dataset.group={column}"):
        load_visits({column: values, "outcome": outcome, **attributes})


def test_table_sorted_by_a_measurement_keeps_it():
    level = np.sort(draw_integers(100, 250))
    columns = {"level": level, "band": level // 10, "site": level // 50, "outcome": level > 170}
    assert get_feature_names(load_visits(columns)) == ["band", "hr", "level"]


@pytest.mark.parametrize("override", ["dataset.client=patient_id", "dataset.holdout=clients"])
def test_table_with_measurement_that_is_constant_for_each_patient_keeps_it(override):
    columns = {"patient_id": PATIENTS, "income": draw_integers(10**4, 10**6, 200)[PATIENTS]}
    assert "income" in get_feature_names(load_visits(columns, override))


def test_table_with_serial_codes_and_time_index_keeps_them():
    columns = {"lab_test": [f"L{i}" for i in draw_integers(100, 130)], "cycle": np.arange(800)}
    assert get_feature_names(load_visits(columns)) == ["cycle", "hr", "lab_test"]
