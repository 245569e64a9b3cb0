import gzip
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import load_test_population

from fedexp import UsageError
from fedexp.data.readers.table import read_table_blocks
from fedexp.data.tabular import limits

MIB = 2**20
ROW_LIMIT = "limit of 8 MiB for a row"
DEPTH_LIMIT = "limit of 32 levels"
LEAF_START = '{"users": ["a"], "user_data": {"a": {"y": [0, 1], "x": ['

pytestmark = pytest.mark.usefixtures("working_directory")


def write_large_cell(stream, prefix, suffix, pattern="word", size_mib=40):
    stream.write(prefix.encode())
    for _ in range(size_mib):
        stream.write(pattern.encode() * (MIB // len(pattern)))
    stream.write(suffix.encode())


def read_blocks(name):
    return list(read_table_blocks(Path(name), ["outcome"]))


def assert_raises_in_bounded_memory(read, message):
    """Asserts that `read` raises, with a peak memory below the cell size of `write_large_cell`."""
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=message):
            read()
        assert tracemalloc.get_traced_memory()[1] < 36 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "prefix", "suffix"),
    [
        ("a.jsonl", '{"outcome": 0}\n{"outcome": 1, "note": "', '"}\n'),
        ("a.jsonl.gz", '{"outcome": 1, "note": "', '"}\n'),
        ("a.csv", "outcome,note\n0,a\n1,", "\n"),
        ("spaced.csv.gz", 'outcome, "note"\n0, "a"\n1, "', '"\n'),
        ("header.tsv", "outcome\t", "\n0\ta\n"),
        ("late.csv", "outcome,note\n" + f"0,{'a' * 999}\n" * 1100 + "1,", "\n"),
    ],
    ids=lambda value: value[:14],
)
def test_read_table_with_oversized_text_cell_raises_in_bounded_memory(name, prefix, suffix):
    with gzip.open(name, "wb", 1) if name.endswith(".gz") else Path(name).open("wb") as stream:
        write_large_cell(stream, prefix, suffix)
    assert_raises_in_bounded_memory(lambda: read_blocks(name), ROW_LIMIT)


@pytest.mark.parametrize(("prefix", "pattern", "suffix"), [('"', "word", '"'), ("[", "0.5,", "1]")])
def test_leaf_with_oversized_row_raises_in_bounded_memory(prefix, pattern, suffix):
    with Path("a.json").open("wb") as stream:
        write_large_cell(stream, LEAF_START + prefix, suffix + ", 1]}}}", pattern)
    overrides = "dataset=leaf dataset.path=a.json"
    assert_raises_in_bounded_memory(lambda: load_test_population(overrides), ROW_LIMIT)


def test_read_table_with_oversized_workbook_cell_raises_in_bounded_memory():
    pd.DataFrame({"outcome": [0, 1], "note": ["a", "MARK"]}).to_excel(content := io.BytesIO())
    with zipfile.ZipFile(content) as source, zipfile.ZipFile("a.xlsx", "w") as target:
        for name in source.namelist():
            prefix, marker, suffix = source.read(name).decode().partition("MARK")
            with target.open(name, "w") as stream:
                write_large_cell(stream, prefix, suffix, size_mib=40 * bool(marker))
    assert_raises_in_bounded_memory(lambda: read_blocks("a.xlsx"), ROW_LIMIT)


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_read_table_with_oversized_parquet_cell_raises(use_dictionary):
    notes = ["short"] * 99 + ["x" * 9 * MIB]
    table = pa.table({"outcome": range(100), "note": notes})
    pa.parquet.write_table(table, "a.parquet", use_dictionary=use_dictionary)
    with pytest.raises(UsageError, match=f"(Row 100|column 'note') of a.parquet .*{ROW_LIMIT}"):
        read_blocks("a.parquet")


def test_read_table_with_parquet_compression_bomb_raises():
    table = pa.table({"outcome": range(100), "note": [""] * 99 + ["x" * 65 * MIB]})
    pa.parquet.write_table(table, "a.parquet", compression="zstd", use_dictionary=False)
    with pytest.raises(UsageError, match="limit of 1,000 times"):
        read_blocks("a.parquet")


def test_read_table_with_repeated_parquet_dictionary_value_bounds_each_block():
    notes = pa.DictionaryArray.from_arrays([0] * 100, ["x" * MIB])
    pa.parquet.write_table(pa.table({"outcome": notes}), "a.parquet", store_schema=False)
    row_counts = [len(block.row_numbers) for block in read_table_blocks(Path("a.parquet"), [])]
    assert row_counts == [64, 36]


@pytest.mark.parametrize("depth", [40, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_readers_with_deep_nesting_raise(depth, opening, closing):
    value = opening * depth + "1" + closing * depth
    Path("a.jsonl").write_text(f'{{"outcome": 1, "x": {value}}}\n')
    Path("a.json").write_text(f"{LEAF_START}{value}, 1]}}}}}}")
    with pytest.raises(UsageError, match=f"Line 1 .*{DEPTH_LIMIT}"):
        read_blocks("a.jsonl")
    with pytest.raises(UsageError, match=DEPTH_LIMIT):
        load_test_population("dataset=leaf dataset.path=a.json")


def test_read_table_with_deep_parquet_schema_raises():
    value = json.loads("[" * 40 + "1" + "]" * 40)
    pa.parquet.write_table(pa.table({"outcome": [value]}), "a.parquet")
    with pytest.raises(UsageError, match=DEPTH_LIMIT):
        read_blocks("a.parquet")


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 1000])
def test_check_json_limits_with_brackets_in_strings_counts_only_nesting(chunk_size):
    def check_depth(depth):
        value = ["\\", '\\"' + "[" * 40, "]" * 40]
        for _ in range(depth - 1):
            value = ['"]', value]
        text = json.dumps(value).encode()
        chunks = (text[i : i + chunk_size] for i in range(0, len(text), chunk_size))
        limits.check_json_limits(chunks, "text")

    check_depth(32)
    with pytest.raises(UsageError, match=DEPTH_LIMIT):
        check_depth(33)


def test_read_table_with_a_new_nested_key_in_each_line_raises_column_limit():
    lines = (json.dumps({"outcome": 1, f"a{i % 200}": {f"b{i}": 1}}) for i in range(20_001))
    Path("a.jsonl").write_text("\n".join(lines))
    with pytest.raises(UsageError, match="limit is 20,000"):
        read_blocks("a.jsonl")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_read_table_with_rows_below_the_limit_returns_them_whole(name):
    frame = pd.DataFrame({"outcome": [0, 1], "note": ["x" * 7 * MIB, "y" * 7 * MIB]})
    if name == "a.jsonl":
        frame.to_json(name, orient="records", lines=True)
    else:
        (frame.to_csv if name == "a.csv" else frame.to_parquet)(name, index=False)
    notes = [note for block in read_blocks(name) for note in block.cells["note"].to_pylist()]
    assert notes == frame.note.tolist()


def test_read_table_with_long_shared_string_in_many_cells_raises_in_bounded_memory():
    pd.DataFrame({"note": ["a"]}).to_excel(content := io.BytesIO(), index=False)
    rows = "".join(f'<row r="{i}"><c r="A{i}" t="s"><v>0</v></c></row>' for i in range(1, 301))
    replacements = {
        "xl/sharedStrings.xml": f"<sst><si><t>{'word' * MIB}</t></si></sst>",
        "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
    }
    with zipfile.ZipFile(content) as source, zipfile.ZipFile("a.xlsx", "w") as target:
        for name, text in ({n: source.read(n) for n in source.namelist()} | replacements).items():
            target.writestr(name, text)
    assert_raises_in_bounded_memory(lambda: read_blocks("a.xlsx"), "repeated texts")
