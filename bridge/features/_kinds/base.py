"""The base class of all feature kinds, and the encoder that applies features.

A kind is a frozen dataclass of its options. Its methods say what it reads, what it learns and what it outputs. The
class is sent to executors, so it may use only NumPy, pyarrow and the standard library. `_registry.py` lists the kinds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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
EXACT_INTEGERS = 2**53  # Every integer below this is a double too.
MISSING_KEY = np.uint64(0x9E3779B97F4A7C15)

Fitted = Any  # What a feature has learned. Each kind has its own type.


class Input(NamedTuple):
    """A column, and the form in which a feature wants it: 64-bit keys, numbers, vectors, or weights (maybe text)."""

    column: str
    form: Literal["key", "number", "vector", "weight"]
    part: str | None = None
    delimiter: str | None = None
    multi: bool = False


class Sample(NamedTuple):
    """Finite values in ascending order, and the number of rows that each stands for."""

    values: np.ndarray
    weights: np.ndarray


class VectorSample(NamedTuple):
    """A column's most common vector `size`, distinct vectors `(n, size)`, and the number of rows with each.

    Very wide vectors are not sampled.
    """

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

    # These methods need no data.

    def _owner(self, name: str) -> str:
        """Return the name under which this feature's fitted state is kept. Features that share ids have one owner."""
        return name

    def _source_columns(self, name: str, features: Mapping[str, Feature], indirect: bool) -> list[str]:
        """List the columns that the feature reads. With `indirect`, include those read through other features."""
        return [self.column or name]

    def _check_references(self, name: str, features: Mapping[str, Feature]) -> None:
        """Raise `FeatureError` if the feature refers to other features wrongly."""

    # These methods serve fitting and saving.

    def _is_multi(self, name: str, is_list: Callable[[str], bool]) -> bool:
        return False

    def _inputs(self, name: str, encoder: Encoder) -> list[Input]:
        return [Input(self.column or name, self._reads, self.part)]

    def _needs_sample(self) -> bool:
        return False

    def _fit(self, statistic: Any) -> Fitted:
        """Compute the fitted state from a sample of the first input, from a vocabulary's table, or else from None."""
        return statistic

    def _rounded_to_float32(self, fitted: Fitted) -> Fitted:
        """Adjust the fitted state to a column whose values are float32."""
        return fitted

    def _known_numbers(self, fitted: Fitted) -> np.ndarray:
        """Return the numbers at which the result jumps, so that an input's rounding error must not move them."""
        return np.zeros(0)

    def _learns_known_numbers(self) -> bool:
        """Return whether `_known_numbers` come from the training rows, and not from the definition."""
        return False

    def _to_json(self, fitted: Fitted) -> dict[str, object]:
        """Return the keys to add to the feature's entry in `features.json`. A vocabulary is stored separately."""
        return {}

    def _from_json(self, entry: Mapping[str, Any]) -> Fitted:
        return None

    # These methods need the fitted state.

    def _as_embedded(self, name: str, encoder: Encoder) -> Feature:
        """Return the feature that a model can treat this one as, because their outputs have the same form."""
        return self

    def _usual_range(self, name: str, encoder: Encoder) -> tuple[Any, Any] | None:
        """Return the lowest and highest value that a model should get, for floats that `_encode` doesn't clip."""
        return None

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        raise NotImplementedError

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        """Turn an array for each of `_inputs` into the rows of each of `_output_columns`."""
        raise NotImplementedError

    def _describe(self, name: str, encoder: Encoder) -> str:
        raise NotImplementedError

    # These methods let one call compute several features, each from its own column of a matrix.

    def _is_elementwise(self, name: str, encoder: Encoder) -> bool:
        """Return whether the feature's only output is what its owner's `_mapped` gives for its only input."""
        return False

    def _mapped(self, fitted: Fitted, values: np.ndarray) -> np.ndarray:
        """Map each number or key, in the form of `values_of`, to its float32 or its int32 id."""
        raise NotImplementedError

    def _stack_key(self, fitted: Fitted) -> Hashable | None:
        """Return what features of this kind must have in common to be stacked, or None if this one stays alone."""
        return None

    def _stacked(self, states: Sequence[Fitted]) -> Fitted:
        """Join fitted states into one, with which `_mapped` applies each to its own column of `(n, len(states))`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Encoder:
    """Applies features with their fitted states. Executors and servers run this same code."""

    features: Mapping[str, Feature]
    multi: frozenset[str]
    fitted: Mapping[str, Fitted]
    rules: Mapping[str, Callable[[DictionaryColumn], DictionaryColumn]] = field(default_factory=dict)

    def conformed(self, columns: Mapping[str, DictionaryColumn]) -> dict[str, DictionaryColumn]:
        """Convert each source column to the type that it was fitted on, by its rule. Raises `FeatureError`."""
        return {name: self.rules[name](column) if name in self.rules else column for name, column in columns.items()}

    def owner(self, name: str) -> str:
        return self.features[name]._owner(name)

    def inputs_of(self, name: str) -> list[Input]:
        return self.features[name]._inputs(name, self)

    def inputs(self, only: Iterable[str] | None = None) -> list[Input]:
        """List the distinct inputs of all features, or of those named in `only`."""
        names = self.features if only is None else only
        return list(dict.fromkeys(input for name in names for input in self.inputs_of(name)))

    def inputs_by_owner(self) -> dict[str, tuple[Input, ...]]:
        """Map each owner to the first input of every feature that has it. Those inputs are fitted together."""
        inputs: dict[str, tuple[Input, ...]] = {}
        for name in self.features:
            owner = self.owner(name)
            inputs[owner] = (*inputs.get(owner, ()), self.inputs_of(name)[0])
        return inputs

    def encode(
        self, given: Mapping[Input, DictionaryColumn], start: RowLocation, only: Iterable[str] | None = None
    ) -> dict[str, Ragged]:
        """Compute all features, or those in `only`. `given` has the result of `read_input` for each of their inputs.

        A feature with one dictionary-encoded input is computed once for each distinct value, if that is less work.
        """
        encoded: dict[str, Ragged] = {}
        for name in self.features if only is None else only:
            feature = self.features[name]
            first, *others = (given[input] for input in self.inputs_of(name))
            if others or first.codes is None or len(first.values) > len(first.codes):
                encoded |= feature._encode(name, self, [column.rows() for column in (first, *others)], start)
            else:
                per_value = feature._encode(name, self, [first.values], start)
                encoded |= {key: ragged.take(first.codes) for key, ragged in per_value.items()}
        return encoded


def columns_of(features: Mapping[str, Feature], only: Sequence[str] | None = None) -> list[str]:
    """List the source columns that the features read, or that the features named in `only` read."""
    columns = []
    for name in features if only is None else only:
        columns += features[name]._source_columns(name, features, indirect=only is not None)
    return list(dict.fromkeys(columns))


def nearest_float32(numbers: np.ndarray) -> np.ndarray:
    """Round to float32 precision, but return float64. A number beyond float32's range is left unchanged."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    return np.where(np.isinf(rounded), numbers, rounded)


def numbers_of(array: pa.Array) -> np.ndarray:
    """Convert an Arrow array of doubles to float64 `(n,)`, with NaN for a null."""
    return array.to_numpy(zero_copy_only=False)


def keys_of(array: pa.Array) -> np.ndarray:
    """Convert an Arrow array of keys to uint64 `(n,)`, with `MISSING_KEY` for a null."""
    if array.null_count:
        array = array.fill_null(int(MISSING_KEY.view(np.int64)))
    return array.to_numpy().view(np.uint64)


def values_of(array: pa.Array, form: str) -> np.ndarray:
    return keys_of(array) if form == "key" else numbers_of(array)
