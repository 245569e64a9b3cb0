"""Decoding of 16-bit images without loss of precision."""

import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest

from fedexp.data.tabular.image_cells import ImageParser


def encode_png(pixels):
    """Encodes `pixels` as a PNG file, because Pillow cannot write 16-bit colour."""
    height, width, channel_count = pixels.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(pixels.dtype.newbyteorder(">")).tobytes() for row in pixels)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def make_cells(*images):
    return pa.array([{"bytes": encode_png(pixels)} for pixels in images])


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_image_parser_with_16_bit_png_keeps_low_byte(channel_count):
    pixels = np.random.default_rng(0).integers(0, 1000, (2, 3, channel_count), np.uint16)
    has_alpha = channel_count % 2 == 0
    if has_alpha:
        pixels[..., -1] = 65535
    cells = make_cells(pixels)
    actual, is_invalid = ImageParser.from_sample(cells, None).parse_cells(cells)
    assert not is_invalid.any()
    assert (actual[0] == pixels[..., : channel_count - has_alpha]).all()


def test_image_parser_with_mixed_bit_depths_uses_one_range():
    cells = make_cells(np.full((4, 4, 3), 51, np.uint8), np.full((6, 8, 1), 300, np.uint16))
    actual, _ = ImageParser.from_sample(cells, (2, 2)).parse_cells(cells)
    assert [np.unique(image).tolist() for image in actual] == [[65535 // 5], [300]]


def test_8_bit_image_parser_with_16_bit_image_marks_it_invalid():
    parser = ImageParser.from_sample(make_cells(np.zeros((2, 2, 1), np.uint8)), None)
    cells = make_cells(np.full((2, 2, 1), 200, np.uint16))
    assert parser.parse_cells(cells)[1].all()
    assert "16-bit" in parser.describe_invalid_cell(cells)
