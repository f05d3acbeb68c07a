"""Moments and quantiles that don't depend on partitioning, from a bounded sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._collect import to_numpy
from .._convert.spec import Tensor
from ._encode import Moments, signed_log
from ._kinds import Input

if TYPE_CHECKING:
    from ._spark_inputs import SparkInputs

SAMPLE_ROWS = 100_000


class Sample(NamedTuple):
    """Finite values in rising order, and how many rows each stands for."""

    values: np.ndarray
    weights: np.ndarray

    def moments(self, log: bool) -> Moments:
        if not len(self.values):
            return Moments(0.0, 1.0, 0.0, 0.0)
        values = signed_log(self.values) if log else self.values
        unit = 2.0 ** (math.frexp(np.abs(values).max())[1] - 1)  # so that no square overflows
        total = math.fsum(self.weights)
        mean = math.fsum(values / unit * self.weights) / total if values[0] < values[-1] else values[0] / unit
        deviation = math.sqrt(math.fsum(np.square(values / unit - mean) * self.weights) / total)
        return Moments(float(mean * unit), deviation * unit or 1.0, float(self.values[0]), float(self.values[-1]))

    def boundaries(self, quantiles: int) -> np.ndarray:
        """The value that follows each quantile, so that a very common value ends a bucket."""
        values, first = np.unique(self.values, return_index=True)
        below = np.cumsum(np.append(0.0, self.weights))
        wanted = below[-1] * np.arange(1, quantiles) / quantiles
        cuts = np.minimum(np.searchsorted(below[first], wanted), len(values) - 1)
        return values[np.unique(cuts[cuts > 0])]


def draw(inputs: SparkInputs, groups: Sequence[Sequence[Input]]) -> list[Sample]:
    """A sample for each group of inputs, in one pass. It is exact up to 100,000 distinct rows.

    Equal rows have equal hashes, so the rows with the smallest hashes could all be the same. Instead distinct
    rows are counted, and drawn by priority, count / hash (Duffield, Lund and Thorup's priority sampling).
    """
    from ._spark_inputs import number

    wanted = sorted({input for group in groups for input in group}, key=repr)
    names = {input: f"n{index}" for index, input in enumerate(wanted)}

    def finite(sql: str, type: object) -> str:
        return f"IF(abs({number(sql, type)}) < double('inf'), {number(sql, type)} + 0D, double('nan'))"

    columns = ", ".join(names.values())
    priority = f"count / (shiftrightunsigned(xxhash64({columns}), 11) + 1) * 9007199254740992D AS priority"
    distinct = inputs.frame.selectExpr(*(f"{inputs.mapped(i, finite)} AS {name}" for i, name in names.items()))
    ranked = distinct.groupBy(*names.values()).count().selectExpr("*", priority)
    top = ranked.orderBy(ranked["priority"].desc(), *names.values()).limit(SAMPLE_ROWS + 1)
    arrays = to_numpy(top, {name: Tensor(ragged=True) for name in top.columns})

    weights = arrays["count"].astype(np.float64)
    if len(weights) > SAMPLE_ROWS:
        weights = np.append(np.maximum(weights[:-1], arrays["priority"][-1]), 0)
    samples = []
    for group in groups:
        values = np.concatenate([arrays[names[input]] for input in group])
        repeats = [np.diff(arrays[f"{names[input]}_offsets"]) if input.multi else 1 for input in group]
        shares = np.concatenate([np.repeat(weights, count) for count in repeats])
        used = np.flatnonzero(~np.isnan(values) & (shares > 0))
        order = used[np.argsort(values[used], kind="stable")]
        samples.append(Sample(values[order], shares[order]))
    return samples
