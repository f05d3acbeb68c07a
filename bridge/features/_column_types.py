"""Bring a column to the type that its features were fitted on, so that a row's features don't depend on its source.

Where that can't be done with certainty, the column is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from .._arrow.coded import Coded
from .._arrow.lists import decoded, is_bytes, nested, unnested
from .._arrow.schema import is_list
from .._arrow.values import validity
from .._base.errors import FeatureError
from ._inputs import as_doubles
from ._kinds.base import Encoder, Feature, Fitted, columns_of
from ._kinds.bucketized import Bucketized
from ._kinds.vocabulary import Vocabulary
from ._number_texts import NumberTexts, first_number_text, fractions_in, number_texts
from ._text_rule import TextRule
from ._zones import item_type

ColumnType = Literal["text", "boolean", "integer", "float32", "float64"]  # of a column, or of its lists' items

AS_TEXT = "Read the column as text, as with pd.read_csv(path, dtype={{{column!r}: str}}), or cast it to a string."


def column_types(fields: Mapping[str, pa.Field]) -> dict[str, ColumnType]:
    """Times, Spark ML's vectors and columns without a type have none."""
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
    """What is done to one column before any feature reads it.

    `is_category` says whether a feature takes its values as categories. `known_texts` are the texts that look like
    numbers in each of its vocabularies, of which it may have none.
    """

    column: str
    type: ColumnType | None
    text_rule: TextRule | None
    is_category: bool
    known_texts: tuple[NumberTexts, ...]

    @property
    def needs_text(self) -> bool:
        return self.type == "text" or (self.type is None and any(len(known.numbers) for known in self.known_texts))

    def __call__(self, column: Coded) -> Coded:
        """The column itself where nothing changes, so that it keeps its keys. Raises `FeatureError`."""
        array = decoded(column.values)
        if is_list(array.type):
            lengths, items = unnested(array)
            items = decoded(items)
            conformed = self._conformed(items)
            values = array if conformed is items else nested(conformed, lengths, validity(array))
        else:
            values = self._conformed(self.text_rule.apply(array) if self.text_rule else array)
        return column if values is array else Coded(values, column.codes)

    def _conformed(self, values: pa.Array) -> pa.Array:
        given = _column_type(values.type)
        if given is None or values.null_count == len(values):
            return values
        if self.is_category and given == "text":
            self._check_text(values)
        elif self.is_category:
            self._check_numbers(values, given)
        if self.type == "float32" and given in ("float64", "integer"):
            return pa.array(nearest_float32(as_doubles(values)), mask=values.is_null().to_numpy(zero_copy_only=False))
        if self.type == "float64" and given == "float32":
            return as_printed(values)
        return values

    def _check_text(self, texts: pa.Array) -> None:
        """Text such as "7" is the same category as its number. Other spellings, such as "007" and "0.5", are not."""
        if self.type not in (None, "text") and (text := first_number_text(texts)) is not None:
            fitted_on = "booleans" if self.type == "boolean" else "numbers"
            raise FeatureError(
                f"column {self.column!r} holds the text {text!r}, and its categories were fitted on {fitted_on}. "
                f"Cast it to {fitted_on} or, if the spelling matters, fit again on text."
            )

    def _check_numbers(self, values: pa.Array, given: ColumnType) -> None:
        if given == self.type and not any(len(known.numbers) for known in self.known_texts):
            return
        numbers = as_doubles(values)
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers):  # as pandas has a column without any value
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
            exact_below = 2.0 ** (np.finfo(f"f{values.type.byte_width}").nmant + 1)
            if (is_rounded := (np.abs(numbers) >= exact_below) & np.isfinite(numbers)).any():
                raise self._error(
                    f"holds the float {numbers[is_rounded][0]:.0f}, which may be another id that has lost its last "
                    "digits. Keep the column as text or whole numbers, in pandas with dtype='Int64'."
                )

    def _error(self, problem: str) -> FeatureError:
        return FeatureError(f"column {self.column!r} {problem}")


def column_rules(
    encoder: Encoder, fitted: Mapping[str, Fitted], types: Mapping[str, ColumnType], text_rule: TextRule | None
) -> dict[str, ColumnRule]:
    """A rule for each column that the features read. `fitted` has the vocabularies' tables."""
    known_texts: dict[str, list[NumberTexts]] = {}
    by_owner: dict[str, NumberTexts] = {}
    for name, feature in encoder.features.items():
        owner = encoder.owner(name)
        if not isinstance(feature, Vocabulary) or feature.part or owner not in fitted:
            continue
        column = feature.column or name
        if owner not in by_owner:
            by_owner[owner] = number_texts(fitted[owner])
        known_texts.setdefault(column, []).append(by_owner[owner])
    categories = {input.column for input in encoder.inputs() if input.want == "key" and not input.part}
    return {
        name: ColumnRule(name, types.get(name), text_rule, name in categories, tuple(known_texts.get(name, ())))
        for name in columns_of(encoder.features)
    }


def nearest_float32(numbers: np.ndarray) -> np.ndarray:
    """float64 again. A number beyond float32's range stays as it is."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    return np.where(np.isinf(rounded), numbers, rounded)


def as_printed(floats: pa.Array) -> pa.Array:
    """float32 as the doubles that they print as: 0.1, and not 0.10000000149."""
    return floats.cast(pa.large_string()).cast(pa.float64())


def float_types(features: Mapping[str, Feature], fitted: Mapping[str, Fitted]) -> dict[str, ColumnType]:
    """The columns whose fitted values show that they came from floats, and in which precision.

    That also finds doubles that were widened from float32, and serves transforms that stored no types.
    """
    values: dict[str, list[np.ndarray]] = {}
    for name, feature in features.items():
        owner = feature._owner(name)
        if owner in fitted and not feature.part:
            values.setdefault(feature.column or name, []).append(_values_seen(features[owner], fitted[owner]))
    types: dict[str, ColumnType] = {}
    for column, parts in values.items():
        numbers = np.concatenate(parts)
        fractions = numbers[numbers != np.rint(numbers)]
        if len(fractions) and (nearest_float32(numbers) != numbers).any():
            types[column] = "float64"
        elif (as_printed(pa.array(fractions.astype(np.float32))).to_numpy() != fractions).any():
            types[column] = "float32"
    return types


def _values_seen(feature: Feature, fitted: Fitted) -> np.ndarray:
    """The numbers from the training rows at which a feature's result jumps. Of a vocabulary, only its fractions."""
    if isinstance(feature, Vocabulary) and feature.counted:
        return fractions_in(fitted)
    if isinstance(feature, Bucketized) and feature.quantiles:
        return np.asarray(fitted)
    return np.zeros(0)
