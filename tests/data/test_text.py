from pathlib import Path

import pytest
from support import load_test_population


@pytest.mark.usefixtures("working_directory")
def test_tokenize_with_long_labelled_texts_reports_a_length_without_truncation():
    Path("a.csv").write_text("note,y\n" + "".join(f"{'ab' * i}c,{i % 2}\n" for i in range(50)))
    table = "dataset=table dataset.path=a.csv dataset.label=y partition.clients=1"
    (note,) = load_test_population(table).report["notes"]
    assert "10 of 50 texts are truncated to their first 80 characters" in note
    population = load_test_population(f"{table} {note.split()[-1].removesuffix('.')}")
    assert (population.train.features.shape[1], population.report["notes"]) == (99, [])
