"""Texts that look like numbers or booleans, and are other categories than those: "0101", "1.10", "0.5" or "TRUE".

A reader such as pandas turns them into numbers unasked, and the text can't be told from the number afterwards.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._base.hashing import hash_longs, seeds

NUMBER = r"^[ \t]*([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:true|false|[+-]?inf))[ \t]*$"
CANONICAL = r"^(0|-?[1-9]\d*|true|false)$"  # such a text is the same category as its value


class NumberTexts(NamedTuple):
    """A vocabulary's texts of that kind, and their numbers in rising order. A boolean's number is 0 or 1."""

    texts: pa.Array
    numbers: np.ndarray

    def first_among(self, numbers: np.ndarray) -> str | None:
        """The text of the first of `numbers` that has one."""
        if not len(self.numbers):
            return None
        places = np.searchsorted(self.numbers, numbers).clip(max=len(self.numbers) - 1)
        found = places[self.numbers[places] == numbers]
        return str(self.texts[int(found[0])].as_py()) if len(found) else None


def first_number_text(texts: pa.Array) -> str | None:
    texts = texts.cast(pa.large_binary())
    places = _places(texts)
    return str(texts[int(places[0])].as_py().decode()) if len(places) else None


def number_texts(vocabulary: pa.Table) -> NumberTexts:
    texts, numbers, is_fraction = _parsed(vocabulary)
    places = np.flatnonzero(~is_fraction)
    places = places[np.argsort(numbers[places], kind="stable")]
    return NumberTexts(texts.take(places), numbers[places])


def fractions_in(vocabulary: pa.Table) -> np.ndarray:
    """The values that are keyed as floats: those with a fraction, and huge ones. A vocabulary shows them as text."""
    _, numbers, is_fraction = _parsed(vocabulary)
    return numbers[is_fraction]


def _parsed(vocabulary: pa.Table) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The values that look like numbers, those numbers, and whether each has the key of its number."""
    values = vocabulary["value"].combine_chunks()
    places = _places(values)
    texts = values.take(places).cast(pa.large_string())
    digits = pc.ascii_lower(pc.ascii_trim(texts, " \t+"))
    digits = pc.replace_substring(pc.replace_substring(digits, "true", "1"), "false", "0")
    numbers = digits.cast(pa.float64()).to_numpy()
    keys = vocabulary["key"].to_numpy()[places].view(np.uint64)
    return texts, numbers, hash_longs(numbers, seeds(len(numbers))) == keys


def _places(texts: pa.Array) -> np.ndarray:
    places = np.flatnonzero(_matches(texts, NUMBER))
    return places[~_matches(texts.take(places), CANONICAL)]


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)
