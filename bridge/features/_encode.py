"""From keys and numbers to ids and floats. Executors and serving run this same code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow import lists as _lists
from .._arrow.ragged import Ragged, offsets_of, ranges, row_of
from .._arrow.values import first_failure, validity
from .._base.errors import Place
from ._kinds import (
    FIRST,
    MISSING,
    UNSEEN,
    Bucketized,
    Categorical,
    Crossed,
    Feature,
    FeatureError,
    Hashed,
    Identity,
    Input,
    Numeric,
    Vocabulary,
    crosses_ids,
)

LARGEST = float(np.finfo(np.float32).max)
MISSING_KEY = np.uint64(0x9E3779B97F4A7C15)


class Moments(NamedTuple):
    """Of a numeric feature: the mean and deviation after its log, if any, and the extremes before."""

    mean: float
    deviation: float
    low: float
    high: float


class KeyIndex:
    """The place of each key in a vocabulary. Keys are evenly spread, so their top bits nearly give their rank."""

    def __init__(self, keys: np.ndarray) -> None:
        keys = keys.view(np.uint64)
        order = np.argsort(keys, kind="stable")
        self._keys = np.append(keys[order], np.uint64(2**64 - 1))
        self._places = np.append(order, -1).astype(np.int32)
        bits = len(keys).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        counts = np.bincount((keys >> self._shift).view(np.int64), minlength=1 << bits)
        self._first = offsets_of(counts).astype(np.int32)

    def __len__(self) -> int:
        return len(self._keys) - 1

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Places, and -1 for keys that aren't there."""
        at = self._first.take((keys >> self._shift).view(np.int64))
        behind = np.flatnonzero(self._keys.take(at) < keys)
        while len(behind):
            at[behind] += 1
            behind = behind[self._keys[at[behind]] < keys[behind]]
        return np.where(self._keys.take(at) == keys, self._places.take(at), -1)


@dataclass(frozen=True)
class Encoder:
    """`fitted` has `Moments`, boundaries or a `KeyIndex`, under the name of the feature that owns them."""

    features: Mapping[str, Feature]
    multi: frozenset[str]
    fitted: Mapping[str, Any]

    def owner(self, name: str) -> str:
        return getattr(self.features[name], "shared", None) or name

    def inputs_of(self, name: str) -> list[Input]:
        """A feature's own inputs, and last its weights."""
        feature, multi = self.features[name], name in self.multi
        delimiter = getattr(feature, "delimiter", None)
        if isinstance(feature, Crossed):
            crossed = [(other, crosses_ids(self.features, other)) for other in feature.columns]
            own = [self.inputs_of(other)[0] if ids else Input(other, "key") for other, ids in crossed]
        else:
            want = "key" if isinstance(feature, Vocabulary | Hashed) else "number"
            own = [Input(feature.column or name, want, feature.part, delimiter, multi)]
        weights = getattr(feature, "weights", None)
        return [*own, Input(weights, "weight", None, delimiter, multi)] if weights else own

    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(input for name in self.features for input in self.inputs_of(name)))

    def size(self, name: str) -> int:
        """The number of ids, the reserved ones included."""
        owner = self.owner(name)
        feature: Any = self.features[owner]
        if isinstance(feature, Vocabulary):
            return FIRST + feature.oov_buckets + len(self.fitted[owner])
        return FIRST + (len(self.fitted[owner]) + 1 if isinstance(feature, Bucketized) else feature.buckets)

    def encode(self, arrays: Sequence[pa.Array], start: Place) -> dict[str, Ragged]:
        """`arrays` has int64 keys or float64 numbers, or lists of them, for each of `inputs()`."""
        given, out = dict(zip(self.inputs(), arrays, strict=True)), {}
        for name, feature in self.features.items():
            own = [given[input] for input in self.inputs_of(name)]
            if isinstance(feature, Numeric):
                out[name] = Ragged(_scaled(_numbers(own[0]), feature, self.fitted[name]))
            else:
                assert isinstance(feature, Categorical)
                out |= self._categorical(name, feature, own, start)
        return out

    def _categorical(self, name: str, feature: Categorical, own: list[pa.Array], start: Place) -> dict[str, Ragged]:
        offsets: tuple[np.ndarray, ...] = ()
        if name in self.multi:
            lengths, own[0] = _lists.unnested(own[0])
            offsets = (offsets_of(lengths),)
        parts = {name: self._cross(feature, own) if isinstance(feature, Crossed) else self._ids(name, own[0])}
        if feature.weights:
            parts[f"{name}_weights"] = _weights(feature.weights, own[-1], offsets, start)
        if offsets and feature.length and lengths.max(initial=0) > feature.length:
            kept = np.minimum(lengths, feature.length)
            items = ranges(offsets[0][1:] - kept if feature.sequence else offsets[0][:-1], kept)
            parts, offsets = {key: values[items] for key, values in parts.items()}, (offsets_of(kept),)
        if not feature.indicator:
            return {key: Ragged(values, offsets) for key, values in parts.items()}
        size, count = self.size(name), Ragged(parts[name], offsets).rows
        rows = np.repeat(np.arange(count), np.diff(offsets[0])) if offsets else np.arange(count)
        counts = np.zeros((count, size), np.float32)
        np.add.at(counts, (rows, parts[name]), parts.get(f"{name}_weights", np.float32(1)))
        return {name: Ragged(counts)}

    def _ids(self, name: str, array: pa.Array) -> np.ndarray:
        owner = self.owner(name)
        feature: Any = self.features[owner]
        if isinstance(feature, Bucketized | Identity):
            numbers = _numbers(array)
            if isinstance(feature, Bucketized):
                ids = FIRST + np.searchsorted(self.fitted[owner], numbers, "right")
            else:
                known = (numbers >= 0) & (numbers < feature.buckets) & (numbers == np.trunc(numbers))
                ids = np.where(known, numbers + FIRST, UNSEEN)
            return np.where(np.isnan(numbers), MISSING, ids).astype(np.int32)
        keys = _keys(array)
        if isinstance(feature, Hashed):
            ids = _bucket(keys, feature.buckets)
        else:
            places = self.fitted[owner].find(keys)
            unseen = _bucket(keys, feature.oov_buckets) if feature.oov_buckets else np.int32(UNSEEN)
            ids = np.where(places < 0, unseen, places + np.int32(FIRST + feature.oov_buckets))
        valid = validity(array)
        return ids if valid is None else np.where(valid, ids, np.int32(MISSING))

    def _cross(self, feature: Crossed, own: list[pa.Array]) -> np.ndarray:
        mixed = np.zeros(len(own[0]), np.uint64)
        for other, array in zip(feature.columns, own, strict=False):
            keys = self._ids(other, array).astype(np.uint64) if crosses_ids(self.features, other) else _keys(array)
            mixed = mix(mixed + MISSING_KEY ^ keys)
        return _bucket(mixed, feature.buckets)


def signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


def _scaled(numbers: np.ndarray, feature: Numeric, moments: Moments) -> np.ndarray:
    if not np.isfinite(numbers).all():
        default = np.nan if feature.default is None else feature.default
        numbers = np.nan_to_num(numbers, nan=default, posinf=moments.high, neginf=moments.low)
    if feature.scale != "raw":
        with np.errstate(over="ignore"):
            numbers = ((signed_log(numbers) if feature.scale == "log" else numbers) - moments.mean) / moments.deviation
    # Adding zero turns -0.0, which Spark doesn't always keep, into 0.0.
    return np.where(np.isnan(numbers), 0, numbers.clip(-LARGEST, LARGEST) + 0.0).astype(np.float32)


def _weights(column: str, array: pa.Array, offsets: tuple[np.ndarray, ...], start: Place) -> np.ndarray:
    def error(row: int, problem: str) -> FeatureError:
        place = Place(start.row + row, start.partition)
        return FeatureError(f"column {column!r} {problem} at {place}. Give one finite weight for each value.")

    if offsets:
        lengths, array = _lists.unnested(array)
        if (unequal := lengths != np.diff(offsets[0])).any():
            row = int(unequal.argmax())
            raise error(row, f"has {lengths[row]} weights for {np.diff(offsets[0])[row]} values")
    try:
        numbers = _numbers(array.cast(pa.float64()))
    except pa.ArrowInvalid:
        index = first_failure(array, lambda part: part.cast(pa.float64()))
        raise error(row_of(index, offsets), f"holds {array[index].as_py()!r}") from None
    if (huge := np.abs(numbers) > LARGEST).any():
        raise error(row_of(int(huge.argmax()), offsets), f"holds {numbers[huge][0]}")
    return np.where(np.isnan(numbers), 1, numbers + 0.0).astype(np.float32)


def _numbers(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)  # a null becomes NaN


def _keys(array: pa.Array) -> np.ndarray:
    filled = array.fill_null(int(MISSING_KEY.view(np.int64))) if array.null_count else array
    return filled.to_numpy().view(np.uint64)


def _bucket(keys: np.ndarray, buckets: int) -> np.ndarray:
    return (keys % np.uint64(buckets)).astype(np.int32) + np.int32(FIRST)


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
