"""Work on padded lists: a tensor `(n, width)`, and a mask of its real items."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._base.onnx_graph import Value


class Items(NamedTuple):
    """A column's values `(n, width)`. `is_real` is None for a column with one value in each row."""

    values: Value
    is_real: Value | None


def padded_list(values: Value, lengths: Value, fill: Any) -> Items:
    """Add a column of padding, so that no width is 0, and overwrite whatever lies past each row's length."""
    values = values.padded(fill)
    is_real = values.graph.arange(values.shape(1)) < lengths.unsqueeze(1)
    return Items(values.keep(is_real, fill), is_real)


def truncated(is_kept: Value, length: int, keeps_last: bool) -> Value:
    return is_kept & (is_kept.astype(np.int64).cumsum(1, reverse=keeps_last) <= length)


def compacted(values: Value, is_kept: Value, width: Value) -> Value:
    """Move the kept numbers to the front of rows of this `width`, an int64 vector of one size, and pad with zeros."""
    graph = values.graph
    places = is_kept.astype(np.int64).cumsum(1).keep(is_kept, 0)  # All other values land in column 0, which is cut off.
    zeros = graph.full(graph.concatenate([values.shape(end=1), width + 1], axis=0), 0, values.dtype)
    return zeros.op("ScatterElements", places, values, axis=1).slice(1, 1)


def counts(ids: Value, weights: Value, size: int) -> Value:
    """Sum the weights of each row's ids into an indicator `(n, size)`."""
    graph = ids.graph
    zeros = graph.full(graph.concatenate([ids.shape(end=1), [size]], axis=0), 0, np.float32)
    return zeros.op("ScatterElements", ids, weights, axis=1, reduction="add")
