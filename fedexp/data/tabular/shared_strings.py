"""Bounds the text size of an .xlsx workbook, whose reader copies shared strings into each cell."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.data.tabular.limits import CHUNK_BYTES

_STRING_START = re.compile(rb"<(?:\w+:)?si[\s/>]")
_REFERENCE = re.compile(rb"""\st=["']s["'][^<]*<(?:\w+:)?v>\s*(\d{1,10})\s*<""")
_MIN_REFERENCE_BYTES = len('<c t="s"><v>0</v></c>')
_OVERLAP_BYTES = 1024  # more than any match of the patterns above


def check_shared_string_bytes(path: Path, max_bytes: int) -> None:
    """Raises if the shared strings, counted once for each referencing cell, exceed `max_bytes`."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as workbook:
        members = workbook.infolist()
        strings = next(
            (m for m in members if m.filename.lower().endswith("sharedstrings.xml")), None
        )
        if strings is None:
            return
        offsets = (offset for offset, _ in _find_matches(workbook, strings, _STRING_START))
        sizes = np.diff(np.fromiter(offsets, np.int64), append=strings.file_size)
        sheets = [member for member in members if "worksheets/" in member.filename]
        max_reference_count = sum(sheet.file_size for sheet in sheets) // _MIN_REFERENCE_BYTES
        if int(sizes.max(initial=0)) * max_reference_count <= max_bytes:
            return
        matches = (
            match for sheet in sheets for _, match in _find_matches(workbook, sheet, _REFERENCE)
        )
        indices = np.fromiter((int(match[1]) for match in matches), np.int64)
    if sizes[indices[indices < len(sizes)]].sum() > max_bytes:
        raise UsageError(
            f"{path} exceeds the limit of {max_bytes >> 30} GiB for a workbook once its repeated "
            "texts are counted in each cell. Save the table as CSV."
        )


def _find_matches(
    workbook: zipfile.ZipFile, member: zipfile.ZipInfo, pattern: re.Pattern[bytes]
) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Yields each match with its offset in `member`, in memory proportional to one chunk."""
    text, text_offset = b"", 0
    with workbook.open(member) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            text += chunk
            consumed = max(0, len(text) - _OVERLAP_BYTES)
            for match in pattern.finditer(text):
                consumed = max(consumed, match.end())
                yield text_offset + match.start(), match
            text, text_offset = text[consumed:], text_offset + consumed
