"""Build counted and given vocabularies. Each is a table of `value` (bytes) and `key`, in the order of the ids."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn, dictionary_encoded
from .._arrow.values import validity
from .._base.encoding import decoded
from .._base.errors import FeatureError
from .._exchange.packed import PackedRows
from ._categories import categories_of, categories_of_objects
from ._inputs import items_of
from ._kinds.base import Input
from ._kinds.vocabulary import Vocabulary
from ._text_rule import TextRule

SCHEMA = pa.schema({"value": pa.large_binary(), "key": pa.int64()})


def given_vocabulary(name: str, feature: Vocabulary, is_float32: bool, text_rule: TextRule | None) -> pa.Table:
    """Build the table for a feature's `values` or `file`, rounding and cleaning them as the column's values are."""
    values = _lines(name, Path(feature.file)) if feature.file is not None else feature.values or ()
    if not values:
        raise FeatureError(f"feature {name!r}: its vocabulary is empty. Give at least one value.")
    kept = list(values[: feature.max_size])
    if is_float32:
        kept = [float(np.float32(value)) if isinstance(value, float) else value for value in kept]
    if text_rule is not None and all(isinstance(value, str) for value in kept):
        kept = text_rule.apply(pa.array(kept, pa.large_string())).to_pylist()
    categories = categories_of_objects(kept)
    keys = categories.keys()
    seen = set()
    for index, key in enumerate(keys.to_pylist()):
        if key is None or key in seen:
            problem = "which is missing" if key is None else "for the second time"
            raise FeatureError(
                f"feature {name!r}: entry {index + 1} of its vocabulary is {values[index]!r}, {problem}. Remove it."
            )
        seen.add(key)
    return pa.table([categories.shown(), keys], SCHEMA)


def value_counts(input: Input, column: DictionaryColumn) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """Return the hash keys, the counts and the texts of the distinct values in a chunk."""
    if input.multi or input.part or column.codes is None:
        lengths, items = items_of(input, column.values)
        weights = None if column.codes is None else np.repeat(column.counts(), 1 if lengths is None else lengths)
        column = dictionary_encoded(items)
        counts = column.counts(weights)
    else:
        counts = column.counts()
    categories = categories_of(column.values)
    keys = categories.keys() if column.keys is None else column.keys
    present = validity(keys)
    used = counts > 0 if present is None else present & (counts > 0)
    return keys.filter(used).to_numpy().view(np.uint64), counts[used], categories.shown().filter(used)


def counted_vocabulary(kept: PackedRows) -> pa.Table:
    return pa.table([kept.tails, np.ascontiguousarray(kept.rows["key"]).view(np.int64)], SCHEMA)


def _lines(name: str, path: Path) -> list[str]:
    """Read a file with one value on each line. Blank lines, and spaces around a value, are ignored."""
    try:
        text = decoded(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise FeatureError(
            f"feature {name!r}: can't read {path}: {error}. Give a UTF-8 file, one value a line."
        ) from None
    return [value for line in text.replace("\r", "\n").split("\n") if (value := line.strip(" \t"))]
