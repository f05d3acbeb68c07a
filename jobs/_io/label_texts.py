"""Convert a binary label's values to the normalized texts that identify its classes, and count labels by text."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import DictionaryColumn
from tensorspan.bridge._arrow.lists import is_string

MOST_LABELS = 1000
WHOLE_NUMBER = r"(?a)^\+?(-?\d+)([.,]0*)?$"
MISSING = ""

LabelCounts = dict[str, int] | None  # None if there are more than `MOST_LABELS`


def plain_label(text: str) -> str:
    """Normalize a label's text: trim it, put it in lower case, and turn 1.0, 1,0 and +1 into 1."""
    text = text.strip(" ").lower()
    return MISSING if text == "nan" else re.sub(WHOLE_NUMBER, r"\1", text)


def is_readable(type: pa.DataType) -> bool:
    """Return whether `label_texts` reads this type directly. Spark first casts a label of any other type to text."""
    return bool(is_string(type) or pa.types.is_boolean(type) or pa.types.is_integer(type) or pa.types.is_floating(type))


def label_texts(values: pa.Array) -> list[str]:
    if pa.types.is_floating(values.type):
        texts = map(_as_spark_writes, values.to_numpy(zero_copy_only=False))
        return list(map(plain_label, texts))
    cells = values.cast(pa.large_string()).cast(pa.large_binary()).fill_null(b"").to_pylist()
    return [plain_label(cell.decode(errors="replace")) for cell in cells]


def count_labels(column: DictionaryColumn, texts_of: Callable[[pa.Array], list[str]]) -> LabelCounts:
    """Count a column's rows by the text of their label, or return None if there are too many labels."""
    if len(column.values) > 2 * MOST_LABELS:  # The margin allows for values that share a text.
        return None
    pairs = zip(texts_of(column.values), column.counts().tolist(), strict=True)
    return merge_label_counts({text: count} for text, count in pairs)


def merge_label_counts(parts: Iterable[LabelCounts]) -> LabelCounts:
    """Add up label counts, with the most frequent label first. Return None if there are too many labels."""
    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part)
        if part is None or len(counts) - (MISSING in counts) > MOST_LABELS:
            return None
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _as_spark_writes(number: np.floating) -> str:
    """Format a float as Spark's cast to string does, since stored runs have their classes in that spelling."""
    if math.isinf(number):
        return "-infinity" if number < 0 else "infinity"
    if number == 0 or math.isnan(number) or 1e-3 <= abs(number) < 1e7:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="0", exp_digits=1).replace("+", "")
