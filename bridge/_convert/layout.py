"""Describe unpadded columns, and assemble them into the dict of arrays that a user gets."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow.ragged import Part, Ragged, row_of
from .._base.errors import ConversionError, ElementError, RowLocation
from .._base.memory import GIB, WASTE_BYTES, WASTE_FACTOR, fits_in_memory
from .keys import CompanionKey, column_key
from .pixels import decode_all

Arrays = dict[str, np.ndarray]


class Extent(NamedTuple):
    """The length of a level's longest list, and the first row that has such a list."""

    length: int
    row: int


class Outlier(NamedTuple):
    length: int
    row: int
    column: str


LARGE_ROW_BYTES = 8 << 10

Extents = dict[tuple[int, int], Extent]  # By (column index, level).

# For each level of a column, the length that all its lists must have, and the row that set it.
EvenLengths = dict[int, tuple[int, RowLocation]]


@dataclass(frozen=True)
class Column:
    """The description of a `Ragged` whose values have `dtype` and the shape `(m, *inner)`.

    `widths` has the padded width of each level of offsets. A width is None until it is measured from the data, and
    `widest` then has the row that set it. `follows` is the index of the column whose widths this one takes, as a mask
    does. `pad` is the padding value's bytes. With `text`, the last level is a string's UTF-8 bytes.
    """

    name: str
    dtype: str
    inner: tuple[int, ...] = ()
    widths: tuple[int | None, ...] = ()
    widest: tuple[int | None, ...] = ()
    pad: bytes = b""
    text: bool = False
    follows: int | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        """The widths that become axes of the padded array, which are all but that of a string's bytes."""
        return tuple(width or 0 for width in self.widths[: len(self.widths) - self.text])

    @property
    def longest_list(self) -> Extent | None:
        """The longest of the lists that set an axis's width, or None if no width came from the data."""
        measured = [Extent(width, row) for width, row in zip(self.axes, self.widest, strict=False) if row is not None]
        return max(measured, default=None)

    @property
    def pad_value(self) -> Any:
        if self.text:
            return self.pad.decode()
        return np.frombuffer(self.pad, self.dtype)[0] if self.pad else np.zeros((), self.dtype)

    def no_rows(self) -> Ragged:
        return Ragged(np.empty((0, *self.inner), self.dtype), tuple(np.zeros(1, np.int64) for _ in self.widths))


class _Padding(NamedTuple):
    column: Column
    shape: tuple[int, ...]
    padded_bytes: int
    data_bytes: int


@dataclass(frozen=True)
class Output:
    """How one key of the result is made.

    `shape`, if given, replaces a padded, flat or joined array's last axis. An image is decoded from the bytes of its
    file, to the `shape` of height, width and channels.
    """

    name: str
    kind: Literal["padded", "joined", "flat", "lengths", "offsets", "image"]
    columns: tuple[int, ...]
    level: int = 0
    shape: tuple[int, ...] | None = None

    @property
    def by_row(self) -> bool:
        """Whether the array's first axis is the rows."""
        return self.kind not in ("flat", "offsets")


@dataclass(frozen=True)
class Layout:
    """The unpadded columns of a conversion, and the outputs that are made from them."""

    columns: tuple[Column, ...]
    outputs: tuple[Output, ...]

    @property
    def ragged_outputs(self) -> list[Output]:
        return [output for output in self.outputs if not output.by_row]

    def no_rows(self) -> list[Ragged]:
        return [column.no_rows() for column in self.columns]

    def measure(self, data: Sequence[Part], first_row: int = 0) -> Extents:
        """Find the longest list of each level whose width is not yet known."""
        extents = {}
        for index, column in enumerate(self.columns):
            for level, width in enumerate(column.widths):
                offsets = data[index].offsets
                if width is None and column.follows is None and len(offsets[level]) > 1:
                    lengths = np.diff(offsets[level])
                    item = int(lengths.argmax())
                    extents[index, level] = Extent(int(lengths[item]), first_row + row_of(item, offsets[:level]))
        return extents

    def settled(self, extents: Mapping[tuple[int, int], Extent]) -> Layout:
        """Return this layout with every unknown width taken from `extents`, or 0 if it isn't there."""
        columns = list(self.columns)
        for index, column in enumerate(columns):
            if None in column.widths:
                owner = index if column.follows is None else column.follows
                level_extents = [
                    extents.get((owner, level), (0, None)) if width is None else (width, None)
                    for level, width in enumerate(column.widths)
                ]
                widths, widest = zip(*level_extents, strict=True)
                columns[index] = replace(column, widths=widths, widest=widest)
        return Layout(tuple(columns), self.outputs)

    def assemble(self, data: Sequence[Ragged], keys: Collection[str] | None = None) -> Arrays:
        """Build all outputs, or only those of `keys`."""
        if keys is not None:
            return Layout(self.columns, tuple(output for output in self.outputs if output.name in keys)).assemble(data)
        self.check_size(data)
        return {key: self.build(output, data) for key, output in self.keyed_outputs().items()}

    def keyed_outputs(self) -> dict[str, Output]:
        """Return the outputs by result key. A key's class tells a column from a companion such as a mask."""
        keyed = {}
        for output in self.outputs:
            if output.kind in ("lengths", "offsets"):
                keyed[output.name] = output
            elif self.columns[output.columns[0]].follows is not None:
                keyed[CompanionKey(output.name)] = output
            else:
                keyed[column_key(output.name)] = output
        return keyed

    def build(self, output: Output, data: Sequence[Ragged] | Mapping[int, Ragged]) -> np.ndarray:
        """Build one array of the result. `data` has the decoded columns, by their index."""
        column = self.columns[output.columns[0]]
        ragged = data[output.columns[0]]
        if output.kind == "offsets":
            return ragged.offsets[output.level]
        if output.kind == "lengths":
            return ragged.lengths(output.level).padded(column.axes[: output.level], 0)
        if output.kind == "image":
            return _decoded_images(column, output, ragged)
        if output.kind == "flat":
            array = (_decoded(ragged) if column.text else ragged).values
        elif output.kind == "padded":
            array = _padded(column, ragged)
        else:
            parts = [_padded(self.columns[index], data[index]) for index in output.columns]
            parts = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
            array = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return array if output.shape is None else array.reshape(*array.shape[:-1], *output.shape)

    def check_shapes(self) -> None:
        """Refuse a shape whose size differs from that of its joined columns. The widths must be known by now."""
        for output in self.outputs:
            if output.kind == "joined" and output.shape is not None:
                size = sum(math.prod((*self.columns[i].axes, *self.columns[i].inner)) for i in output.columns)
                if size != math.prod(output.shape):
                    raise ConversionError(
                        f"the columns of {output.name!r} have {size} values a row, "
                        f"and shape={output.shape} needs {math.prod(output.shape)}. Correct the shape."
                    )

    def check_size(self, data: Sequence[Ragged]) -> None:
        """Refuse padding that is mostly waste, or that memory can't hold, before any of it is allocated."""
        if data[0].rows:
            self.check_shapes()
        total = 0
        wasteful = []  # Waste is judged for each column, so that a large dense one can't hide that of the others.
        for padding in self._paddings(data):
            total += max(padding.padded_bytes - padding.data_bytes, 0)
            if not fits_in_memory(total):
                raise _too_large([padding])
            if padding.column.longest_list and padding.padded_bytes > WASTE_FACTOR * padding.data_bytes:
                wasteful.append(padding)
        if sum(padding.padded_bytes for padding in wasteful) > WASTE_BYTES:
            raise _too_large(wasteful)

    def _paddings(self, data: Sequence[Ragged]) -> Iterator[_Padding]:
        """Yield the shape and the size that each column of lists will have once it is padded."""
        for output in self.outputs:
            if output.kind not in ("padded", "joined"):
                continue
            for index in output.columns:
                column = self.columns[index]
                if column.axes:
                    shape = (data[index].rows, *column.axes, *column.inner)
                    item_bytes = 8 if column.text else data[index].values.itemsize  # Text is an array of pointers.
                    yield _Padding(column, shape, math.prod(shape) * item_bytes, data[index].nbytes)

    def outlier(self, stored_row_bytes: float) -> Outlier | None:
        """Return the longest list if padding to the longest lists makes each row large and mostly padding."""
        padded = [self.columns[output.columns[0]] for output in self.outputs if output.kind == "padded"]
        row_bytes = 0
        outliers = []
        for column in padded:
            if column.longest_list:
                row_bytes += math.prod((*column.axes, *column.inner)) * np.dtype(column.dtype).itemsize
                outliers.append(Outlier(*column.longest_list, column.name))
        is_waste = row_bytes > max(LARGE_ROW_BYTES, WASTE_FACTOR * stored_row_bytes)
        return max(outliers, key=lambda outlier: outlier.length) if is_waste else None


def pad_rows(arrays: Arrays, rows: int, size: int, ragged_outputs: Sequence[Output]) -> Arrays:
    """Pad a batch of `rows` rows to `size` with empty rows of zeros, and add the mask `_valid`."""
    if "_valid" in arrays:
        raise ConversionError("last='pad' adds the key '_valid', which a column has too. Rename that column.")
    padded = arrays | {"_valid": np.arange(size) < rows}
    if rows >= size:
        return padded
    ragged = {output.name: output for output in ragged_outputs}
    for key, array in arrays.items():
        if key not in ragged:
            filler = np.zeros((size - rows, *array.shape[1:]), array.dtype)
            if array.dtype.hasobject:
                filler[...] = ""
            padded[key] = np.concatenate([array, filler])
        elif ragged[key].kind == "offsets" and ragged[key].level == 0:
            padded[key] = np.pad(array, (0, size - rows), "edge")
    return padded


def merge_extents(extents: Extents, later: Extents) -> None:
    """Update `extents` in place with those of later rows. On a tie, the earlier row stays."""
    for key, extent in later.items():
        if key not in extents or extent.length > extents[key].length:
            extents[key] = extent


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_batching(batch_size: int, last: str) -> None:
    check_count("batch_size", batch_size)
    if last not in ("keep", "drop", "pad"):
        raise ValueError(f"last is 'keep', 'drop' or 'pad', not {last!r}.")


def files_of(ragged: Ragged) -> list[memoryview]:
    """Return a view of each row's bytes."""
    data = ragged.values.data
    return [data[start:stop] for start, stop in pairwise(ragged.offsets[0].tolist())]


def _decoded_images(column: Column, output: Output, files: Ragged) -> np.ndarray:
    assert output.shape is not None
    height, width, channels = output.shape
    size = files.rows * height * width * channels
    if not fits_in_memory(size):
        raise ConversionError(
            f"{files.rows:,} images of {output.name!r} would take {size / GIB:,.1f} GiB. Read them in smaller batches."
        )
    try:
        return decode_all(files_of(files), (height, width), channels)
    except ElementError as error:
        raise ConversionError(
            f"column {column.name!r} {error.problem}. It decoded when it was stored, so upgrade Pillow here."
        ) from None


def _padded(column: Column, ragged: Ragged) -> np.ndarray:
    if not column.widths:
        return ragged.values
    return (_decoded(ragged) if column.text else ragged).padded(column.axes, column.pad_value)


def _decoded(ragged: Ragged) -> Ragged:
    """Turn the innermost level, of UTF-8 bytes, into Python strings."""
    *outer, last = ragged.offsets
    buffers = [None, pa.py_buffer(last), pa.py_buffer(ragged.values)]
    strings = pa.Array.from_buffers(pa.large_string(), len(last) - 1, buffers)
    return Ragged(strings.to_numpy(zero_copy_only=False), tuple(outer))


def _too_large(paddings: Sequence[_Padding]) -> ConversionError:
    """Build the error for columns whose padding is too large. It names the largest of them."""
    column, shape, _, _ = max(paddings, key=lambda padding: padding.padded_bytes)
    padded_gib = sum(padding.padded_bytes for padding in paddings) / GIB
    data_gib = sum(padding.data_bytes for padding in paddings) / GIB
    cause = ""
    if longest := column.longest_list:
        cause = f", because row {longest.row} has a length of {longest.length:,}"
    if len(paddings) > 1:
        cause += f", and {len(paddings) - 1} more column(s) likewise"
    return ConversionError(
        f"column {column.name!r} would be padded to {shape}{cause}: {padded_gib:,.1f} GiB for {data_gib:,.3f} GiB of "
        "data.\nKeep it unpadded with Tensor(ragged=True), or cut it with "
        "Tensor(shape=(length,), pad=0, truncate='end')."
    )
