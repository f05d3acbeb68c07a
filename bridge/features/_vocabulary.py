"""Build counted and given vocabularies. Each is a table of `value` (bytes) and `key`, in the order of the ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from .._arrow.categories import categories_of, categories_of_objects
from .._arrow.dictionary import DictionaryColumn, dictionary_encoded
from .._arrow.values import validity
from .._base.encoding import decoded
from .._base.errors import FeatureError
from ._counting import CountedItems, KeepRule
from ._inputs import items_of
from ._kinds.base import Input
from ._kinds.vocabulary import Vocabulary
from ._text_rule import TextRule

SCHEMA = pa.schema({"value": pa.large_binary(), "key": pa.int64()})


@dataclass(frozen=True)
class CountedVocabulary:
    """The statistic that counts the values of some inputs together, and gives the table of those that are kept."""

    inputs: Sequence[Input]
    min_count: int
    max_size: int | None

    @property
    def keep_rules(self) -> list[KeepRule]:
        return [KeepRule(self.min_count, self.max_size)]

    def count(self, chunk: Mapping[str, DictionaryColumn]) -> list[CountedItems]:
        keys, counts, texts = zip(*(_value_counts(input, chunk[input.column]) for input in self.inputs), strict=True)
        return [CountedItems(np.concatenate(keys), np.concatenate(counts), pa.concat_arrays(texts))]

    def result(self, kept: Sequence[CountedItems]) -> pa.Table:
        (items,) = kept
        return pa.table([items.values, items.keys.view(np.int64)], SCHEMA)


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


def _value_counts(input: Input, column: DictionaryColumn) -> CountedItems:
    """Return the hash keys, the counts and the texts of the distinct values in a chunk."""
    if input.multi or input.part or column.codes is None:
        lengths, items = items_of(input, column.values)
        weights = None
        if column.codes is not None:
            weights = column.counts() if lengths is None else np.repeat(column.counts(), lengths)
        column = dictionary_encoded(items)
        counts = column.counts(weights)
    else:
        counts = column.counts()
    categories = categories_of(column.values)
    keys = categories.keys() if column.keys is None else column.keys
    present = validity(keys)
    used = counts > 0 if present is None else present & (counts > 0)
    return CountedItems(
        keys.filter(pa.array(used)).to_numpy().view(np.uint64), counts[used], categories.shown().filter(pa.array(used))
    )


def _lines(name: str, path: Path) -> list[str]:
    """Read a file with one value on each line. Blank lines, and spaces around a value, are ignored."""
    try:
        text = decoded(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise FeatureError(
            f"feature {name!r}: can't read {path}: {error}. Give a UTF-8 file, one value a line."
        ) from None
    values = (line.strip(" \t") for line in text.replace("\r", "\n").split("\n"))
    return [value for value in values if value]
