import json
from pathlib import Path

import pytest
from support import get_client_rows, load_test_population

from fedexp import UsageError


def write_leaf(path, users):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    counts = [len(rows["y"]) for rows in users.values()]
    Path(path).write_text(
        json.dumps({"users": list(users), "num_samples": counts, "user_data": users})
    )


def test_leaf_with_train_and_test_directories_merges_files_of_each_split(working_directory):
    write_leaf("d/train/a.json", {"007": {"x": [[1, 0], [0, 1]], "y": [0.0, 3.0]}})
    write_leaf("d/train/b.json", {"7": {"x": [[0.5, 1]], "y": [1]}})
    write_leaf("d/test/a.json", {"7": {"x": [[0.5, 2]], "y": [1]}})
    population = load_test_population("dataset=leaf dataset.path=d")
    actual = {
        client: (x.tolist(), y.tolist()) for client, (x, y) in get_client_rows(population).items()
    }
    assert actual == {"007": ([[1, 0], [0, 1]], [0, 3]), "7": ([[0.5, 1]], [1])}
    assert (population.class_count, list(get_client_rows(population, "test"))) == (4, ["7"])
    write_leaf("d/test/a.json", {"7": {"x": [[0.5]], "y": [1]}})
    with pytest.raises(UsageError, match=r"test/a\.json.*shape \(2,\)"):
        load_test_population("dataset=leaf dataset.path=d")
    Path("d/test/a.json").write_text("{}")
    with pytest.raises(UsageError, match="not a LEAF file"):
        load_test_population("dataset=leaf dataset.path=d")


def test_leaf_with_character_labels_preserves_spaces_and_case(working_directory):
    write_leaf(
        "s.json", {"KING": {"x": ["to b", "o be", " be ", "be A", "e Aa"], "y": list("e Aa.")}}
    )
    population = load_test_population("dataset=leaf dataset.path=s.json")
    assert sorted(population.encoder.class_names) == sorted("e Aa.")
    assert str(population.train.row_type) == "<x=int32[80],y=int32>"
