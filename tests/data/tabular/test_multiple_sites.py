"""Tables whose files, sheets or rows come from sites with different conventions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import load_test_population

from fedexp import UsageError
from fedexp.data.readers.unlabelled import read_unlabelled

BY_FILE = "dataset=table dataset.path=sites dataset.client=file dataset.label=outcome"
BY_COLUMN = "dataset=table dataset.client=site dataset.label=outcome"
COMMA = {"sep": ";", "decimal": ","}


@pytest.fixture(autouse=True)
def _create_sites_directory(working_directory):
    Path("sites").mkdir()


def generate_site_rows(seed, row_count=40):
    """Returns rows whose `lactate` has three decimals, so that its point is ambiguous."""
    rng = np.random.default_rng(seed)
    lactate = (rng.integers(100, 500, row_count) * 10 + 1) / 1000
    age, outcome = rng.integers(20, 90, row_count), np.arange(row_count) % 2
    return pd.DataFrame({"age": age, "lactate": lactate, "outcome": outcome})


def write_table(frame, name, **options):
    match Path(name).suffix:
        case ".xlsx":
            frame.to_excel(name, index=False)
        case ".jsonl":
            frame.to_json(name, orient="records", lines=True)
        case ".parquet":
            frame.to_parquet(name, index=False)
        case _:
            frame.to_csv(name, index=False, **options)


def assert_lactate_equals(frames, overrides=""):
    population = load_test_population(f"{BY_FILE} process=statistics {overrides}")
    assert population.train.features[:, 1] == pytest.approx(pd.concat(frames).lactate.to_numpy())
    return population


@pytest.mark.parametrize("comma_site", [0, 1])
@pytest.mark.parametrize("point_decimals", [1, 3])
def test_table_with_decimal_comma_at_one_site_reads_each_file_by_its_mark(
    comma_site, point_decimals
):
    frames = [
        generate_site_rows(seed).round(3 if seed == comma_site else point_decimals)
        for seed in (0, 1)
    ]
    for index, frame in enumerate(frames):
        write_table(frame, f"sites/{index}.csv", **(COMMA if index == comma_site else {}))
    assert assert_lactate_equals(frames).encoder.parser_specs["lactate"]["decimal"] == ","


def test_table_with_thousands_marks_at_one_site_reads_thousands():
    frames = [generate_site_rows(0), generate_site_rows(1)]
    frames[0]["lactate"] = frames[0].lactate * 1000 + 0.5
    frames[1]["lactate"] = (frames[1].lactate * 1000).round()
    write_table(frames[0], "sites/a.csv")
    write_table(frames[1], "sites/b.csv", float_format="{:,.0f}".format)
    assert_lactate_equals(frames)


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize("override", ["", "dataset.decimal=comma"])
def test_table_with_stored_numbers_beside_decimal_commas_keeps_them(suffix, override):
    frames = [generate_site_rows(0), generate_site_rows(1).round(1)]
    write_table(frames[0], f"sites/a.{suffix}")
    write_table(frames[1], "sites/b.csv", **COMMA)
    assert_lactate_equals(frames, override)


def test_workbook_with_text_among_stored_numbers_reads_it_only_if_unambiguous():
    frame = generate_site_rows(0)
    frame.loc[5, "lactate"] = 2.501
    write_table(frame.astype(object).replace({2.501: "2,501"}), "sites/a.xlsx")
    with pytest.raises(UsageError, match=r"Row 7 .*'2,501'"):
        load_test_population(BY_FILE)
    assert_lactate_equals([frame], "dataset.decimal=comma")
    frame.loc[4:5, "lactate"] = [950.5, 2501]
    write_table(frame.astype(object).replace({2501: "2,501"}), "sites/a.xlsx")
    assert_lactate_equals([frame])


def test_table_with_ambiguous_date_order_in_one_file_raises():
    dates = pd.date_range("2021-01-01", periods=40, freq="MS")
    write_table(generate_site_rows(0).assign(visit=dates.strftime("%m/15/%Y")), "sites/a.csv")
    write_table(generate_site_rows(1).assign(visit=dates.strftime("%d/%m/%Y")), "sites/b.csv")
    with pytest.raises(UsageError, match=r"b\.csv could have the day or the month first"):
        load_test_population(BY_FILE)
    assert load_test_population(f"{BY_FILE} dataset.dates=month_first").encoder.features[-1].is_date


def test_table_with_both_decimal_marks_in_one_file_raises():
    frame = generate_site_rows(0).round(1).astype({"lactate": str})
    frame.loc[30:, "lactate"] = "2,501"
    write_table(frame, "sites/a.csv")
    with pytest.raises(UsageError, match=r"Row 32 .*'2,501'"):
        load_test_population(BY_FILE)


def test_read_unlabelled_with_another_decimal_mark_than_training_reads_it():
    write_table(generate_site_rows(0).round(1), "sites/a.csv")
    encoder = load_test_population(BY_FILE).encoder
    write_table(generate_site_rows(1), "new.csv", **COMMA)
    columns, _ = read_unlabelled("new.csv", encoder, "utf-8", None)
    assert next(columns.read_chunks())["lactate"] == pytest.approx(
        generate_site_rows(1).lactate.to_numpy()
    )
    write_table(generate_site_rows(1)[:1], "new.csv", **COMMA)
    with pytest.raises(UsageError, match="decimal mark or a thousands mark"):
        read_unlabelled("new.csv", encoder, "utf-8", None)


def test_table_with_text_file_and_readme_skips_only_the_readme():
    frames = [generate_site_rows(0), generate_site_rows(1)]
    write_table(frames[0], "sites/a.csv")
    write_table(frames[1], "sites/b.txt", sep="\t")
    Path("sites/README.txt").write_text("Exported in May.")
    assert "README.txt" in assert_lactate_equals(frames).report["notes"][0]


@pytest.mark.parametrize("name", ["b.dta", "b.json", "b.csv.zip", "b"])
def test_table_with_unsupported_file_raises_naming_it(name):
    write_table(generate_site_rows(0), "sites/a.csv")
    Path("sites", name).write_text("content")
    with pytest.raises(UsageError, match=f"sites/{name} is not in a supported"):
        load_test_population(BY_FILE)


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv.gz", "a (1).csv", "copy.parquet", "pooled.csv"])
def test_table_with_duplicate_site_raises_naming_both(name):
    write_table(generate_site_rows(0), "sites/a.csv")
    extra_rows = [generate_site_rows(1)] * (name == "pooled.csv")
    write_table(pd.concat([generate_site_rows(0)[::-1], *extra_rows]), f"sites/{name}")
    with pytest.raises(UsageError) as error:
        load_test_population(BY_FILE)
    assert "sites/a.csv " in str(error.value)
    assert f"sites/{name} " in str(error.value)


def test_table_with_rows_that_coincide_by_chance_is_read():
    for seed in range(2):
        write_table(generate_site_rows(seed, 400).drop(columns="lactate"), f"sites/{seed}.csv")
    assert load_test_population(f"{BY_FILE} process=statistics").train.sizes.tolist() == [400, 400]


@pytest.mark.parametrize(
    "header", [["age", "lactate", "Outcome (30d)"], ["Alter", "Laktat", "Ergebnis"]]
)
def test_workbook_with_renamed_columns_in_another_sheet_raises_naming_it(header):
    overrides = "dataset=table dataset.path=a.xlsx dataset.label=outcome"
    with pd.ExcelWriter("a.xlsx") as workbook:
        pd.DataFrame({"variable": ["age", "lactate"]}).to_excel(workbook, sheet_name="Codebook")
        generate_site_rows(0).to_excel(workbook, sheet_name="A", index=False)
    assert "not 'Codebook'" in load_test_population(overrides).report["notes"][0]
    with pd.ExcelWriter("a.xlsx", mode="a") as workbook:
        generate_site_rows(1).to_excel(workbook, sheet_name="B", header=header, index=False)
    with pytest.raises(UsageError, match="in the sheet 'B'"):
        load_test_population(overrides)
    assert load_test_population(f"{overrides} dataset.sheet=A").train.sizes.sum() == 32


@pytest.mark.parametrize(
    ("name", "site", "statistic", "position"),
    [
        ("a.csv", "All sites", "sum", 40),
        ("a.csv", "Yhteensä", "sum", 40),
        ("a.csv", "Yhteensä", "sum", 0),
        ("a.csv", "Average", "mean", 40),
        ("a.csv", "A total", "sum", 20),
        ("a.csv", "Combined", "sum", 20),
        ("a.jsonl", "B", "sum", 40),
        ("a.parquet", "Overall", "mean", 40),
    ],
)
def test_table_with_summary_row_raises_naming_it(name, site, statistic, position):
    frame = generate_site_rows(0).assign(site=["A"] * 20 + ["B"] * 20)
    summary = frame[: position or None].drop(columns="site").agg([statistic]).assign(site=site)
    write_table(pd.concat([frame[:position], summary, frame[position:]]), name)
    row_number = position + 1 + name.endswith(".csv")
    with pytest.raises(UsageError, match=f"Row {row_number} of .*summary row"):
        load_test_population(f"{BY_COLUMN} dataset.path={name}")


def test_table_with_summary_words_as_ordinary_values_is_read():
    frame = generate_site_rows(0).assign(site=["All Saints"] * 39 + ["Total Care"], disease="AML")
    frame["rating"] = ["average", "good"] * 20
    frame.loc[39, "disease"] = "ALL"
    write_table(frame, "a.csv")
    population = load_test_population(f"{BY_COLUMN} dataset.path=a.csv process=statistics")
    assert population.train.sizes.sum() == 40


@pytest.mark.parametrize(
    ("codings", "expects_error"),
    [
        ([[0, 1], [1, 2]], True),
        ([[0, 1], [-1, 1]], True),
        ([["no", "yes"], ["N", "Y"]], True),
        ([[0, 1], [1, 2], [0, 2]], False),
        ([[0, 1], [2, 3]], False),
        ([[0, 1], [0, 1, 2]], False),
        ([["cat", "dog"], ["car", "bus"]], False),
    ],
)
def test_table_with_label_sets_by_site_raises_only_for_recodings(codings, expects_error):
    for seed, codes in enumerate(codings):
        write_table(
            generate_site_rows(seed).assign(outcome=np.resize(codes, 40)), f"sites/{seed}.csv"
        )
    if expects_error:
        with pytest.raises(UsageError, match="code the label 'outcome' differently"):
            load_test_population(BY_FILE)
    override = "dataset.types={outcome:category}" * expects_error
    assert load_test_population(f"{BY_FILE} {override}").class_count == len(
        np.unique(np.concatenate(codings))
    )


def test_table_with_unlabelled_rows_raises_for_a_whole_client_or_analytics():
    write_table(generate_site_rows(0), "sites/a.csv")
    write_table(generate_site_rows(1).assign(outcome=None), "sites/b.csv")
    with pytest.raises(UsageError, match="40 rows of the client 'b'"):
        load_test_population(BY_FILE)
    write_table(generate_site_rows(1).assign(outcome=[None, 0, 1, 1] * 10), "sites/b.csv")
    with pytest.raises(UsageError, match=r"10 rows have no value in dataset\.label"):
        load_test_population(f"{BY_FILE} process=statistics")


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("override", ["dataset.label=outcome", "process=statistics"])
def test_table_without_header_raises(name, override):
    frame = generate_site_rows(0)
    (frame.to_csv if name == "a.csv" else frame.to_excel)(name, header=False, index=False)
    with pytest.raises(UsageError, match=r"header row .* is missing"):
        load_test_population(f"dataset=table dataset.path={name} {override}")


def test_table_with_index_column_and_no_named_column_keeps_its_first_row():
    generate_site_rows(0).rename(columns={"age": "2019", "lactate": "2020"}).to_csv("a.csv")
    population = load_test_population("dataset=table dataset.path=a.csv process=statistics")
    assert population.encoder.get_feature_names(3) == ["2019", "2020", "outcome"]
    assert population.train.sizes.sum() == 40


def test_table_with_short_date_ranges_infers_order_from_other_files():
    starts = ["2023-01-20", "2023-02-14", "2023-05-27", "2023-03-04"]
    times = [pd.date_range(start, periods=40, freq="h") for start in starts]
    for index, site_times in enumerate(times):
        frame = generate_site_rows(index).assign(visit=site_times.strftime("%d/%m/%Y %H:%M"))
        write_table(frame, f"sites/{index}.csv")
    days = load_test_population(f"{BY_FILE} process=statistics").train.features[-40:, -1]
    expected = (times[-1] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    np.testing.assert_allclose(np.sort(days), expected, atol=0.01)


def test_table_with_few_monthly_dates_in_the_other_order_raises():
    months = pd.date_range("2023-01-01", periods=8, freq="MS").repeat(5)
    for index, date_format in enumerate(["%m/15/%Y"] * 3 + ["%d/%m/%Y"]):
        frame = generate_site_rows(index).assign(visit=months.strftime(date_format))
        write_table(frame, f"sites/{index}.csv")
    with pytest.raises(UsageError, match=r"3\.csv could have the day or the month first"):
        load_test_population(BY_FILE)


def test_table_with_same_dates_and_independent_rare_events_is_read():
    dates = pd.date_range("2023-01-01", periods=200)
    for index in range(2):
        events = np.arange(200) % 40 == index
        write_table(pd.DataFrame({"date": dates, "outcome": events}), f"sites/{index}.csv")
    assert load_test_population(f"{BY_FILE} process=statistics").train.sizes.tolist() == [200, 200]


def test_table_with_duplicate_file_of_texts_raises():
    texts = [f"Note on the stay number {index} of the ward" for index in range(60)]
    for name in ("sites/a.csv", "sites/b.csv"):
        write_table(pd.DataFrame({"note": texts, "outcome": np.arange(60) % 2}), name)
    with pytest.raises(UsageError, match="60 identical rows"):
        load_test_population(BY_FILE)


def test_table_with_one_average_rating_near_the_mean_is_read():
    frame = pd.DataFrame({"age": [*range(30, 69), 49], "outcome": ["yes", "no"] * 20})
    write_table(frame.assign(rating=["Good"] * 39 + ["Average"]), "sites/a.csv")
    assert load_test_population(f"{BY_FILE} process=statistics").train.sizes.sum() == 40


@pytest.mark.parametrize(
    ("name", "statistic", "sex"),
    [("Mean", "mean", "-"), (None, "mean", None), ("SD", "std", None), ("N", "count", "60")],
)
def test_table_with_statistic_name_in_id_column_raises(name, statistic, sex):
    frame = generate_site_rows(0, 60)
    summary = frame.agg([statistic]).round(2).assign(patient=name, sex=sex)
    frame = frame.assign(patient=[f"P{index:03}" for index in range(60)], sex=["F", "M"] * 30)
    write_table(pd.concat([frame, summary]), "sites/a.csv")
    with pytest.raises(UsageError, match=r"Row 62 of .*summary row"):
        load_test_population(BY_FILE)


def test_table_with_points_only_as_thousands_marks_raises():
    counts = np.arange(500, 4500, 100) + 1
    frame = generate_site_rows(0).assign(
        lactate=[f"{count:,}".replace(",", ".") for count in counts]
    )
    write_table(frame, "sites/a.csv", sep=";")
    with pytest.raises(UsageError, match="decimal mark or a thousands mark"):
        load_test_population(BY_FILE)
    features = load_test_population(
        f"{BY_FILE} dataset.decimal=comma process=statistics"
    ).train.features
    assert features[:, 1].mean() == counts.mean()


def test_table_with_descending_wavenumbers_as_column_names_is_read():
    write_table(pd.DataFrame(np.eye(10), columns=range(4000, 3900, -10)), "a.csv")
    population = load_test_population(
        "dataset=table dataset.path=a.csv partition.clients=1 process=statistics"
    )
    assert population.train.features.shape == (10, 10)


@pytest.mark.parametrize("codes", [["B", "M"], [0, 1]])
def test_table_with_class_names_at_one_site_and_codes_at_another_raises(codes):
    write_table(generate_site_rows(0).assign(outcome=["benign", "malignant"] * 20), "sites/a.csv")
    write_table(generate_site_rows(1).assign(outcome=codes * 20), "sites/b.csv")
    with pytest.raises(UsageError, match=r"code the label|other rows have numbers"):
        load_test_population(BY_FILE)
