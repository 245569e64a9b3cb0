"""Decodes cells that contain an encoded image file."""

import io
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from fedexp.core.types.values import Array
from fedexp.data.tabular.column_parsers import ParseResult

MAX_PIXELS = 2**20  # per image, after resizing
_32_BIT_MODES = ("I", "F")
_RAW_MODE_16_BIT = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_DECODE_ERRORS = OSError, ValueError, SyntaxError, TypeError, Image.DecompressionBombError


def is_encoded_file_type(arrow_type: Any) -> bool:
    """Whether `arrow_type` is a struct with a `bytes` field, as Hugging Face stores images."""
    return bool(pa.types.is_struct(arrow_type) and "bytes" in arrow_type.names)


@dataclass(frozen=True)
class ImageParser:
    """Decodes image files to pixel arrays.

    Attributes:
        shape: (height, width, channels).
        resizes: Whether images of any size are centre-cropped and resized to `shape`.
        bit_depth: With 8, a 16-bit image is invalid. With None, as in format 1 of
            `preprocessing.json`, it is truncated to 8 bits.
    """

    shape: tuple[int, int, int]
    resizes: bool = False
    bit_depth: int | None = None

    kind = "image"

    @classmethod
    def from_sample(cls, sample: Any, size: tuple[int, int] | None) -> "ImageParser":
        """Infers the shape and the bit depth from `sample`. `size` enables resizing."""
        images = [image for image in map(_open_image, _get_file_contents(sample)) if image]
        is_greyscale = all(
            Image.getmodebase(image.mode) == "L" and image.mode != "P" for image in images
        )
        bit_depth = 16 if any(map(_is_16_bit, images)) else 8
        first_size = ImageOps.exif_transpose(images[0]).size[::-1] if images else (1, 1)
        return cls((*(size or first_size), 1 if is_greyscale else 3), size is not None, bit_depth)

    def parse_cells(self, cells: Any) -> ParseResult:
        if self.shape[0] * self.shape[1] > MAX_PIXELS:
            return ParseResult(None, np.ones(len(cells), bool))
        values = np.zeros(
            (len(cells), *self.shape), np.uint16 if self.bit_depth == 16 else np.uint8
        )
        is_invalid = np.zeros(len(cells), bool)
        for index, content in enumerate(_get_file_contents(cells)):
            try:
                values[index] = self._decode_pixels(content)
            except _DECODE_ERRORS:
                is_invalid[index] = True
        return ParseResult(values, is_invalid)

    def describe_invalid_cell(self, cells: Any) -> str:
        """Explains why the first of `cells` is invalid, as a predicate for an error message."""
        if not (image := _open_image(_get_file_contents(cells)[0])):
            return "is not an image that Pillow can open. Replace or remove it."
        if image.mode in _32_BIT_MODES:
            return "has 32-bit pixels, whose range is unknown. Scale them and use dataset=arrays."
        if self.bit_depth == 8 and _is_16_bit(image):
            return "has 16-bit pixels, but the training images have 8-bit pixels. Convert it."
        height, width, _ = self.shape
        hint = "Set dataset.image_size=[HEIGHT,WIDTH] to resize all images."
        if height * width > MAX_PIXELS:
            return f"is {height}×{width}, which exceeds the limit of {MAX_PIXELS:,} pixels. {hint}"
        if not self.resizes and image.size != (width, height):
            return (
                f"is {image.height}×{image.width}, but the first image is {height}×{width}. {hint}"
            )
        return "is a corrupt image, or is in colour while the other images are greyscale."

    def _decode_pixels(self, content: bytes) -> Array:
        height, width, channels = self.shape
        image: Any = Image.open(io.BytesIO(content))
        if channels == 1 and (Image.getmodebase(image.mode) != "L" or image.mode == "P"):
            raise ValueError("The image is in colour, but channels=1.")
        if self.bit_depth and _is_16_bit(image):
            if self.bit_depth == 8:
                raise ValueError("The image has 16-bit pixels, but bit_depth=8.")
            return self._convert_16_bit(_decode_16_bit(content))
        if self.resizes:
            image.draft(None, (max(height, width),) * 2)  # JPEG decodes faster at a reduced size
        image = ImageOps.exif_transpose(image)
        if image.mode in _32_BIT_MODES:
            raise ValueError(f"The pixel range of the mode {image.mode} is unknown.")
        if image.mode.startswith("I;"):  # Pillow would clip 16 bits to 8
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if channels == 1 else "RGB")
        if self.resizes:
            image = ImageOps.fit(image, (width, height))
        if image.size != (width, height):
            raise ValueError(f"The image is not {height}×{width}.")
        pixels = np.asarray(image).reshape(self.shape)
        return pixels * np.uint16(257) if self.bit_depth == 16 else pixels

    def _convert_16_bit(self, pixels: Array) -> Array:
        """Converts 16-bit `pixels` to `shape`. Pillow resizes them only as float planes."""
        height, width, channels = self.shape
        if pixels.shape[2] == 4:
            opacity = pixels[..., 3:] / 65535
            pixels = pixels[..., :3] * opacity + 65535 * (1 - opacity)
        if self.resizes:
            planes = map(Image.fromarray, np.moveaxis(pixels.astype(np.float32), 2, 0))
            pixels = np.dstack(
                [np.asarray(ImageOps.fit(plane, (width, height))) for plane in planes]
            )
        if pixels.shape[:2] != (height, width):
            raise ValueError(f"The image is not {height}×{width}.")
        return np.broadcast_to(pixels[..., :channels].round().clip(0, 65535), self.shape)


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_16_bit(image: Any) -> bool:
    """Checks the decoder's raw mode too, because Pillow opens 16-bit colour in an 8-bit mode."""
    is_colour = any(_RAW_MODE_16_BIT.fullmatch(_get_raw_mode(tile)) for tile in image.tile)
    return is_colour or image.mode.startswith("I;")


def _decode_16_bit(content: bytes) -> Array:
    """Decodes the image file `content` to floats of shape (height, width, channels)."""

    def decode_pixels(raw_mode: str | None = None) -> Array:
        image: Any = Image.open(io.BytesIO(content))
        for index, tile in enumerate(image.tile) if raw_mode else ():
            arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            image.tile[index] = tile._replace(args=arguments)
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(image), np.float32))

    image = Image.open(io.BytesIO(content))
    if not (match := _RAW_MODE_16_BIT.fullmatch(_get_raw_mode(image.tile[0]))):
        return decode_pixels()
    if match[1] == "LA":  # the four bytes of a pixel, big-endian as in every PNG file
        pixel_bytes = decode_pixels("RGBA")
        return np.take(pixel_bytes[..., ::2] * 256 + pixel_bytes[..., 1::2], [0, 0, 0, 1], axis=2)
    # Pillow keeps each sample's high byte. In the opposite byte order, it keeps the low byte.
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    return np.asarray(
        decode_pixels() * 256 + decode_pixels(f"{match[1]};16{'L' if is_big_endian else 'B'}")
    )


def _get_file_contents(cells: Any) -> list[bytes]:
    return [content or b"" for content in cells.field("bytes").to_pylist()]


def _open_image(content: bytes) -> Any:
    try:
        return Image.open(io.BytesIO(content))
    except _DECODE_ERRORS:
        return None
