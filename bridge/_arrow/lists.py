"""Read any of Arrow's list-like arrays as list lengths and flat items, and build such arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._base.errors import ElementError
from .ragged import concatenated_ranges, offsets_of
from .values import first_failure, validity
from .views import BINARY_VIEW, LARGE_LIST_VIEW, LIST_VIEWS, STRING_VIEW


def decoded(array: pa.Array) -> pa.Array:
    """Remove any dictionary encoding, run-end encoding or extension type from the array."""
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            values = array.dictionary
            array = (values.cast(pa.large_binary()) if is_bytes(values.type) else values).take(array.indices)
        elif isinstance(array, pa.RunEndEncodedArray):
            array = pc.run_end_decode(array)
        else:
            return array


def is_string(type: pa.DataType) -> bool:
    return type in (pa.string(), pa.large_string()) or type.id == STRING_VIEW


def is_bytes(type: pa.DataType) -> bool:
    is_binary = type in (pa.binary(), pa.large_binary()) or type.id == BINARY_VIEW
    return is_string(type) or is_binary or pa.types.is_fixed_size_binary(type)


def child(struct: pa.Array, index: int) -> pa.Array:
    """Return a field of a struct array, with nulls wherever the struct itself is null."""
    return pc.struct_field(struct, [index]) if struct.null_count else struct.field(index)


def descended(array: pa.Array, fields: Sequence[int | None]) -> pa.Array:
    """Follow a path of struct fields, and return the array at its end without any encoding."""
    for index in fields:
        assert index is not None
        array = child(decoded(array), index)
    return decoded(array)


def spans(lists: pa.Array, valid: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each list's start in `lists.values`, and its length. A list that isn't `valid` has length 0."""
    if pa.types.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        starts = (lists.offset + np.arange(len(lists))) * size
        lengths = np.full(len(lists), size)
    elif not len(lists):
        starts = lengths = np.zeros(0, np.int64)
    else:
        is_large = pa.types.is_large_list(lists.type) or lists.type.id == LARGE_LIST_VIEW
        buffers = lists.buffers()
        index = np.dtype(np.int64 if is_large else np.int32)

        def numbers(buffer: pa.Buffer, count: int) -> np.ndarray:
            return np.frombuffer(buffer, index, count, lists.offset * index.itemsize).astype(np.int64)

        if lists.type.id in LIST_VIEWS:
            starts = numbers(buffers[1], len(lists))
            lengths = numbers(buffers[2], len(lists))
        else:
            offsets = numbers(buffers[1], len(lists) + 1)
            starts = offsets[:-1]
            lengths = np.diff(offsets)
    return starts, lengths if valid is None else lengths * valid


def items(lists: pa.Array, starts: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Concatenate the items of the given spans. If the spans are contiguous, the result is a zero-copy slice."""
    if len(starts) and lists.type.id not in LIST_VIEWS:  # Only the spans of views can overlap or be out of order.
        first = int(starts[0])
        total = int(lengths.sum())
        if starts[-1] + lengths[-1] - first == total:
            return lists.values.slice(first, total)
    is_nonempty = lengths > 0
    if not is_nonempty.all():
        starts = starts[is_nonempty]
        lengths = lengths[is_nonempty]
    if not len(starts):
        return lists.values.slice(0, 0)
    if (starts[1:] == starts[:-1] + lengths[:-1]).all():
        return lists.values.slice(int(starts[0]), int(lengths.sum()))
    if not hasattr(pa, "LargeListViewArray"):  # before pyarrow 16
        return lists.values.take(concatenated_ranges(starts, lengths))
    return pa.LargeListViewArray.from_arrays(starts, lengths, lists.values).flatten()


def unnested(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return each list's length, and the items of all lists as one flat array. A null list counts as empty."""
    starts, lengths = spans(lists, validity(lists))
    return lengths, items(lists, starts, lengths)


def nested(values: pa.Array, lengths: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """Group flat `values` into large lists of the given lengths, which are null where `valid` is false."""
    mask = None if valid is None else pa.array(~valid)
    return pa.LargeListArray.from_arrays(pa.array(offsets_of(lengths)), values, mask=mask)


def bytes_of(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 offsets, starting at 0, and a view of the bytes of a string or binary array."""
    if not len(texts):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    texts = texts.cast(pa.large_binary())
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return edges - edges[0], np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]


def binary_of(offsets: np.ndarray, data: np.ndarray) -> pa.Array:
    """Build a large binary array, without copying, from int64 byte offsets into `data` of any dtype."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def check_text(array: pa.Array) -> None:
    """Raise `ElementError` at the first value that isn't UTF-8. Spark allows any bytes in a string."""

    def validate(part: pa.Array) -> None:
        part.cast(pa.large_binary()).cast(pa.large_string())

    try:
        validate(array)
    except pa.ArrowInvalid:
        fix = "Leave dtype='str' out to get the bytes, or decode them from their own encoding first."
        raise ElementError(first_failure(array, validate), "is not UTF-8", fix) from None


def bytes_as_lists(array: pa.Array, dtype: np.dtype) -> pa.Array:
    """Reinterpret each string or binary value as a list of little-endian `dtype` numbers."""
    array = array.cast(pa.large_binary())
    buffers = array.buffers()
    valid = validity(array)
    data = pa.array(np.frombuffer(buffers[2] or b"", np.uint8))
    lists = pa.Array.from_buffers(pa.large_list(pa.uint8()), len(array), buffers[:2], -1, array.offset, [data])
    if dtype.itemsize == 1 and dtype.kind != "i":
        return lists
    lengths, data = unnested(lists)
    if (remainders := lengths % dtype.itemsize).any():
        index = int((remainders > 0).argmax())
        problem = f"has {lengths[index]} bytes, which is not a whole number of {dtype} values,"
        raise ElementError(index, problem, "Correct the dtype, or filter such rows out.")
    values = np.require(data.to_numpy().view(dtype.newbyteorder("<")), dtype, "A")
    return nested(pa.array(values), lengths // dtype.itemsize, valid)
