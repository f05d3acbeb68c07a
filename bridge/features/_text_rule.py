"""The cleaning that a job's transform applies to every cell, so that a row means the same from any source."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from .._arrow.lists import bytes_of, is_bytes
from .._arrow.values import count_true

SPACES = " \t"
# No-break spaces and curly quotes, which word processors put in place of what was typed.
PLAIN_CHARACTERS = {"\u00a0": " ", "\u202f": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
PLAIN_TABLE = str.maketrans(PLAIN_CHARACTERS)
# Combining marks, and Hangul's vowels and final consonants, merge with the preceding letter under NFC.
MAY_NEED_NORMALIZING = rf"[\p{{M}}\x{{1160}}-\x{{11ff}}{''.join(PLAIN_CHARACTERS)}]"


@dataclass(frozen=True)
class TextRule:
    """Normalizes text to NFC with plain spaces and quotes, trims it, and makes empty text null.

    Each word in `missing` also becomes null, in any letter case, and so does the number or time that it spells.
    """

    missing: tuple[str, ...] = ()

    def apply(self, values: pa.Array) -> pa.Array:
        """Clean a flat array, keeping its type. If no value changes, the result is the same object."""
        if is_bytes(values.type) and not pa.types.is_fixed_size_binary(values.type):
            return self._apply_to_text(values)
        checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal)
        if any(check(values.type) for check in checks):
            for missing in self.missing_values(values.type):
                with contextlib.suppress(pa.ArrowNotImplementedError):  # Arrow can't compare values of this type.
                    values = _without(values, pc.equal(values, missing))
        return values

    def missing_values(self, type: pa.DataType) -> list[pa.Scalar]:
        """Return the numbers or times of this `type` that the words in `missing` spell."""
        values = []
        for word in self.missing:
            spelling = re.sub(r"(?<=\d)\.0+$", "", word.strip(SPACES))  # "-999.0" must also match the integer -999.
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # It is no value of this type.
                values.append(pa.scalar(spelling).cast(type))
        return values

    @property
    def missing_texts(self) -> list[str]:
        return [plain_text(word).strip(SPACES) for word in self.missing]

    def _apply_to_text(self, values: pa.Array) -> pa.Array:
        # A view skips validation, since Spark's text may not be UTF-8.
        given = values.cast(pa.large_binary()).view(pa.large_string())
        texts = pc.ascii_trim(_normalize(given), SPACES)
        is_missing = pc.equal(pc.binary_length(texts), 0)
        if self.missing:
            is_missing = pc.or_(is_missing, pc.match_substring_regex(texts, f"^{pattern_of(self.missing_texts)}$"))
        texts = _without(texts, is_missing)
        if texts.equals(given):
            return values
        return texts.cast(values.type)


def pattern_of(words: Iterable[str]) -> str:
    """Return an RE2 pattern that matches any of the words, in any letter case."""
    escaped = (re.sub(r"([ -/:-@\[-`{-~])", r"\\\1", word) for word in words)
    return f"(?i:{'|'.join(escaped)})"


def _normalize(texts: pa.Array) -> pa.Array:
    """Normalize texts as `plain_text` does. Only the distinct texts that may change pass through Python."""
    if bytes_of(texts)[1].max(initial=0) < 0x80:
        return texts
    may_change = pc.match_substring_regex(texts, MAY_NEED_NORMALIZING).fill_null(False)
    if not count_true(may_change):
        return texts
    candidates = texts.filter(may_change).view(pa.large_binary()).dictionary_encode()
    distinct = (cell.decode(errors="surrogateescape") for cell in candidates.dictionary.to_pylist())
    plain = pa.array([plain_text(text).encode(errors="surrogateescape") for text in distinct], pa.large_binary())
    return pc.replace_with_mask(texts, may_change, plain.take(candidates.indices).view(pa.large_string()))


def plain_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).translate(PLAIN_TABLE)


def _without(values: pa.Array, is_missing: pa.BooleanArray) -> pa.Array:
    if not count_true(is_missing):
        return values
    return pc.if_else(is_missing, pa.scalar(None, values.type), values)
