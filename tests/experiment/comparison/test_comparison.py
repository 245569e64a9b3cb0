import csv
import io
import math

import pytest
from matplotlib.text import Text

from fedexp.cli.compare import print_table
from fedexp.experiment.comparison import comparison_plots
from fedexp.experiment.comparison.formats import TABLE_FORMATTERS
from fedexp.experiment.comparison.output_files import write_comparison
from fedexp.experiment.comparison.summary_table import ComparedRun, compare_runs

MARKUP_TEXT = "=1+1 | <b>$\\frac_{x}$ & 50%"


def create_accuracy_run(seed, scores, status="FINISHED", **params):
    history = {
        step: {"eval/accuracy": score, "bytes/up": 10.0, "time/simulated_s": 2.0 * step}
        for step, score in enumerate(scores)
    }
    return ComparedRun(
        {"seed": str(seed), "rounds": "2", "executor.workers": str(seed), **params}, status, history
    )


RUNS = [
    create_accuracy_run(0, [0.1, 0.9, 0.2], lr="10", path="a"),
    create_accuracy_run(0, [0.1, 0.9, 0.5], lr="10", path="a"),
    create_accuracy_run(0, [0.1], "KILLED", lr="10", path="a"),
    create_accuracy_run(1, [0.1, 0.6, 0.7], lr="10", path="a"),
    create_accuracy_run(0, [0.1, 0.2, 0.3], lr="9", path=MARKUP_TEXT),
    create_accuracy_run(1, [0.1], "FAILED", lr="9", path=MARKUP_TEXT),
]


def test_compare_runs_uses_last_finished_run_per_seed_and_counts_unfinished():
    table = compare_runs(RUNS)
    assert table.settings == ["lr", "path"]
    assert [(row.settings[0], len(row.histories), row.unfinished_count) for row in table.rows] == [
        ("9", 1, 1),
        ("10", 2, 0),
    ]
    assert [row.summaries[0] for row in table.rows] == [
        (0.3, None),
        pytest.approx((0.6, 0.02**0.5)),
    ]
    assert compare_runs(RUNS, best=True).rows[1].summaries[0].mean == pytest.approx(0.8)


def test_table_formats_escape_user_text(tmp_path):
    table = compare_runs(RUNS)
    assert list(csv.reader(io.StringIO(TABLE_FORMATTERS["csv"](table))))[1][1] == f"'{MARKUP_TEXT}"
    assert r"| =1+1 \| \<b\>\$\\frac\_{x}\$ \& 50% |" in TABLE_FORMATTERS["markdown"](table)
    escaped = r"=1+1 \textbar{} \textless{}b\textgreater{}\$\textbackslash{}frac\_\{x\}\$ \& 50\%"
    assert rf"9 & {escaped} & 1 & 1 & 0.3000 \\" in TABLE_FORMATTERS["latex"](table)
    assert write_comparison(tmp_path, table)[-2:] == ["curves.png", "outcomes.png"]


def test_compare_runs_with_key_in_one_group_shows_that_key():
    assert compare_runs(
        [create_accuracy_run(0, [0.1]), create_accuracy_run(0, [0.2], k="1")]
    ).settings == ["k"]


def create_run(columns, seed=0, **params):
    """Returns a finished run. `columns` has each metric's value by step; `None` is not logged."""
    history = {}
    for name, values in columns.items():
        for step, value in enumerate(values):
            if value is not None:
                history.setdefault(step, {})[name] = value
    return ComparedRun({"seed": str(seed), **params}, "FINISHED", history)


def get_best_row(columns, metrics=()):
    (row,) = compare_runs([create_run(columns)], metrics, best=True).to_json()
    means = {name: summary["mean"] for name, summary in row["metrics"].items()}
    return means, row["selected_by"], row["selected_rounds"]["0"]


TEST_SCORES = {
    "eval/accuracy": [0.1, 0.5, 0.9, 0.7, 0.6],
    "eval/client_worst/accuracy": [0.0, 0.2, 0.14, 0.3, 0.44],
    "attack/success_rate": [0.0, 0.1, 0.2, 0.3, 0.9],
    "privacy/epsilon": [None, 1.0, 2.0, 3.0, 4.0],
}
VALIDATION_SCORES = {
    "validation/accuracy": [0.1, 0.6, 0.7, 0.8, 0.8],
    "validation/loss": [2.0, 0.5, 0.6, 0.7, 0.8],
}


@pytest.mark.parametrize(
    ("validation", "criterion", "round_"),
    [({}, "max eval/accuracy", 2), (VALIDATION_SCORES, "max validation/accuracy", 3)],
)
def test_best_row_comes_from_one_round_with_final_epsilon(validation, criterion, round_):
    expected = {name: values[round_] for name, values in TEST_SCORES.items()}
    expected["privacy/epsilon"] = 4.0
    assert get_best_row(TEST_SCORES | validation) == (expected, criterion, round_)


@pytest.mark.parametrize(
    ("columns", "metrics", "criterion", "round_"),
    [
        (TEST_SCORES, ["attack/success_rate"], "max eval/accuracy", 2),
        (
            TEST_SCORES,
            ["privacy/epsilon", "eval/client_worst/accuracy"],
            "max eval/client_worst/accuracy",
            4,
        ),
        (
            VALIDATION_SCORES | {"train/loss": [None, 4, 3, 2, 1]},
            ["train/loss"],
            "min validation/loss",
            1,
        ),
        ({"eval/loss": [0.1, math.nan, 0.7, 0.5, math.inf]}, [], "min eval/loss", 3),
        ({"eval/loss": [0.1, math.nan, math.nan]}, [], "last round", 2),
        ({"inertia": [None, 3, 1, 2]}, [], "min inertia", 2),
        (
            {"train/loss": [None, 1, 3, 2, 4], "eval/loss": [9, None, 8, None, 7]},
            ["train/loss", "eval/loss"],
            "min train/loss",
            2,
        ),
        (
            {"eval/accuracy": [0.1, 1.0, 0.8, 0.7], "clients/unscored": [None, 9, 2, 2]},
            [],
            "max eval/accuracy",
            2,
        ),
    ],
)
def test_best_round_selection_uses_expected_criterion(columns, metrics, criterion, round_):
    means, *selection = get_best_row(columns, metrics)
    assert selection == [criterion, round_]
    for name in columns.keys() & means.keys() - {"privacy/epsilon"}:
        assert means[name] == (None if math.isnan(value := columns[name][round_]) else value)


def test_best_table_with_mixed_criteria_states_them_in_every_format(tmp_path, capsys, monkeypatch):
    runs = [
        create_run(TEST_SCORES, fraction="0"),
        *(create_run(TEST_SCORES | VALIDATION_SCORES, seed, fraction="0.1") for seed in (0, 1)),
    ]
    table, figures = compare_runs(runs, best=True), []
    header, *rows = csv.reader(io.StringIO(TABLE_FORMATTERS["csv"](table)))
    assert header[:-2] == TABLE_FORMATTERS["csv"](compare_runs(runs)).splitlines()[0].split(",")
    assert [row[-2:] for row in rows] == [
        ["max eval/accuracy", "2"],
        ["max validation/accuracy", "3 3"],
    ]
    print_table(table)
    monkeypatch.setattr(
        comparison_plots, "save_with_plain_text", lambda figure, _: figures.append(figure)
    )
    write_comparison(tmp_path, table)
    outputs = [
        capsys.readouterr().out,
        TABLE_FORMATTERS["markdown"](table),
        TABLE_FORMATTERS["latex"](table),
    ]
    assert all("3, 3" in output for output in outputs)
    outputs += [" ".join(text.get_text() for text in figure.findobj(Text)) for figure in figures]
    assert len(outputs) == 5
    for output in outputs:
        assert "max eval/accuracy; max validation/accuracy" in output
        assert "optimistic" in output
        assert "for the whole run" in output
    markers = [line for line in figures[0].axes[0].lines if line.get_marker() == "o"]
    assert [line.get_xydata().tolist() for line in markers] == [[[2, 0.9]], [[3, 0.7]], [[3, 0.7]]]


@pytest.mark.parametrize(("final_count", "is_shown"), [(3, True), (0, False)])
def test_table_with_unscored_clients_shows_their_count(final_count, is_shown):
    columns = {"eval/accuracy": [0.1, 0.9, 0.8], "clients/unscored": [None, 5, final_count]}
    table = compare_runs([create_run(columns)])
    assert ("clients/unscored" in table.metrics) == is_shown
    assert ("never trained" in TABLE_FORMATTERS["latex"](table)) == is_shown


def test_runs_with_moved_files_share_a_row_only_if_content_is_equal():
    files = [("/old/a.csv", "digest1"), ("/new/a.csv", "digest1"), ("/other/a.csv", "digest2")]
    runs = [
        create_run(
            TEST_SCORES, seed, inputs=digest, **{"dataset.name": "table", "dataset.path": path}
        )
        for seed, (path, digest) in enumerate(files)
    ]
    rows = [(row.settings, len(row.histories)) for row in compare_runs(runs).rows]
    assert rows == [(["/new/a.csv"], 2), (["/other/a.csv"], 1)]
