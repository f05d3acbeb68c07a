"""Treat values as categories, each with a canonical text and a 64-bit hash key. docs/features.md specifies both."""

from __future__ import annotations

import datetime
import decimal
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._base.errors import FeatureError
from .._base.hashing import hash_lists, hash_longs, hash_texts, seeds
from .lists import bytes_of, is_bytes, unnested
from .ragged import offsets_of
from .schema import is_list
from .values import validity


class Categories(NamedTuple):
    """Values in canonical form: a text, or a double for a fraction (a number that is not an integer).

    `texts` is null for missing values and fractions, and `fractions` is NaN for everything but fractions. A fraction is
    hashed as its eight bytes, since programming languages print it differently.
    """

    texts: pa.Array
    fractions: np.ndarray | None = None

    def keys(self) -> pa.Array:
        """Hash each value to an int64 key, which is null for a missing value."""
        keys = hash_texts(*bytes_of(self.texts))
        present = validity(self.texts)
        if self.fractions is not None and present is not None:
            is_fraction = ~np.isnan(self.fractions)
            keys = np.where(is_fraction, hash_longs(self.fractions, seeds(len(keys))), keys)
            present = present | is_fraction
        return _masked(keys, present)

    def shown(self) -> pa.Array:
        """Return the texts, with each fraction in its shortest spelling."""
        if self.fractions is None:
            return self.texts
        is_fraction = ~np.isnan(self.fractions)
        spelled = pa.array(map(repr, self.fractions[is_fraction].tolist()), pa.large_binary())
        return pc.replace_with_mask(self.texts, pa.array(is_fraction), spelled)


def categories_of(values: pa.Array) -> Categories:
    type = values.type
    if is_bytes(type) or pa.types.is_null(type):
        return Categories(values.cast(pa.large_binary()))
    if pa.types.is_decimal(type):
        return categories_of_objects(values.to_pylist())
    if pa.types.is_floating(type):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_integer = (np.abs(numbers) < 2.0**63) & (numbers == np.rint(numbers))
        digits = pa.array(np.where(is_integer, numbers, 0).astype(np.int64), mask=~is_integer)
        return Categories(categories_of(digits).texts, np.where(is_integer, np.nan, numbers))
    texts = values.cast(pa.large_string())
    if pa.types.is_date(type):
        texts = pc.replace_substring_regex(texts, r"^(\d{5})", r"+\1")  # ISO 8601 puts a sign before years after 9999.
    return Categories(texts.cast(pa.large_binary()))


def categories_of_objects(values: Sequence[object]) -> Categories:
    categories = [_category_of(value) for value in values]
    texts = pa.array([category if isinstance(category, bytes) else None for category in categories], pa.large_binary())
    return Categories(texts, np.array([category if isinstance(category, float) else np.nan for category in categories]))


def value_keys(values: pa.Array) -> pa.Array:
    """Hash values as `Categories.keys` does, and also accept timestamps and lists."""
    if pa.types.is_timestamp(values.type):
        microseconds = values.view(pa.int64()).fill_null(0).to_numpy()
        return _masked(hash_longs(microseconds, seeds(len(values))), validity(values))
    if is_list(values.type):
        lengths, items = unnested(values)
        return _masked(hash_lists(offsets_of(lengths), value_keys(items).fill_null(0).to_numpy()), validity(values))
    return categories_of(values).keys()


def _masked(keys: np.ndarray, present: np.ndarray | None) -> pa.Array:
    return pa.array(keys.view(np.int64), mask=None if present is None else ~present)


def _category_of(value: object) -> bytes | float | None:
    """Return a value's canonical text, its double if it is a fraction, or None if it is missing."""
    if isinstance(value, str):
        return value.encode()
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, int) or (isinstance(value, decimal.Decimal) and value == value.to_integral_value()):
        return b"%d" % value
    if isinstance(value, float | decimal.Decimal):
        number = float(value)
        if isinstance(value, float) and number.is_integer() and abs(number) < 2**63:
            return b"%d" % number
        return None if math.isnan(number) else number
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        return value.isoformat().encode()
    raise FeatureError(f"{value!r} can't be a category. Use text, numbers, booleans or dates.")
