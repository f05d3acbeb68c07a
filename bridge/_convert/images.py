"""Read a column of images, as an `Image` of the spec asks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .._arrow import lists as _lists
from .._arrow.ragged import Ragged, offsets_of
from .._arrow.schema import SchemaLeaf, find_leaves
from .._base.errors import ConversionError, ElementError, RowLocation
from .layout import Column, EvenLengths, Output, files_of
from .pixels import Encoded, RawImage, Size, as_png, check_size, decode_all, for_each_image, load

SPARK_IMAGE = ["origin", "height", "width", "nChannels", "mode", "data"]
BINARY_FILE = {"path", "content"}  # columns of Spark's source binaryFile


def find_image_leaf(schema: pa.Schema, name: str, column: str | None) -> tuple[SchemaLeaf, bool]:
    """Return the leaf that holds the images' bytes, and whether it is the last field of Spark's image struct."""
    if column is None and name not in schema.names and set(schema.names) >= BINARY_FILE:
        column = "content"
    column = name if column is None else column
    leaves = find_leaves(schema, column)
    if any(leaf.sizes for leaf in leaves):
        raise ConversionError(f"column {column!r} holds lists, and Image takes one image a row. Explode it first.")
    if [leaf.names[-1] for leaf in leaves] == SPARK_IMAGE:
        return leaves[-1], True
    binary = [leaf for leaf in leaves if _lists.is_bytes(leaf.type) and not _lists.is_string(leaf.type)]
    if binary and len(leaves) > 1:
        raise ConversionError(f"column {column!r} is a struct. Name its field, as in Image({binary[0].name!r}).")
    if not binary:
        raise ConversionError(
            f"column {column!r} is {leaves[0].shown_type}, and Image takes the bytes of a file.\n"
            "Load files with spark.read.format('binaryFile'), or decode base64 text with unbase64."
        )
    return binary[0], False


@dataclass(frozen=True)
class ImageDecoder:
    """Decodes the images of a leaf. With `keeps_files`, it only checks that they decode, and gives their files."""

    name: str
    input: int
    descent: tuple[int | None, ...]
    is_raw: bool
    size: Size | None
    channels: int
    keeps_files: bool

    def column(self) -> Column:
        if self.keeps_files:
            return Column(self.name, "uint8", widths=(None,), widest=(None,))
        if self.size:
            return Column(self.name, "uint8", (*self.size, self.channels))
        return Column(self.name, "uint8", (self.channels,), widths=(None, None), widest=(None, None))

    def outputs(self, key: str, column: int) -> list[Output]:
        """A stored image without a `size` gets its height and width once all tasks have reported theirs."""
        if self.keeps_files:
            return [Output(key, "image", (column,), shape=(*(self.size or (0, 0)), self.channels))]
        return [Output(key, "padded", (column,))]

    def row_bytes(self, array: pa.Array, start: RowLocation, even: EvenLengths) -> int:
        if self.keeps_files and self.size:
            return 0
        size = self._size(array, start, even)
        return 0 if self.keeps_files else math.prod(size) * self.channels

    def read(self, array: pa.Array, start: RowLocation, even: EvenLengths) -> Ragged:
        images = self._images(array)
        height, width = size = self._size(array, start, even)
        if self.keeps_files:
            files = for_each_image(lambda index: self._checked_file(images[index], size), len(images))
            return Ragged(np.frombuffer(b"".join(files), np.uint8), (offsets_of(np.array(list(map(len, files)))),))
        pixels = decode_all(images, size, self.channels, resizes=self.size is not None)
        if self.size:
            return Ragged(pixels)
        offsets = height * np.arange(len(images) + 1), width * np.arange(len(images) * height + 1)
        return Ragged(pixels.reshape(-1, self.channels), offsets)

    def _size(self, array: pa.Array, start: RowLocation, even: EvenLengths) -> Size:
        """Return the size that was asked for, or else that of the first image, which `even` remembers."""
        if self.size:
            return self.size
        if not even:
            (first,) = self._images(array.slice(0, 1))
            (image,) = for_each_image(lambda _: load(first, self.channels), 1)
            even.update({0: (image.height, start), 1: (image.width, start)})
        return even[0][0], even[1][0]

    def _checked_file(self, encoded: Encoded, size: Size) -> memoryview:
        """Only decoding shows that a file is whole. A JPEG's smallest scale is enough for that, and is quicker."""
        image = load(encoded, self.channels, min_size=(1, 1) if self.size else None)
        if not self.size:
            check_size(image, size)
        return as_png(image) if isinstance(encoded, RawImage) else encoded

    def _images(self, array: pa.Array) -> Sequence[Encoded]:
        values = _lists.descended(array, self.descent)
        if values.null_count:
            raise ElementError(values.is_null().index(True).as_py(), "is null", "Filter such rows out.")
        offsets, data = _lists.bytes_of(values)
        files = files_of(Ragged(data, (offsets,)))
        if not self.is_raw:
            return files
        fields = [(*self.descent[:-1], SPARK_IMAGE.index(name)) for name in ("height", "width", "nChannels")]
        sizes = [_lists.descended(array, field).fill_null(-1).to_pylist() for field in fields]
        return list(map(RawImage._make, zip(*sizes, files, strict=True)))
