"""Convert a multiclass label's values to and from canonical text, which identifies a class as it does a category."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._arrow.categories import categories_of


def class_texts(values: pa.Array) -> list[str]:
    """Return the canonical text of each value, which is "" for a missing one."""
    cells = categories_of(values).shown().fill_null(b"").to_pylist()
    return [cell.decode(errors="backslashreplace") for cell in cells]


def class_type(type: pa.DataType) -> str | None:
    """Return the name of the Arrow type in which labels of this type are predicted, or None for text."""
    is_time = pa.types.is_date(type) or pa.types.is_timestamp(type)
    is_number = pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type)
    return str(type) if is_time or is_number or pa.types.is_boolean(type) else None


def class_values(texts: Sequence[str], type: str | None) -> pa.Array:
    """Convert canonical texts back to values of `type`, which is a result of `class_type`."""
    values = pa.array(texts, pa.string())
    if type is None:
        return values
    if decimal := re.fullmatch(r"decimal128\((\d+), (\d+)\)", type):
        return values.cast(pa.decimal128(int(decimal[1]), int(decimal[2])))
    return values.cast(pa.timestamp("us", "UTC") if "tz=" in type else pa.type_for_alias(type))


def in_rising_order(texts: Iterable[str], type: str | None) -> list[str]:
    """Sort canonical texts by the values that they stand for."""
    texts = list(texts)
    return [texts[index] for index in pc.sort_indices(class_values(texts, type)).to_pylist()]
