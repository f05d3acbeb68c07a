"""What the feature kinds that give ids have in common: several values a row, weights, indicators and shared ids."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ..._arrow.lists import unnested
from ..._arrow.ragged import Ragged, concatenated_ranges, offsets_of, row_of
from ..._arrow.values import first_failure
from ..._base.errors import FeatureError, RowLocation, suggestion
from ..._convert.layout import Column
from .base import FLOAT32_MAX, Encoder, Feature, Fitted, Input, numbers_of, values_of
from .options import require, require_count

# The ids that every categorical feature reserves, and the first id of a real value.
PADDING = 0
MISSING = 1
UNSEEN = 2
FIRST_ID = 3

MAX_INDICATOR_SIZE = 10_000
COMBINERS = ("sum", "mean", "sqrtn", "rnn", "lstm", "gru", "birnn", "bilstm", "bigru", "attention")


@dataclass(frozen=True, kw_only=True)
class Categorical(Feature):
    """A feature that gives int32 ids `(n,)`. Id 0 is padding, 1 is missing, 2 is unseen, and real values start at 3.

    An array column, or text with a `delimiter`, is multi-valued, and gives ids `(n, longest)` and `<name>_lengths`. The
    subclasses document the options. Of those, `dim`, `combiner` and `candidate` are only read by models.
    """

    delimiter: str | None = None
    length: int | None = None
    sequence: bool = False
    weights: str | None = None
    combiner: str = "mean"
    candidate: str | None = None
    indicator: bool = False
    dim: int | None = None
    shared: str | None = None
    known_only: bool = False

    _crossed_by_id: ClassVar[bool] = False  # Whether a cross that names this feature takes its ids, and not a column.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("delimiter", "weights", "shared", "candidate"):
            value = getattr(self, name)
            require(value is None or (isinstance(value, str) and value != ""), name, value, "some text")
        for name in ("sequence", "indicator", "known_only"):
            require(isinstance(getattr(self, name), bool), name, getattr(self, name), "true or false")
        require_count("length", self.length, optional=True, maximum=65_536)
        require_count("dim", self.dim, optional=True, maximum=65_536)
        require(self.combiner in COMBINERS, "combiner", self.combiner, f"one of {', '.join(COMBINERS)}")
        require(not (self.part and self.delimiter), "delimiter", self.delimiter, "left out for a part of a time")

    def _own_ids(self, fitted: Fitted) -> int:
        """Return the number of ids, without the reserved ones."""
        raise NotImplementedError

    def _is_elementwise(self, name: str, encoder: Encoder) -> bool:
        return not (name in encoder.multi or self.weights or self.indicator)

    def _owner(self, name: str) -> str:
        return self.shared or name

    def _source_columns(self, name: str, features: Mapping[str, Feature], indirect: bool) -> list[str]:
        return [self.column or name, *filter(None, [self.weights])]

    def _check_references(self, name: str, features: Mapping[str, Feature]) -> None:
        if self.candidate and (self.candidate == name or not isinstance(features.get(self.candidate), Categorical)):
            others = [other for other in features if other != name]
            raise FeatureError(
                f"feature {name!r} has the candidate {self.candidate!r}, which must be another categorical feature. "
                f"{suggestion(self.candidate, others)}"
            )
        if self.shared is None:
            return
        if self.shared not in features:
            raise FeatureError(
                f"feature {name!r} shares {self.shared!r}, which is not a feature. {suggestion(self.shared, features)}"
            )
        owner = features[self.shared]
        if type(owner) is not type(self) or owner._owner(self.shared) != self.shared or self.shared == name:
            raise FeatureError(f"feature {name!r} can share only with a {type(self).__name__} that shares no other.")
        # These options say how a feature reads its own column. All others belong to the ids, and so to their owner.
        own_options = ({field.name for field in dataclasses.fields(Categorical)} - {"dim"}) | {"columns"}
        for field in dataclasses.fields(self):
            agrees = getattr(self, field.name) in (field.default, getattr(owner, field.name))
            if not agrees and field.name not in own_options:
                raise FeatureError(f"feature {name!r} shares {self.shared!r}, so set {field.name} there alone.")

    def _is_multi(self, name: str, is_list: Callable[[str], bool]) -> bool:
        return bool(self.delimiter or self.sequence or self.length or is_list(self.column or name))

    def _inputs(self, name: str, encoder: Encoder) -> list[Input]:
        """List the inputs for the feature's values, followed by the one for its weights."""
        inputs = self._value_inputs(name, encoder)
        if self.weights:
            inputs.append(Input(self.weights, "weight", None, self.delimiter, name in encoder.multi))
        return inputs

    def _value_inputs(self, name: str, encoder: Encoder) -> list[Input]:
        return [Input(self.column or name, self._reads, self.part, self.delimiter, name in encoder.multi)]

    def _row_ids(self, name: str, encoder: Encoder, arrays: list[pa.Array]) -> np.ndarray:
        return ids_of(name, encoder, arrays[0])

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        if self.indicator:
            size = size_of(name, encoder)
            if size > MAX_INDICATOR_SIZE:
                raise FeatureError(
                    f"feature {name!r} has {size:,} ids, and an indicator at most {MAX_INDICATOR_SIZE:,}. "
                    "Leave indicator out to get ids, or keep fewer values."
                )
            return [Column(name, "float32", (size,))]
        widths = (self.length,) if name in encoder.multi else ()
        widest = (None,) * len(widths)
        columns = [Column(name, "int32", (), widths, widest)]
        if self.weights:
            columns.append(Column(f"{name}_weights", "float32", (), widths, widest))
        return columns

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        """Turn the values into ids, with any weights. `known_only` drops unknown ids before the lists are cut."""
        offsets: tuple[np.ndarray, ...] = ()
        if name in encoder.multi:
            lengths, arrays[0] = unnested(arrays[0])
            offsets = (offsets_of(lengths),)
        encoded = {name: Ragged(self._row_ids(name, encoder, arrays), offsets)}
        if self.weights:
            encoded[f"{name}_weights"] = Ragged(_weights(self.weights, arrays[-1], offsets, start), offsets)
        if self.known_only and offsets:
            is_known = encoded[name].values >= FIRST_ID
            kept_offsets = (offsets_of(is_known)[offsets[0]],)
            encoded = {key: Ragged(ragged.values[is_known], kept_offsets) for key, ragged in encoded.items()}
        encoded = {key: self._truncated(ragged) for key, ragged in encoded.items()}
        if self.indicator:
            return {name: _counts(encoded[name], encoded.get(f"{name}_weights"), size_of(name, encoder))}
        return encoded

    def _truncated(self, ragged: Ragged) -> Ragged:
        if not ragged.offsets or not self.length:
            return ragged
        (offsets,) = ragged.offsets
        lengths = np.diff(offsets)
        if lengths.max(initial=0) <= self.length:
            return ragged
        kept = np.minimum(lengths, self.length)
        starts = offsets[1:] - kept if self.sequence else offsets[:-1]
        return Ragged(ragged.values[concatenated_ranges(starts, kept)], (offsets_of(kept),))

    def _describe(self, name: str, encoder: Encoder) -> str:
        return f"{self.part or type(self).__name__.lower()} ({size_of(name, encoder) - FIRST_ID:,} buckets)"


def size_of(name: str, encoder: Encoder) -> int:
    """Return a categorical feature's number of ids, including the reserved ones."""
    owner, fitted = _owner_and_state(name, encoder)
    return FIRST_ID + owner._own_ids(fitted)


def ids_of(name: str, encoder: Encoder, array: pa.Array) -> np.ndarray:
    owner, fitted = _owner_and_state(name, encoder)
    return owner._mapped(fitted, values_of(array, owner._reads))


def _owner_and_state(name: str, encoder: Encoder) -> tuple[Categorical, Fitted]:
    owner_name = encoder.owner(name)
    owner = encoder.features[owner_name]
    assert isinstance(owner, Categorical)
    return owner, encoder.fitted.get(owner_name)


def _counts(ids: Ragged, weights: Ragged | None, size: int) -> Ragged:
    """Turn ids into an indicator `(rows, size)` of their counts, or of the sums of their weights."""
    rows = np.arange(ids.rows)
    if ids.offsets:
        rows = np.repeat(rows, np.diff(ids.offsets[0]))
    counts = np.zeros((ids.rows, size), np.float32)
    np.add.at(counts, (rows, ids.values), np.float32(1) if weights is None else weights.values)
    return Ragged(counts)


def _weights(column: str, array: pa.Array, offsets: tuple[np.ndarray, ...], start: RowLocation) -> np.ndarray:
    """Return a float32 weight for each value, with 1 for a missing weight. Raises `FeatureError`."""

    def error(row: int, problem: str) -> FeatureError:
        place = RowLocation(start.row + row, start.partition)
        return FeatureError(f"column {column!r} {problem} at {place}. Give one finite weight for each value.")

    if offsets:
        lengths, array = unnested(array)
        if (unequal := lengths != np.diff(offsets[0])).any():
            row = int(unequal.argmax())
            raise error(row, f"has {lengths[row]} weights for {np.diff(offsets[0])[row]} values")
    try:
        numbers = numbers_of(array.cast(pa.float64()))
    except pa.ArrowInvalid:
        index = first_failure(array, lambda part: part.cast(pa.float64()))
        raise error(row_of(index, offsets), f"holds {array[index].as_py()!r}") from None
    if (huge := np.abs(numbers) > FLOAT32_MAX).any():
        raise error(row_of(int(huge.argmax()), offsets), f"holds {numbers[huge][0]}")
    return np.where(np.isnan(numbers), 1, numbers + 0.0).astype(np.float32)
