"""`dataset=plays`: Markdown scripts, with a client per speaker and play, and a row per speech."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedexp.data.dataset import DatasetSource
from fedexp.data.io.file_discovery import find_files, translate_read_errors
from fedexp.data.tabular.row_blocks import RowBlock
from fedexp.data.tabular.table_scan import ColumnRoles
from fedexp.data.tabular.type_inference import ParseOptions
from fedexp.data.tabular.typed_table import create_table_source

_SPEAKER = re.compile(r"\*\*([^*]+)\*\*")
_STAGE_DIRECTION = re.compile(r"(?<!\w)[_*][^_*]*[_*]")


def read_plays(path: Path) -> DatasetSource:
    """Returns the source of the scripts in `path`.

    A line in bold names a speaker. Headings and italic stage directions are omitted.
    """
    files = find_files(path, [".md"])

    def read_blocks() -> Iterator[RowBlock]:
        for file in files:
            with translate_read_errors(file):
                speeches = list(_parse_speeches(file.read_text("utf-8-sig")))
            if speeches:
                line_numbers, speakers, lines = zip(*speeches, strict=True)
                clients = [f"{file.stem}/{speaker}" for speaker in speakers]
                cells = {"speaker": pa.array(clients), "speech": pa.array(map("\n".join, lines))}
                yield RowBlock(str(file), np.array(line_numbers), cells)

    roles = ColumnRoles(
        client="speaker", parse_options=ParseOptions({"speaker": "category", "speech": "text"})
    )
    return create_table_source(files, {"train": read_blocks}, roles, "plays")


def _parse_speeches(script: str) -> Iterator[tuple[int, str, list[str]]]:
    """Returns the (line number, speaker, lines) of each non-empty speech in `script`."""
    speeches: list[tuple[int, str, list[str]]] = []
    is_speaking = False
    for line_number, line in enumerate(script.splitlines(), start=1):
        if speaker := _SPEAKER.fullmatch(line.strip()):
            speeches.append((line_number, speaker[1], []))
        is_speaking = bool(speaker) or (is_speaking and not line.startswith("#"))
        if is_speaking and not speaker and (spoken_text := _STAGE_DIRECTION.sub("", line).strip()):
            speeches[-1][2].append(spoken_text)
    return (speech for speech in speeches if speech[2])
