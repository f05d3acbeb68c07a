"""Find texts that look like numbers or booleans but are separate categories, such as "0101", "0.5" or "TRUE".

A reader such as pandas turns them into numbers by default, and the text can't be recovered from the number.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._base.hashing import hash_longs, seeds

NUMBER = r"^[ \t]*([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:true|false|[+-]?inf))[ \t]*$"
CANONICAL = r"^(0|-?[1-9]\d*|true|false)$"  # Such a text is the same category as the value that it spells.


class NumberTexts(NamedTuple):
    """A vocabulary's texts that look like numbers, and those numbers, ascending. A boolean's number is 0 or 1."""

    texts: pa.Array
    numbers: np.ndarray

    def first_among(self, numbers: np.ndarray) -> str | None:
        """Return the text for the first of `numbers` that has one, or None."""
        if not len(self.numbers):
            return None
        indices = np.searchsorted(self.numbers, numbers).clip(max=len(self.numbers) - 1)
        matches = indices[self.numbers[indices] == numbers]
        return str(self.texts[int(matches[0])].as_py()) if len(matches) else None


def first_number_text(texts: pa.Array) -> str | None:
    texts = texts.cast(pa.large_binary())
    indices = _number_like_indices(texts)
    return str(texts[int(indices[0])].as_py().decode()) if len(indices) else None


def number_texts(vocabulary: pa.Table) -> NumberTexts:
    texts, numbers, is_fraction = _parsed(vocabulary)
    indices = np.flatnonzero(~is_fraction)
    indices = indices[np.argsort(numbers[indices], kind="stable")]
    return NumberTexts(texts.take(indices), numbers[indices])


def fractions_in(vocabulary: pa.Table) -> np.ndarray:
    """Return a vocabulary's values that are hashed as floats: non-integers and huge numbers. It stores them as text."""
    _, numbers, is_fraction = _parsed(vocabulary)
    return numbers[is_fraction]


def _parsed(vocabulary: pa.Table) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the values that look like numbers, those numbers, and whether each value's key is that of its number."""
    values = vocabulary["value"].combine_chunks()
    indices = _number_like_indices(values)
    texts = values.take(indices).cast(pa.large_string())
    digits = pc.ascii_lower(pc.ascii_trim(texts, " \t+"))
    digits = pc.replace_substring(pc.replace_substring(digits, "true", "1"), "false", "0")
    numbers = digits.cast(pa.float64()).to_numpy()
    keys = vocabulary["key"].to_numpy()[indices].view(np.uint64)
    return texts, numbers, hash_longs(numbers, seeds(len(numbers))) == keys


def _number_like_indices(texts: pa.Array) -> np.ndarray:
    """Return the indices of the texts that look like numbers or booleans, but aren't in canonical form."""
    indices = np.flatnonzero(_matches(texts, NUMBER))
    return indices[~_matches(texts.take(indices), CANONICAL)]


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)
