"""The converter that every entry point uses. It turns Arrow batches into unpadded columns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa

from .._arrow import lists as _lists
from .._arrow.ragged import Part, Stacked, offsets_of, row_of
from .._arrow.vectors import dense_sizes
from .._base.errors import ConversionError, ElementError, RowLocation
from .._base.memory import GIB, fits_in_memory, is_wasteful
from .extract import LeafReader
from .layout import EvenLengths
from .leaf import Leaf
from .plan import Decoder, Plan

T = TypeVar("T")

PIECE_BYTES = 32 << 20  # Larger batches are converted in slices, which bounds the scratch memory.


class Converter:
    """Converts consecutive batches, counting rows and remembering the length of lists that must all be equally long.

    `keeps_all` says that the caller stores every row. Sparse vectors that would be mostly zeros are then refused.
    """

    def __init__(self, plan: Plan, *, keeps_all: bool, partition: int | None = None) -> None:
        self._plan = plan
        self._keeps_all = keeps_all
        self._partition = partition
        self._dense = [leaf for group in plan.groups for leaf in group.leaves if leaf.kind in ("vector", "matrix")]
        self._dense_bytes: Counter[str] = Counter()
        self._stored_bytes: Counter[str] = Counter()
        self.even: dict[int, EvenLengths] = defaultdict(dict)  # By index of the layout's column.
        self.rows = 0

    def convert(self, batches: Iterable[pa.RecordBatch]) -> Iterator[list[Part]]:
        """Yield pieces of at least one row, each with a `Part` for every column of the layout. Parts may be views."""
        for batch in batches:
            if not batch.num_rows:
                continue
            size = batch.get_total_buffer_size()
            if size > PIECE_BYTES:  # The buffers may belong to a larger batch. `nbytes` is exact, but slower.
                size = batch.nbytes
            size += sum(self._dense_bytes_of(leaf, batch) for leaf in self._dense)
            for group in self._plan.groups:
                if decoder := group.decoder:
                    size += batch.num_rows * self._call(decoder, decoder.row_bytes, group.column, batch)
            step = max(1, batch.num_rows * PIECE_BYTES // max(size, PIECE_BYTES))
            for start in range(0, batch.num_rows, step):
                yield self._piece(batch.slice(start, step))

    def _piece(self, batch: pa.RecordBatch) -> list[Part]:
        start = RowLocation(self.rows, self._partition)
        arrays = batch.columns
        piece: list[Part] = []
        for group in self._plan.groups:
            if decoder := group.decoder:
                piece.append(self._call(decoder, decoder.read, group.column, batch))
                continue
            even = self.even[group.column]
            leaf_parts = [LeafReader(leaf, start, even).run(arrays[leaf.input]) for leaf in group.leaves]
            if group.stacked:
                piece += [Stacked(tuple(part.values for part in parts)) for parts in zip(*leaf_parts, strict=True)]
            else:
                piece += leaf_parts[0]
        self.rows += batch.num_rows
        return piece

    def _call(self, decoder: Decoder, method: Callable[..., T], column: int, batch: pa.RecordBatch) -> T:
        """Call a decoder's method on its input, and give its errors the column and the row."""
        start = RowLocation(self.rows, self._partition)
        try:
            return method(batch.column(decoder.input), start, self.even[column])
        except ElementError as error:
            raise error.at(decoder.name, start._replace(row=start.row + error.index)) from None

    def _dense_bytes_of(self, leaf: Leaf, batch: pa.RecordBatch) -> int:
        """Compute the bytes that this batch's vectors will take when dense, and refuse them if that is too much."""
        array = batch.column(leaf.input)
        offsets = []
        for step in leaf.descent:
            if step is None:
                lengths, array = _lists.unnested(_lists.decoded(array))
                offsets.append(offsets_of(lengths))
            else:
                array = _lists.child(_lists.decoded(array), step)
        sizes = dense_sizes(_lists.decoded(array))
        size = 8 * int(sizes.sum())
        self._dense_bytes[leaf.name] += size
        self._stored_bytes[leaf.name] += array.nbytes
        total = self._dense_bytes[leaf.name]
        size_is_inferred = leaf.levels[-1].size is None
        wasteful = self._keeps_all and size_is_inferred and is_wasteful(total, self._stored_bytes[leaf.name])
        if size and (wasteful or not fits_in_memory(8 * int(sizes.max()))):
            location = RowLocation(self.rows + row_of(int(sizes.argmax()), offsets), self._partition)
            raise ConversionError(
                f"column {leaf.name!r} has a sparse {leaf.kind} of {sizes.max():,} values at {location}. Made dense, "
                f"the first {self.rows + batch.num_rows:,} rows alone would take {total / GIB:,.1f} GiB.\n"
                "Keep vectors sparse with Tensor(ragged=True), use stream, or insist with Tensor(shape=...)."
            )
        return size
