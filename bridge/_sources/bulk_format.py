"""Decode the messages of the route `bulk` to Arrow batches that share their memory. java/Messages.java writes them.

A message has one node for the row, and one for each column, struct field, list item, map key and map value.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

HEADER_INTS = 5  # for each node: its length, its null count, and the sizes of its validity, offsets and data
PADDING = 16
LONG_DIGITS = 18  # Spark stores a decimal of up to this precision in a long.


def layout_of(type: pa.DataType) -> str:
    """Encode a type as the layout string that java/Column.java parses."""
    if pa.types.is_null(type):
        return "n"
    if pa.types.is_boolean(type):
        return "1"
    if pa.types.is_decimal(type):
        return "d" if type.precision <= LONG_DIGITS else "D"
    if pa.types.is_map(type):
        return f"m{layout_of(type.key_type)}{layout_of(type.item_type)}."
    if pa.types.is_list(type):
        return f"l{layout_of(type.value_type)}."
    if pa.types.is_struct(type):
        return f"s{''.join(layout_of(field.type) for field in type)}."
    return str(type.bit_width // 8) if pa.types.is_primitive(type) else "b"


class Decoder:
    def __init__(self, schema: pa.Schema) -> None:
        self._row_type = pa.struct(schema)
        self.layout = layout_of(self._row_type)
        self.nodes = len(self.layout.replace(".", ""))

    def decode(self, message: pa.Buffer) -> pa.RecordBatch:
        nodes = _nodes(message, self.nodes)
        next(nodes)  # The first node is the row itself.
        columns = [_array(field.type, nodes) for field in self._row_type]
        return pa.RecordBatch.from_arrays(columns, names=[""] * len(columns))


Node = tuple[int, int, list[pa.Buffer | None]]  # the length, the null count, and the three buffers


def _nodes(message: pa.Buffer, count: int) -> Iterator[Node]:
    header = np.frombuffer(message, np.int32, count * HEADER_INTS)
    position = _padded(header.nbytes)
    for length, nulls, *sizes in header.reshape(count, HEADER_INTS).tolist():
        buffers = []
        for size in sizes:
            buffers.append(message.slice(position, size) if size else None)
            position += _padded(size)
        yield length, nulls, buffers


def _padded(size: int) -> int:
    return size + -size % PADDING


def _array(type: pa.DataType, nodes: Iterator[Node]) -> pa.Array:
    """Build an array of `type` from the next node and those of its children."""
    length, nulls, (validity, offsets, data) = next(nodes)
    if pa.types.is_null(type):
        return pa.nulls(length)
    if pa.types.is_struct(type):
        fields = [_array(field.type, nodes) for field in type]
        return _struct([field.name for field in type], fields, length, validity)
    if pa.types.is_map(type):
        keys = _array(type.key_type, nodes)
        values = _array(type.item_type, nodes)
        actual = pa.map_(keys.type, values.type)
        entries = pa.StructArray.from_arrays([keys, values], fields=[actual.key_field, actual.item_field])
        return pa.Array.from_buffers(actual, length, [validity, offsets], nulls, children=[entries])
    if pa.types.is_list(type):
        items = _array(type.value_type, nodes)
        return pa.Array.from_buffers(pa.list_(items.type), length, [validity, offsets], nulls, children=[items])
    data = data or pa.py_buffer(b"")
    if offsets is not None:  # Offsets always have 32 bits, since a message is under 2 GiB.
        text = pa.types.is_string(type) or pa.types.is_large_string(type)
        return pa.Array.from_buffers(pa.string() if text else pa.binary(), length, [validity, offsets, data], nulls)
    if pa.types.is_boolean(type):
        data = pa.py_buffer(np.packbits(np.frombuffer(data, np.uint8), bitorder="little"))
    return pa.Array.from_buffers(type, length, [validity, data], nulls)


def _struct(names: list[str], fields: list[pa.Array], length: int, validity: pa.Buffer | None) -> pa.Array:
    type = pa.struct([(name, field.type) for name, field in zip(names, fields, strict=True)])
    return pa.Array.from_buffers(type, length, [validity], children=fields)
