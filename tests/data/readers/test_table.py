import gzip
import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image
from support import get_client_rows, load_test_population

from fedexp import UsageError
from fedexp.data.tabular import delimited, json_lines

TABLE = "dataset=table dataset.client=site dataset.label=outcome"
VISITS = pd.DataFrame(
    {
        "site": ["007", "7", "Zürich"] * 8,
        "visit_date": pd.date_range("2024-01-03", periods=24, freq="5D"),
        "cost": [None, *np.arange(23) * 250.25 - 1000],
        "ward": ["ICU, adult", "North", "Süd", None] * 6,
        "smoker": [True, False] * 12,
        "outcome": ["well", "well", "ill", "ill", "ill", "well"] * 4,
    }
)
CLEAN_CSV = VISITS.to_csv(index=False)


def load_table(content, overrides="", name="visits.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_test_population(f"{TABLE} dataset.path={name} {overrides}")


def format_visits(**formatters):
    """Returns `VISITS` as CSV, with each column in `formatters` mapped by its function."""
    formatted = {
        name: VISITS[name].map(formatter, na_action="ignore")
        for name, formatter in formatters.items()
    }
    return VISITS.assign(**formatted).to_csv(index=False, sep=";")


def serialize_frame(write_frame, frame=VISITS, **settings):
    write_frame(frame, content := io.BytesIO(), **settings)
    return content.getvalue()


def test_table_with_mixed_types_and_missing_values_encodes_each_column(working_directory):
    population = load_table(CLEAN_CSV, "dataset.test_fraction=0.25")
    clients = get_client_rows(population)
    assert list(clients) == ["007", "7", "Zürich"]
    assert list(population.stores["test"].sizes) == [2, 2, 2]
    assert population.encoder.class_names == ["ill", "well"]
    cost, smoker, date, ward = population.encoder.features
    assert (smoker.values, ward.values) == (["False", "True"], ["ICU, adult", "North", "Süd"])
    x = population.train.columns[0]
    is_present = x[:, 1] == 0 if cost.has_missing_indicator else slice(None)
    assert (x[is_present, 0].mean(), x[is_present, 0].std()) == pytest.approx((0, 1), abs=1e-6)
    days = x[:, -8] * date.deviation + date.mean
    assert np.allclose(x[:, -5], np.sin(2 * np.pi * days.astype(float).round() / 7), atol=1e-6)
    assert set(x[:, -3:].sum(axis=1)) == {0, 1}


def test_table_with_different_test_rows_fits_same_encoder(working_directory):
    other = VISITS.assign(cost=1e9, ward="Elsewhere")
    Path("same.csv").write_text(CLEAN_CSV, "utf-8")
    other.to_csv("other.csv", index=False)
    same, differing = (
        load_table(CLEAN_CSV, f"dataset.test_path={n}.csv") for n in ("same", "other")
    )
    assert same.encoder == differing.encoder
    assert np.array_equal(same.train.columns[0], differing.train.columns[0])
    assert same.encoder.features[0].mean == pytest.approx(VISITS.cost.mean())
    assert not differing.stores["test"].columns[0][:, -3:].any()


CSV_VARIANTS = {
    "semicolons": format_visits(),
    "tabs": VISITS.to_csv(index=False, sep="\t"),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "title": f'"Visits,\n2024",,,,,\n\nexported: today\n{CLEAN_CSV}',
    "empty rows": CLEAN_CSV.replace("\n7,", "\n\n,,,,,\n  \n7,") + ",,,,,\n",
    "spaces": VISITS.to_csv(index=False, quoting=1).replace('","', '", "'),
    "header": CLEAN_CSV.replace("site,visit_date", "SITE ,Visit Date"),
    "letter case": CLEAN_CSV.replace("North", "NORTH", 1).replace("ill", "Ill", 1),
    "decomposed": unicodedata.normalize("NFD", CLEAN_CSV),
    "column order": VISITS.iloc[:, ::-1].to_csv(index=False),
    "index column": VISITS.to_csv(),
    "decimal comma": format_visits(cost=lambda x: str(x).replace(".", ",")),
    "thousands": format_visits(cost=lambda x: f"{x:_}".replace(".", ",").replace("_", ".")),
    "accounting": format_visits(cost=lambda x: f"${x:,}" if x >= 0 else f"(${-x:,})"),
    "units": format_visits(cost=lambda x: f"{x} EUR"),
    "missing value marker": CLEAN_CSV.replace("03,,", "03,n/a,"),
    "day first": format_visits(visit_date=lambda d: f"{d:%d.%m.%Y}"),
    "month first": format_visits(visit_date=lambda d: f"{d.month}/{d.day}/{d:%y} 0:00"),
    "month name": format_visits(visit_date=lambda d: f"{d:%d %b %Y}"),
    "time zone": format_visits(visit_date=lambda d: f"{d:%Y-%m-%d}T01:00:00+01:00"),
    "sas": format_visits(visit_date=lambda d: f"{d:%d%b%y}:00:00:00".upper()),
    "yyyymmdd": format_visits(visit_date=lambda d: f"{d:%Y%m%d}"),
    "r": VISITS.to_csv(sep="\t", quoting=1, na_rep="NA").removeprefix('""\t'),
    "serial": format_visits(visit_date=lambda d: (d - pd.Timestamp("1899-12-30")).days),
}  # fmt: skip
FORMAT_VARIANTS = {
    "visits.CSV.gz": gzip.compress(CLEAN_CSV.encode()),
    "visits.xlsx": serialize_frame(pd.DataFrame.to_excel, index=False, startrow=2, startcol=1),
    "visits.parquet": serialize_frame(pd.DataFrame.to_parquet, VISITS.astype({"ward": "category"})),
    "visits.jsonl": VISITS.to_json(orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("name", [*CSV_VARIANTS, *FORMAT_VARIANTS])
def test_table_with_format_variant_matches_clean_fingerprint(working_directory, name):
    actual = (
        load_table(CSV_VARIANTS[name])
        if name in CSV_VARIANTS
        else load_table(FORMAT_VARIANTS[name], name=name)
    )
    expected = load_table(CLEAN_CSV, name="clean.csv")
    assert actual.train.fingerprint == expected.train.fingerprint
    assert actual.encoder.class_names == ["ill", "well"]


def build_small_csv(**columns):
    return pd.DataFrame({"site": "a", "outcome": ["x", "y"] * 3, **columns}).to_csv(index=False)


@pytest.mark.parametrize(
    ("content", "message", "override"),
    [
        (
            build_small_csv(d=["01/02/2024"] * 6),
            "Row 2 .*'01/02/2024'.*day or the month",
            "dates=day_first",
        ),
        (build_small_csv(n=["1,234"] * 6), "Row 2 .*'1,234'.*decimal mark", "decimal=point"),
        (build_small_csv(g=["AA", "Aa"] * 3), "Row 3 .*'Aa'.*'AA'", "types={g:code}"),
        (
            build_small_csv(n=1, site=["north"] * 5 + ["North"]),
            "Row 7 .*'North'",
            "types={site:category}",
        ),
        (
            build_small_csv(n=[*"12345", "6+"]),
            r"Row 7 .*'6\+' in 'n'.*numbers",
            "types={n:category}",
        ),
        (CLEAN_CSV.encode("cp1252"), "not valid utf-8", "encoding=cp1252"),
        (CLEAN_CSV.encode("utf-16"), "not valid utf-8", "encoding=utf-16"),
        (
            CLEAN_CSV.replace("\n7,", "\n  \n7,").replace("2024-01-28", "soon"),
            "Row 9 .*'soon'",
            None,
        ),
        (CLEAN_CSV.replace("Süd", "Süd,more", 1), "Row 4 .* 7 cells, but the header has 6", None),
        (CLEAN_CSV[:-15], "Row 25 .*cells", None),
        (CLEAN_CSV + "Total,,12,,,\n", "Row 26 .*summary row", None),
        (CLEAN_CSV.replace("\n7,", "\n,", 1), "Row 3 .*missing value in 'site'", None),
        (CLEAN_CSV + "Total (n=24),,12,,,ill\nSource: EHR,,,,,\n", "Row 26 .*summary row", None),
        (
            build_small_csv(n=1, z="a").replace("y,1,a", 'y,1,"5 inch', 1),
            "Row 3 .*quote mark",
            None,
        ),
        (build_small_csv(n=1, site="NA"), "missing value in 'site'", "types={site:code}"),
        (build_small_csv(born=["1/31/45", "1/31/85"] * 3), "Row 2 .*four digits", None),
        (build_small_csv(n=["<5"] * 4 + ["6", "7"]), "Row 2 .*'<5'", None),
        (CLEAN_CSV.replace("outcome", "outcomes"), "Did you mean 'outcomes'", "label=outcomes"),
        (CLEAN_CSV.replace("ward", "cost"), "2 columns named 'cost'", None),
        (CLEAN_CSV.replace("well", "ill"), "from 2 to .* classes", None),
        (CLEAN_CSV.splitlines()[0] + "\n", "no rows", None),
        ("", "is empty", None),
        ("site,outcome" + ",c" * 20_000, "limit is 20,000", None),
    ],
    ids=range(23),
)
def test_table_with_invalid_or_ambiguous_content_raises_naming_the_cause(
    working_directory, content, message, override
):
    with pytest.raises(UsageError, match=message):
        load_table(content)
    if override:
        assert load_table(content, f"dataset.{override}").train.sizes.sum() > 4


def test_tsv_with_literal_quote_marks_keeps_all_rows(working_directory):
    rows = [f"a\t{i % 2}\t{'' if i % 4 else chr(34)}word {i}" for i in range(20)]
    population = load_table("\n".join(["site\toutcome\tsaid", *rows]), name="a.tsv")
    assert sum(store.sizes.sum() for store in population.stores.values()) == 20


def test_table_with_label_as_feature_raises_usage_error(working_directory):
    with pytest.raises(UsageError, match="no other role"):
        load_table(CLEAN_CSV, "dataset.features=[Outcome,cost]")


def test_table_with_split_names_in_file_names_assigns_splits(working_directory):
    overrides = f"{TABLE} dataset.client=file dataset.path=train-runs dataset.ignore=[site]"
    Path("train-runs").mkdir()
    for name, row_count in (("a_train", 8), ("a_test", 4), ("b_train", 6), ("b_test", 2)):
        VISITS[:row_count].to_csv(f"train-runs/{name}.csv", index=False)
    population = load_test_population(overrides)
    sizes = {
        split: dict(zip(store.client_names, store.sizes, strict=True))
        for split, store in population.stores.items()
    }
    assert sizes == {"train": {"a": 8, "b": 6}, "test": {"a": 4, "b": 2}}
    VISITS[8:].to_csv("train-runs/a_val.csv", index=False)
    population = load_test_population(overrides)
    assert population.train.sizes.tolist() == [8, 6]
    assert "a_val.csv, are not used" in population.report["notes"][-1]
    VISITS.to_csv("train-runs/all.csv", index=False)
    with pytest.raises(UsageError, match=r"all\.csv would be neither trained nor tested on"):
        load_test_population(overrides)


def test_parquet_with_hive_partitions_reads_partition_column(working_directory):
    VISITS.to_parquet("visits.parquet", partition_cols=["site"])
    population = load_test_population(f"{TABLE} dataset.path=visits.parquet")
    assert list(get_client_rows(population)) == ["007", "7", "Zürich"]


def test_table_with_ambiguous_number_uses_decimal_mark_of_other_column(working_directory):
    _, ambiguous_feature = load_table(
        build_small_csv(a=["0,5"] * 6, b=["1.234"] * 6)
    ).encoder.features
    assert ambiguous_feature.mean == 1234
    assert load_table(build_small_csv(b=["1.234"] * 6)).encoder.features[0].mean == pytest.approx(
        1.234
    )


def test_table_with_conflicting_late_rows_revises_inferred_types(working_directory, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 200)
    rows = [f"7,{i % 2},1/{i % 12 + 1}/2024,,{i}" for i in range(60)]
    late_rows = ['007,1,1/13/2024,word,"1,5"', "007,0,1/14/2024,word,2"]
    Path("t.csv").write_text("site,outcome,day,late,n\n7,0,1/1/2024,,1\n")
    content = "\n".join(["site,outcome,day,late,n", *rows, *late_rows])
    population = load_table(content, "dataset.test_path=t.csv")
    day, word, number = population.encoder.features
    assert list(get_client_rows(population)) == ["007", "7"]
    assert day.deviation < 4
    assert word.values == ["word"]
    assert number.mean == pytest.approx((sum(range(60)) + 3.5) / 62)


def test_json_lines_with_nested_and_late_keys_reads_all_columns(working_directory, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_CHARACTERS", 10)
    records = [{"site": 1, "outcome": i % 2, "lab": {"a": i}, "v": [i, 1]} for i in range(10)]
    records[-1]["late"] = 5
    population = load_table("\n".join(map(json.dumps, records)), name="a.jsonl")
    assert [feature.column for feature in population.encoder.features] == ["lab.a", "late", "v"]


def test_table_with_ids_and_unlabelled_rows_excludes_and_reports_them(working_directory):
    frame = VISITS.assign(name=[f"person {i}" for i in range(24)], nothing=None)
    frame.loc[4, "outcome"] = None
    population = load_table(frame.to_csv(index=False))
    assert sum(store.sizes.sum() for store in population.stores.values()) == 23
    notes = " ".join(population.report["notes"])
    assert all(
        part in notes for part in ("'name' is excluded", "'nothing'", ": 1. The first: Row 6")
    )


def test_table_with_integer_label_has_classes_unless_declared_number(working_directory):
    assert load_table(build_small_csv(n=1, outcome=[-1, 1] * 3)).encoder.class_names == ["-1", "1"]
    population = load_table(
        build_small_csv(n=1, outcome=[100, 300] * 3), "dataset.types={outcome:number}"
    )
    assert population.class_count is None
    assert population.train.columns[1].std() == pytest.approx(1)


def test_table_with_glob_and_client_per_file_names_clients_by_directory(working_directory):
    for site, rows in VISITS.groupby("site"):
        Path("sites [1]", site).mkdir(parents=True)
        for name in ("train", "test", "~$train"):
            rows.drop(columns="site").to_csv(f"sites [1]/{site}/{name}.csv", index=False)
    paths = """dataset.path="'sites [1]/*/*.csv'" dataset.test_path="'sites [1]/*/test.csv'" """
    population = load_test_population(f"{TABLE} dataset.client=file {paths}")
    assert (
        list(get_client_rows(population))
        == list(get_client_rows(population, "test"))
        == ["007", "7", "Zürich"]
    )
    assert list(population.train.sizes) == [8, 8, 8]
    VISITS[["outcome", "ward"]].to_csv("sites [1]/7/train.csv", index=False)
    with pytest.raises(UsageError, match=r"7/train\.csv has no column 'visit_date'"):
        load_test_population(f"{TABLE} dataset.client=file {paths}")


def test_workbook_with_several_sheets_selects_sheet_by_columns(working_directory):
    with pd.ExcelWriter("a.xlsx") as workbook:
        pd.DataFrame({"notes": ["x"]}).to_excel(workbook, sheet_name="Notes")
        VISITS.to_excel(workbook, sheet_name="2024")
    assert load_test_population(f"{TABLE} dataset.path=a.xlsx").class_count == 2
    with pd.ExcelWriter("a.xlsx", mode="a") as workbook:
        VISITS[:12].to_excel(workbook, sheet_name="2025")
    with pytest.raises(UsageError, match="2024, 2025"):
        load_test_population(f"{TABLE} dataset.path=a.xlsx")
    assert (
        load_test_population(f"{TABLE} dataset.path=a.xlsx dataset.sheet=2025").train.sizes.sum()
        <= 12
    )
    workbook = openpyxl.load_workbook("a.xlsx")
    workbook["Notes"]["XFD1048576"] = 1
    workbook.save("a.xlsx")
    with pytest.raises(UsageError, match="exceeds the limits"):
        load_test_population(f"{TABLE} dataset.path=a.xlsx")


def test_workbook_with_merged_cell_repeats_value_in_each_row(working_directory):
    VISITS.sort_values("site").set_index(["site", "visit_date"]).to_excel(
        "a.xlsx", startrow=1, startcol=2
    )
    population = load_test_population(f"{TABLE} dataset.path=a.xlsx dataset.test_fraction=0.25")
    assert list(population.train.sizes) == [6, 6, 6]


def test_parquet_with_hugging_face_metadata_reads_images_and_class_names(working_directory):
    def encode_png_cell(intensity):
        Image.new("L", (3, 2), intensity).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    columns = {"image": [encode_png_cell(51 * (i % 2)) for i in range(10)], "site": ["w"] * 10}
    columns |= {"hsf_id": range(10), "outcome": [0, 1] * 4 + [0, -1]}
    labels = {"outcome": {"_type": "ClassLabel", "names": ["b", "B", "a"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": labels}})}
    pa.parquet.write_table(pa.table(columns, metadata=metadata), "train-00000-of-00001.parquet")
    population = load_test_population(f"{TABLE} dataset.path=train-*.parquet")
    x, y = population.train.columns
    assert (x.shape, population.encoder.class_names) == ((7, 2, 3, 1), ["b", "B", "a"])
    assert np.allclose(x.mean(axis=(1, 2, 3)), y * 0.2)
