"""Selects the table files in a directory, so that no data file is skipped silently."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedexp.core.errors import UsageError
from fedexp.data.io.file_discovery import has_suffix

PLAIN_TEXT_SUFFIXES = (".txt", ".tab", ".dat", ".data")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".txt.gz", *PLAIN_TEXT_SUFFIXES)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (
    *DELIMITED_SUFFIXES,
    *JSON_LINES_SUFFIXES,
    *SPREADSHEET_SUFFIXES,
    *PARQUET_SUFFIXES,
)

_AUXILIARY_SUFFIX = re.compile(
    r"\.(md|rst|pdf|docx?|odt|rtf|pptx?|html?|png|jpe?g|gif|svg|py|pyc|ipynb|r|rmd|do|sas|sps|sql"
    r"|sh|ya?ml|toml|ini|cfg|log|names|crc|md5|sha\d*|lock)"
)
_AUXILIARY_STEM = re.compile(
    r"(.*[-_. ])?(read_?me|licen[cs]e|notes?|changelog|citation|codebook|dictionary|description"
    r"|requirements|manifest|metadata|schema|infos?|checksums?|(md5|sha\d+)sums?)([-_. ].*)?"
    r"|_.*|thumbs|makefile|state"
)


def select_table_files(files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Returns the tables among `files`, and a note that lists skipped documentation and code.

    Raises:
        UsageError: A file is of any other kind, or two tables differ only in their extension.
    """
    tables: dict[Path, Path] = {}
    skipped = []
    for file in files:
        is_table = has_suffix(file, TABLE_SUFFIXES)
        if (not is_table or has_suffix(file, PLAIN_TEXT_SUFFIXES)) and _is_auxiliary(file):
            skipped.append(file.name)
        elif not is_table:
            raise UsageError(
                f"{file} is not in a supported table format ({', '.join(TABLE_SUFFIXES)}). "
                "Convert it, or exclude it with a glob such as 'data/*.csv'."
            )
        elif (existing_file := tables.setdefault(strip_extension(file), file)) != file:
            raise UsageError(
                f"{existing_file} and {file} differ only in their extension, so they seem to "
                "hold the same rows. Remove or rename one of them."
            )
    listing = ", ".join(skipped[:6]) + f" and {len(skipped) - 6:,} more" * (len(skipped) > 6)
    notes = [f"Files that are not tables are not read: {listing}."] * bool(skipped)
    return list(tables.values()), notes


def strip_extension(file: Path) -> Path:
    return (file.with_suffix("") if file.suffix.lower() == ".gz" else file).with_suffix("")


def _is_auxiliary(file: Path) -> bool:
    if _AUXILIARY_SUFFIX.fullmatch(suffix := file.suffix.lower()):
        return True
    is_generic = suffix in ("", ".txt", ".json", ".xml", ".db")
    return is_generic and bool(_AUXILIARY_STEM.fullmatch(file.stem.lower()))
