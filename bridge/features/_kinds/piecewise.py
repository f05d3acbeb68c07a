"""The feature for the piecewise-linear encoding of Gorishniy et al. (2022, arXiv:2203.05556)."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import Ragged, offsets_of
from ..._base.errors import RowLocation
from ..._convert.layout import Column
from .base import Encoder, Feature, Sample, numbers_of
from .boundaries import MAX_STACKED_BOUNDARIES, boundaries_reached, stacked_boundaries
from .numeric import without_sentinels
from .options import require_count
from .quantiles import quantile_cuts

MISSING_POSITION = -1


class Pieces(NamedTuple):
    """The pieces of one feature, or of several stacked ones. Numbers are halved, so that no difference overflows.

    `starts` and `widths` have an entry for each piece. Each feature has `counts` of those, from the index `first` on.
    """

    low: np.ndarray
    high: np.ndarray
    boundaries: np.ndarray
    starts: np.ndarray
    widths: np.ndarray
    counts: np.ndarray
    first: np.ndarray


def pieces_of(knots: np.ndarray) -> Pieces:
    """Describe the pieces between `knots`. A single knot makes one piece, in which every position is 0."""
    halves = (knots if len(knots) > 1 else knots.repeat(2)) / 2
    widths = np.maximum(np.diff(halves), np.finfo(np.float64).tiny)
    return Pieces(halves[0], halves[-1], halves[1:-1], halves[:-1], widths, np.array(len(widths)), np.array(0))


@dataclass(frozen=True, kw_only=True)
class Piecewise(Feature):
    """Maps a number to its float32 position `(n,)` from 0 to 1, interpolating linearly between quantiles.

    Null and NaN give -1. A model learns a vector for each piece. It adds up the vectors of the pieces below the number,
    and a share of the one that the number is in. So close numbers get close vectors, and the column takes part in the
    pairwise terms.

    Args:
        column: The column to read, by default the one with the feature's name.
        part: The part of a time to read: `hour`, `weekday`, `day`, `month`, `year`, or `days` since 1970.
        pieces: The largest number of equally full pieces to fit.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> frame = spark.sql("VALUES (0), (1), (10), (1000) AS rows(x)")
        >>> features.fit(frame, {"x": features.Piecewise(pieces=2)}).apply({"x": [5, 505, None]})["x"].tolist()
        [0.25, 0.75, -1.0]
    """

    pieces: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("pieces", self.pieces, maximum=1024)

    def _needs_sample(self) -> bool:
        return True

    def _fit(self, statistic: Sample) -> np.ndarray:
        """Return the knots, which are the ends of the pieces."""
        sample = without_sentinels(statistic)
        if not len(sample.values):
            return np.zeros(1)
        return np.unique([sample.values[0], *quantile_cuts(sample, self.pieces), sample.values[-1]])

    def _to_json(self, fitted: np.ndarray) -> dict[str, object]:
        return {"knots": fitted.tolist()}

    def _from_json(self, entry: Mapping[str, Any]) -> np.ndarray:
        return np.array(entry["knots"], np.float64)

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        return [Column(name, "float32")]

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        return {name: Ragged(self._mapped(encoder.fitted[name], numbers_of(arrays[0])))}

    def _is_elementwise(self, name: str, encoder: Encoder) -> bool:
        return True

    def _mapped(self, fitted: np.ndarray | Pieces, values: np.ndarray) -> np.ndarray:
        # np.interp is avoided because its rounding depends on the processor.
        pieces = fitted if isinstance(fitted, Pieces) else pieces_of(fitted)
        within = np.minimum(np.maximum(values / 2, pieces.low), pieces.high)
        piece = boundaries_reached(pieces.boundaries, within)
        index = piece + pieces.first
        positions = (piece + (within - pieces.starts.take(index)) / pieces.widths.take(index)) / pieces.counts
        return np.where(np.isnan(values), MISSING_POSITION, positions).astype(np.float32)

    def _stack_key(self, fitted: np.ndarray) -> Hashable | None:
        return () if len(fitted) <= MAX_STACKED_BOUNDARIES else None

    def _stacked(self, states: Sequence[np.ndarray]) -> Pieces:
        low, high, boundaries, starts, widths, counts, _ = zip(*map(pieces_of, states), strict=True)
        return Pieces(
            np.array(low),
            np.array(high),
            stacked_boundaries(boundaries),
            np.concatenate(starts),
            np.concatenate(widths),
            np.array(counts),
            offsets_of(np.array(counts))[:-1],
        )

    def _describe(self, name: str, encoder: Encoder) -> str:
        return f"piecewise ({len(encoder.fitted[name]) - 1:,} pieces)"
