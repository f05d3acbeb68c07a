"""What every kind of feature does.

A kind is a frozen dataclass of its options, whose methods say what it reads, what it learns and what it gives. Its
class is shipped to executors, so it may use only NumPy, pyarrow and the standard library. `_registry.py` names it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ..._arrow.dictionary import DictionaryColumn
from ..._arrow.ragged import Ragged
from ..._base.errors import RowLocation
from ..._convert.layout import Column
from .options import require

PARTS = ("hour", "weekday", "day", "month", "year", "days")
FLOAT32_MAX = float(np.finfo(np.float32).max)

Fitted = Any  # what a feature has learned. Each kind has a type of its own.


class Input(NamedTuple):
    """What features need from a column: 64-bit `key`s, `number`s, `vector`s, or `weight`s, which may be text."""

    column: str
    want: Literal["key", "number", "vector", "weight"]
    part: str | None = None
    delimiter: str | None = None
    multi: bool = False


class Sample(NamedTuple):
    """Finite values in rising order, and how many rows each stands for."""

    values: np.ndarray
    weights: np.ndarray


class VectorSample(NamedTuple):
    """The commonest `size`, distinct vectors `(n, size)` unless they are very wide, and how many rows have each."""

    column: str
    size: int
    rows: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Feature:
    column: str | None = None
    _: KW_ONLY
    part: str | None = None

    _reads: ClassVar[Literal["key", "number"]] = "number"

    def __post_init__(self) -> None:
        require(self.column is None or isinstance(self.column, str), "column", self.column, "a name")
        require(self.part in (None, *PARTS), "part", self.part, f"one of {', '.join(PARTS)}")

    # Before there is data.

    def _owner(self, name: str) -> str:
        """The feature under whose name its fitted state is kept."""
        return name

    def _source_columns(self, name: str, features: Mapping[str, Feature], alone: bool) -> list[str]:
        """With `alone`, also those that it reads through other features."""
        return [self.column or name]

    def _check_references(self, name: str, features: Mapping[str, Feature]) -> None:
        """Raise `FeatureError` if it names other features wrongly."""

    # Fitting.

    def _is_multi(self, name: str, is_list: Callable[[str], bool]) -> bool:
        return False

    def _inputs(self, name: str, encoder: Encoder) -> list[Input]:
        return [Input(self.column or name, self._reads, self.part)]

    def _needs_sample(self) -> bool:
        return False

    def _fit(self, statistic: Any) -> Fitted:
        """From a `Sample` of its first input if it needs one. A vocabulary gets its table, and others get None."""
        return statistic

    def _to_json(self, fitted: Fitted) -> dict[str, object]:
        """Keys for its entry in `features.json`. A vocabulary's table is stored apart."""
        return {}

    def _from_json(self, entry: Mapping[str, Any]) -> Fitted:
        return None

    # Once it is fitted.

    def _as_embedded(self, name: str, encoder: Encoder) -> Feature:
        """The feature whose outputs are like its own, which a model can take it for."""
        return self

    def _usual_range(self, name: str, encoder: Encoder) -> tuple[Any, Any] | None:
        """For floats that `_encode` doesn't bound, the lowest and the highest that a model should get."""
        return None

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        raise NotImplementedError

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        """From an array for each of `_inputs`, the rows of each of `_output_columns`."""
        raise NotImplementedError

    def _describe(self, name: str, encoder: Encoder) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Encoder:
    """Features with their fitted states. Executors and serving run this same code."""

    features: Mapping[str, Feature]
    multi: frozenset[str]
    fitted: Mapping[str, Fitted]
    rules: Mapping[str, Callable[[DictionaryColumn], DictionaryColumn]] = field(default_factory=dict)

    def conformed(self, columns: Mapping[str, DictionaryColumn]) -> dict[str, DictionaryColumn]:
        """The source's columns, each brought by its rule to the type that it was fitted on. Raises `FeatureError`."""
        return {name: self.rules[name](column) if name in self.rules else column for name, column in columns.items()}

    def owner(self, name: str) -> str:
        return self.features[name]._owner(name)

    def inputs_of(self, name: str) -> list[Input]:
        return self.features[name]._inputs(name, self)

    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(input for name in self.features for input in self.inputs_of(name)))

    def encode(self, given: Mapping[Input, DictionaryColumn], start: RowLocation) -> dict[str, Ragged]:
        """`given` has int64 keys or float64 numbers, or lists of them, for each of `inputs()`."""
        encoded: dict[str, Ragged] = {}
        for name, feature in self.features.items():
            first, *others = (given[input] for input in self.inputs_of(name))
            if others or first.codes is None or len(first.values) > len(first.codes):
                encoded |= feature._encode(name, self, [column.rows() for column in (first, *others)], start)
            else:
                of_values = feature._encode(name, self, [first.values], start)
                encoded |= {key: ragged.take(first.codes) for key, ragged in of_values.items()}
        return encoded


def columns_of(features: Mapping[str, Feature], only: Sequence[str] | None = None) -> list[str]:
    """The source's columns that the features read, or `only` those of them."""
    columns = []
    for name in features if only is None else only:
        columns += features[name]._source_columns(name, features, alone=only is not None)
    return list(dict.fromkeys(columns))


def numbers_of(array: pa.Array) -> np.ndarray:
    """float64 `(n,)`, with NaN for a null."""
    return array.to_numpy(zero_copy_only=False)
