"""Read one leaf of one Arrow batch, level by level, into unpadded arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import lists as _lists
from .._arrow import vectors as _vectors
from .._arrow.ragged import Ragged, offsets_of, row_of
from .._arrow.values import IN_MONTHS, count_true, filled, read_values, validity
from .._base.errors import ConversionError, ElementError, RowLocation
from .layout import EvenLengths
from .leaf import Leaf, Level
from .pixels import SIGNATURES
from .plan import count_offset_levels

PAD_OR_RAGGED = "with Tensor(pad=0), or keep them ragged with Tensor(ragged=True)."

DECODE_FIRST = "Decode it with Image(size=...) in place of Tensor, or leave shape out to get the files' bytes."


class LeafReader:
    """Reads one leaf of one batch, and collects the offsets and masks of the levels that it descends through."""

    def __init__(self, leaf: Leaf, start: RowLocation, even: EvenLengths) -> None:
        self._leaf = leaf
        self._start = start
        self._even = even
        self._offsets: list[np.ndarray] = []
        self._companions: list[Ragged] = []

    def run(self, array: pa.Array) -> list[Ragged]:
        """Return the leaf's values, then its masks, then a sparse vector's indices and sizes."""
        try:
            for step in self._leaf.descent:
                array = _lists.decoded(array)
                if step is None:
                    self._record_mask(array)
                    array = self._enter_lists(array, null_allowed=False)
                else:
                    array = _lists.child(array, step)
            array = _lists.decoded(array)
            self._record_mask(array)
            values = self._values(array if self._leaf.kind == "value" else self._enter_value(array))
        except ElementError as error:
            raise error.at(self._leaf.name, self._location(error.index)) from None
        levels = self._leaf.levels
        main = _fold_fixed_levels(Ragged(values, tuple(self._offsets)), levels, self._leaf.null_fill)
        return [
            main,
            *(_fold_fixed_levels(companion, levels[: len(companion.offsets)], False) for companion in self._companions),
        ]

    def _location(self, index: int) -> RowLocation:
        return RowLocation(self._start.row + row_of(index, self._offsets), self._start.partition)

    def _record_mask(self, array: pa.Array) -> None:
        """Record the array's validity if the leaf has a mask at the current depth."""
        if len(self._offsets) < self._leaf.masks:
            valid = validity(array)
            self._companions.append(Ragged(np.ones(len(array), bool) if valid is None else valid, tuple(self._offsets)))

    def _check_nulls(self, array: pa.Array, example: str) -> None:
        if array.null_count and self._leaf.fill is None and len(self._offsets) >= self._leaf.masks:
            inside = bool(self._offsets)
            raise ElementError(
                array.is_null().index(True).as_py(),
                "has a null inside a list" if inside else "is null",
                f"Replace nulls with Tensor(fill={example}), "
                f"or mark them with Tensor(mask={'all' if inside else True!r}).",
            )

    def _enter_value(self, array: pa.Array) -> pa.Array:
        """Descend through the levels inside strings, vectors or matrices, and return their flat items."""
        leaf = self._leaf
        if leaf.kind in ("bytes", "text"):
            self._check_nulls(array, "''")
            if array.null_count and leaf.fill:
                array = array.cast(pa.large_binary()).fill_null(leaf.fill)
            if leaf.kind == "text":
                _lists.check_text(array)
            elif leaf.levels[-1].size is not None and (leaf.last_axis_shape or leaf.levels[-1].allows_null):
                _refuse_image_files(array, leaf.levels[-1].size * leaf.stored.itemsize)
            return self._enter_lists(_lists.bytes_as_lists(array, leaf.stored))
        if leaf.levels[-1].allows_null:
            self._check_nulls(array, "0")
        if leaf.kind == "vector":
            return self._enter_lists(_vectors.dense_vectors(array))
        if leaf.kind == "matrix":
            return self._enter_lists(self._enter_lists(_vectors.dense_matrices(array)))
        stored, indices, sizes = _vectors.sparse_vectors(array)
        values = self._enter_lists(stored)
        self._companions += [
            Ragged(indices, tuple(self._offsets)),
            Ragged(sizes.astype(np.int32), tuple(self._offsets[:-1])),
        ]
        return values

    def _enter_lists(self, lists: pa.Array, null_allowed: bool = True) -> pa.Array:
        """Descend one level: truncate the lists, check their lengths, record their offsets and return their items."""
        level = self._leaf.levels[len(self._offsets)]
        valid = validity(lists)
        if valid is not None and level.mode == "even" and not null_allowed:
            raise ElementError(valid.argmin(), "has a null list", f"Make null lists empty {PAD_OR_RAGGED}")
        starts, lengths = _lists.spans(lists, valid)
        if level.size is not None:
            if self._leaf.truncate and not (self._leaf.kind == "bytes" and level.allows_null):
                kept_lengths = np.minimum(lengths, level.size)
                if self._leaf.truncate == "start":
                    starts = starts + lengths - kept_lengths
                lengths = kept_lengths
            self._check_size(level, lengths, valid)
        elif level.mode == "even":
            self._check_even(lengths, valid)
        self._offsets.append(offsets_of(lengths))
        return _lists.items(lists, starts, lengths)

    def _check_size(self, level: Level, lengths: np.ndarray, valid: np.ndarray | None) -> None:
        wrong = lengths != level.size if level.mode == "even" else lengths > level.size
        if (index := _first_true(wrong, valid)) is not None:
            problem = f"has {lengths[index]:,} values where its shape has room for {level.size:,},"
            if self._leaf.kind == "bytes" and level.allows_null and (self._leaf.last_axis_shape or self._offsets):
                raise ElementError(
                    index, problem, "Correct the shape or, if the bytes are compressed, decode them first."
                )
            fix = "truncate='start' or 'end' to cut it" if lengths[index] > level.size else "pad=0 to fill it up"
            raise ElementError(index, problem, f"Correct the shape, or add {fix}.")

    def _check_even(self, lengths: np.ndarray, valid: np.ndarray | None) -> None:
        """Check that every non-null list is as long as the first one seen at this depth, in any batch."""
        depth = len(self._offsets)
        if depth not in self._even:
            if (first := _first_true(np.ones(len(lengths), bool), valid)) is None:
                return
            self._even[depth] = int(lengths[first]), self._location(first)
        if (index := _first_true(lengths != self._even[depth][0], valid)) is not None:
            raise uneven_lengths_error(self._leaf.name, self._even[depth], (int(lengths[index]), self._location(index)))

    def _values(self, array: pa.Array) -> np.ndarray:
        leaf = self._leaf
        valid = validity(array)
        self._check_nulls(array, "False" if leaf.dtype.kind == "b" else "0")
        if leaf.dtype == IN_MONTHS:  # they arrive as integers
            values = read_values(array, valid, np.dtype(np.int64), False, leaf.cast_fix).view(IN_MONTHS)
        else:
            values = read_values(array, valid, leaf.dtype, leaf.rounds, leaf.cast_fix)
        return values if valid is None or leaf.fill is None else filled(values, valid, leaf.fill)


def _refuse_image_files(values: pa.Array, size: int) -> None:
    """Raise `ElementError` for an image file among values of `size` raw bytes. If padded, it would pass for pixels."""
    values = values.cast(pa.large_binary())
    has_other_size = pc.not_equal(pc.binary_length(values), size)
    if not count_true(has_other_size):
        return
    for format, signature in SIGNATURES.items():
        is_image = pc.and_(has_other_size, pc.match_substring_regex(values, signature))
        if count_true(is_image):
            raise ElementError(
                is_image.index(True).as_py(), f"holds a {format} file, and not its pixels,", DECODE_FIRST
            )


def uneven_lengths_error(name: str, one: tuple[int, RowLocation], other: tuple[int, RowLocation]) -> ConversionError:
    """Build the error for two lists of different lengths, each given as (length, place)."""
    return ConversionError(
        f"column {name!r} has lists of different lengths: {one[0]} at {one[1]}, {other[0]} at {other[1]}.\n"
        f"Pad them {PAD_OR_RAGGED}"
    )


def _first_true(flags: np.ndarray, valid: np.ndarray | None) -> int | None:
    """Return the first index where both `flags` and `valid` are true, or None."""
    flags = flags if valid is None else flags & valid
    return int(flags.argmax()) if flags.any() else None


def _fold_fixed_levels(ragged: Ragged, levels: Sequence[Level], pad: object) -> Ragged:
    """Turn the innermost levels of fixed size into axes of the values, so that they need no offsets."""
    count = count_offset_levels(levels)
    if count == len(levels):
        return ragged
    inner = Ragged(ragged.values, ragged.offsets[count:])
    return Ragged(inner.padded([level.size or 0 for level in levels[count:]], pad), ragged.offsets[:count])
