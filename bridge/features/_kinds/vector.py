"""The feature for many numbers a row: an array of floats, or a vector of Spark ML."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import Ragged, offsets_of, row_of
from ..._arrow.vector_rows import blocks_of, cells_of, dense_values, vector_sizes
from ..._base.errors import ElementError, FeatureError, RowLocation
from ..._convert.layout import Column
from .base import FLOAT32_MAX, Encoder, Feature, Input, Sample, VectorSample
from .categorical import FIRST_ID
from .identity import Identity
from .numeric import MIN_SENTINEL, SCALES, Moments, Numeric, signed_log
from .options import MAX_IDS, require

MAX_DENSE_SIZE = 1 << 14
MIN_SPARSE_SIZE = 256
# The largest share of nonzeros in a sparse vector. Each needs a lookup, and so costs as much as many dense values.
SPARSE_SHARE = 1 / 16
MAX_NONZEROS = 1 << 15  # In one sparse row.


class VectorStatistics(NamedTuple):
    """The vectors' size, and the `Moments` of each element as float64 `(4, size)`, or None for sparse vectors."""

    size: int
    moments: np.ndarray | None


@dataclass(frozen=True, kw_only=True)
class Vector(Feature):
    """Turns arrays of numbers or Spark ML's vectors, all of one size, into float32 `(n, size)`.

    A null or empty row gives zeros, and a null or NaN element gives 0.

    A vector stays sparse if it has over 16,384 elements, or 256 or more of which at least 15/16 are zeros. It then
    gives ids `(n, longest)`, which are the nonzeros' indices plus 3, with `<name>_weights` and `<name>_lengths`. The
    weights are the values if `scale` is `"raw"`, and otherwise sign(x) log(1 + |x|).

    Args:
        column: The column to read, by default the one with the feature's name.
        part: Not supported for a vector.
        scale: `"raw"`, `"standardized"` or `"log"`. Each element is scaled as by a `Numeric` with that scale.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> frame = spark.sql("VALUES (array(1d, 10d)), (array(3d, 30d)) AS rows(v)")
        >>> features.fit(frame, {"v": features.Vector(scale="standardized")}).apply({"v": [3, 10]})["v"].tolist()
        [[1.0, -1.0]]
    """

    scale: str = "raw"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.scale in SCALES, "scale", self.scale, "standardized, raw or log")
        require(self.part is None, "part", self.part, "left out of a vector")

    def _is_multi(self, name: str, is_list: Callable[[str], bool]) -> bool:
        return True

    def _inputs(self, name: str, encoder: Encoder) -> list[Input]:
        return [Input(self.column or name, "vector", multi=True)]

    def _needs_sample(self) -> bool:
        return True

    def _fit(self, statistic: VectorSample) -> VectorStatistics:
        column, size, rows, weights = statistic
        if not 0 < size <= MAX_IDS:
            problem = f"vectors of {size:,} values, and the limit is {MAX_IDS:,}" if size else "no vector in any row"
            raise FeatureError(f"column {column!r} has {problem}. Correct it, or leave its feature out.")
        if size > MAX_DENSE_SIZE or (size >= MIN_SPARSE_SIZE and np.mean(rows != 0) <= SPARSE_SHARE):
            return VectorStatistics(size, None)
        numeric = Numeric(scale=self.scale)
        moments = [numeric._fit(_sample_of(values, weights)) for values in np.ascontiguousarray(rows.T)]
        return VectorStatistics(size, np.array(moments).T.copy())

    def _to_json(self, fitted: VectorStatistics) -> dict[str, object]:
        moments = None if fitted.moments is None else dict(zip(Moments._fields, fitted.moments.tolist(), strict=True))
        return {"size": fitted.size, "moments": moments}

    def _from_json(self, entry: Mapping[str, Any]) -> VectorStatistics:
        moments = None if entry["moments"] is None else np.array(Moments(**entry["moments"]))
        return VectorStatistics(entry["size"], moments)

    def _as_embedded(self, name: str, encoder: Encoder) -> Feature:
        size, moments = encoder.fitted[name]
        column = self.column or name
        return self if moments is not None else Identity(column, buckets=size, weights=column, combiner="sum")

    def _usual_range(self, name: str, encoder: Encoder) -> tuple[Any, Any] | None:
        moments = encoder.fitted[name].moments
        return None if moments is None else Numeric(scale=self.scale)._raw_range(Moments(*moments))

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        size, moments = encoder.fitted[name]
        if moments is not None:
            return [Column(name, "float32", (size,))]
        return [Column(name, "int32", (), (None,), (None,)), Column(f"{name}_weights", "float32", (), (None,), (None,))]

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        size, moments = encoder.fitted[name]
        try:
            is_present = _checked_sizes(arrays[0], size) > 0
            if moments is None:
                return dict(zip((name, f"{name}_weights"), self._sparse(arrays[0]), strict=True))
            present = self._scaled(dense_values(arrays[0]).reshape(-1, size), moments)
        except ElementError as error:
            place = start._replace(row=start.row + int(error.index))
            raise FeatureError(f"column {self.column or name!r} {error.problem} at {place}. {error.fix}") from None
        if is_present.all():
            return {name: Ragged(present)}
        rows = np.zeros((len(is_present), size), np.float32)
        rows[is_present] = present
        return {name: Ragged(rows)}

    def _scaled(self, rows: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Scale dense rows as `Numeric` would, a block at a time, with a fast path for blocks of ordinary values."""
        mean, deviation, _, _ = moments
        numeric = Numeric(scale=self.scale)
        limits = numeric._limits(Moments(*moments))
        scaled = np.empty(rows.shape, np.float32)
        for block in blocks_of(*rows.shape):
            values = rows[block].astype(np.float64)
            are_ordinary = values.min() > -MIN_SENTINEL and values.max() < MIN_SENTINEL  # and so not NaN
            if not are_ordinary or self.scale == "log":
                scaled[block] = numeric._scaled(values, Moments(*moments))
                continue
            if self.scale == "standardized":
                values -= mean
                with np.errstate(over="ignore"):
                    values /= deviation
                values.clip(*limits, out=values)
            np.add(values, 0.0, out=scaled[block], casting="same_kind")
        return scaled

    def _sparse(self, array: pa.Array) -> tuple[Ragged, Ragged]:
        """Return the ids and the weights of each row's nonzero values."""
        counts, indices, values = cells_of(array)
        is_kept = np.abs(values) > 0  # and so not NaN
        offsets = offsets_of(is_kept)[offsets_of(counts)]
        values = values[is_kept].astype(np.float64)
        if (is_huge := np.abs(values) > FLOAT32_MAX).any():
            row = row_of(int(is_huge.argmax()), [offsets])
            raise ElementError(row, f"holds {values[is_huge][0]}", "A sparse vector's values must fit float32.")
        if (is_long := np.diff(offsets) > MAX_NONZEROS).any():
            problem = f"has over {MAX_NONZEROS:,} values that aren't 0"
            raise ElementError(int(is_long.argmax()), problem, f"Reduce it to {MAX_DENSE_SIZE:,} places, as by PCA.")
        weights = values if self.scale == "raw" else signed_log(values)
        ids = indices[is_kept].astype(np.int32) + np.int32(FIRST_ID)
        return Ragged(ids, (offsets,)), Ragged(weights.astype(np.float32), (offsets,))

    def _describe(self, name: str, encoder: Encoder) -> str:
        size, moments = encoder.fitted[name]
        return f"vector ({size:,} numbers, {'sparse' if moments is None else self.scale})"


def _checked_sizes(array: pa.Array, size: int) -> np.ndarray:
    sizes = vector_sizes(array)
    if (is_wrong := (sizes != size) & (sizes > 0)).any():
        row = int(is_wrong.argmax())
        raise ElementError(
            row, f"has {sizes[row]:,} values", f"Its vectors have {size:,}. Pad or cut that one, or make it null."
        )
    return sizes


def _sample_of(values: np.ndarray, weights: np.ndarray) -> Sample:
    finite = np.flatnonzero(np.isfinite(values))
    order = finite[np.argsort(values[finite], kind="stable")]
    return Sample(values[order], weights[order])
