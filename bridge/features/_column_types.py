"""Convert a column to the type that its features were fitted on, so that features don't depend on a row's source.

A column that can't be converted with certainty is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import decoded, is_bytes, nested, unnested
from .._arrow.numbers import as_doubles
from .._arrow.schema import is_list
from .._arrow.values import validity
from .._base.errors import FeatureError
from ._floats import as_printed, known_fractions, snap_to_known
from ._kinds.base import Encoder, Fitted, columns_of, nearest_float32
from ._kinds.number_texts import NumberTexts, first_number_text, number_texts
from ._kinds.vocabulary import Vocabulary
from ._text_rule import TextRule
from ._zones import item_type

# For a column of lists, the type of the items.
ColumnType = Literal["text", "boolean", "integer", "float32", "float64"]

AS_TEXT = "Read the column as text, as with pd.read_csv(path, dtype={{{column!r}: str}}), or cast it to a string."


def column_types(fields: Mapping[str, pa.Field]) -> dict[str, ColumnType]:
    """Classify each column's type. Times, Spark ML's vectors and columns of the null type are left out."""
    types = {name: _column_type(item_type(field.type)) for name, field in fields.items()}
    return {name: type for name, type in types.items() if type is not None}


def _column_type(type: pa.DataType) -> ColumnType | None:
    if is_bytes(type):
        return "text"
    if pa.types.is_boolean(type):
        return "boolean"
    if pa.types.is_integer(type):
        return "integer"
    if pa.types.is_float32(type):
        return "float32"
    return "float64" if pa.types.is_float64(type) or pa.types.is_decimal(type) else None


@dataclass(frozen=True)
class ColumnRule:
    """The cleaning, checks and casts that one column gets before any feature reads it.

    `is_category` says whether a feature takes the values as categories. `known_texts` has the texts that look like
    numbers, for each of the column's vocabularies, of which there may be none. `known_fractions` has the non-integer
    values of its vocabularies and bucket boundaries, in ascending order.
    """

    column: str
    type: ColumnType | None
    text_rule: TextRule | None
    is_category: bool
    known_texts: tuple[NumberTexts, ...]
    known_fractions: np.ndarray

    @property
    def needs_text(self) -> bool:
        return self.type == "text" or (self.type is None and any(len(known.numbers) for known in self.known_texts))

    def __call__(self, column: DictionaryColumn) -> DictionaryColumn:
        """Apply the rule, or raise `FeatureError`. An unchanged column is returned itself, and so keeps its keys."""
        array = decoded(column.values)
        if is_list(array.type):
            lengths, items = unnested(array)
            items = decoded(items)
            conformed = self._conformed(items)
            values = array if conformed is items else nested(conformed, lengths, validity(array))
        else:
            values = self._conformed(self._cleaned(array))
        return column if values is array else DictionaryColumn(values, column.codes)

    def _cleaned(self, values: pa.Array) -> pa.Array:
        return values if self.text_rule is None else self.text_rule.apply(values)

    def _conformed(self, values: pa.Array) -> pa.Array:
        """Check flat values against the fitted type, and convert floats to the fitted precision."""
        given = _column_type(values.type)
        if given is None or values.null_count == len(values):
            return values
        if self.is_category and given == "text":
            self._check_text(values)
        elif self.is_category:
            self._check_numbers(values, given)
        if self.type == "float32" and given in ("float64", "integer"):
            return pa.array(nearest_float32(as_doubles(values)), from_pandas=True)
        if self.type == "float64" and given == "float32":
            values = as_printed(values)
        if self.type == "float64" and pa.types.is_float64(values.type) and len(self.known_fractions):
            numbers = as_doubles(values)
            restored = snap_to_known(numbers, self.known_fractions)
            if restored is not numbers:
                return pa.array(restored, from_pandas=True)
        return values

    def _check_text(self, texts: pa.Array) -> None:
        """Refuse texts such as "007" and "0.5" for categories fitted on numbers. "7" is the same category as 7."""
        if self.type in (None, "text"):
            return
        text = first_number_text(texts)
        if text is not None:
            fitted_on = "booleans" if self.type == "boolean" else "numbers"
            raise FeatureError(
                f"column {self.column!r} holds the text {text!r}, and its categories were fitted on {fitted_on}. "
                f"Cast it to {fitted_on} or, if the spelling matters, fit again on text."
            )

    def _check_numbers(self, values: pa.Array, given: ColumnType) -> None:
        """Refuse numbers or booleans that may stand for other categories than they did in fitting."""
        if given == self.type and not any(len(known.numbers) for known in self.known_texts):
            return
        numbers = as_doubles(values)
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers):  # pandas gives a column without any value as floats.
            return
        as_text = AS_TEXT.format(column=self.column)
        if self.type == "boolean" and given != "boolean":
            raise self._error("holds numbers, and its categories were fitted on booleans. Cast it to booleans.")
        if self.type == "text" and not self.known_texts:
            raise self._error(f"holds no text, and is hashed as text, where '007' is not 7. {as_text}")
        for known in self.known_texts:
            if (text := known.first_among(numbers)) is not None:
                raise self._error(f"holds a value that its vocabulary knows as the text {text!r}. {as_text}")
        if self.type in ("text", "integer") and pa.types.is_floating(values.type):
            exact_below = 2.0 ** (np.finfo(f"f{values.type.bit_width // 8}").nmant + 1)
            is_rounded = (np.abs(numbers) >= exact_below) & np.isfinite(numbers)
            if is_rounded.any():
                raise self._error(
                    f"holds the float {numbers[is_rounded][0]:.0f}, which may be another id that has lost its last "
                    "digits. Keep the column as text or whole numbers, in pandas with dtype='Int64'."
                )

    def _error(self, problem: str) -> FeatureError:
        return FeatureError(f"column {self.column!r} {problem}")


def column_rules(
    encoder: Encoder, fitted: Mapping[str, Fitted], types: Mapping[str, ColumnType], text_rule: TextRule | None
) -> dict[str, ColumnRule]:
    """Build a rule for each column that the features read. `fitted` holds vocabularies as Arrow tables."""
    columns = columns_of(encoder.features)
    known_texts: dict[str, tuple[NumberTexts, ...]] = dict.fromkeys(columns, ())
    fractions = dict.fromkeys(columns, np.zeros(0))
    by_owner: dict[str, NumberTexts] = {}
    for name, feature in encoder.features.items():
        owner = encoder.owner(name)
        column = feature.column or name
        if feature.part or owner not in fitted:
            continue
        if types.get(column) == "float64":
            fractions[column] = np.union1d(fractions[column], known_fractions(feature, fitted[owner]))
        if isinstance(feature, Vocabulary):
            if owner not in by_owner:
                by_owner[owner] = number_texts(fitted[owner])
            known_texts[column] += (by_owner[owner],)
    categories = {input.column for input in encoder.inputs() if input.form == "key" and not input.part}
    return {
        name: ColumnRule(name, types.get(name), text_rule, name in categories, known_texts[name], fractions[name])
        for name in columns
    }
