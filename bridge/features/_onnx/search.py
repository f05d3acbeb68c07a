"""Find where numbers lie among ascending boundaries. ONNX has no operator for that."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..._base.onnx_graph import Value

MAX_FANOUT = 40


def boundaries_reached(boundaries: Sequence[np.ndarray], numbers: Value) -> Value:
    """Count the boundaries at or below each of `numbers`, `(n, columns)`, as int32. NaN reaches none.

    `boundaries` has an array for each column, or one for all. They form a tree, and each step compares a number with
    all separators of one node.
    """
    size = max(map(len, boundaries)) + 1
    depth = max(math.ceil(math.log(size, MAX_FANOUT)), 1)
    fanout = next(fanout for fanout in range(1, MAX_FANOUT + 2) if fanout**depth >= size)
    leaves = np.full((len(boundaries), fanout**depth), np.nan)
    for row, own in zip(leaves, boundaries, strict=True):
        row[: len(own)] = own

    numbers = numbers.unsqueeze(-1)
    count = None
    for level in range(depth):
        step = fanout ** (depth - 1 - level)
        separators = leaves[:, step - 1 :: step].reshape(-1, fanout)  # the last boundary under each child of each node
        if count is None:
            count = (numbers >= separators).astype(np.int32).sum(-1)
        else:
            nodes = count + np.arange(len(boundaries)) * fanout**level
            count = count * fanout + (numbers >= nodes.take_from(separators)).astype(np.int32).sum(-1)
    assert count is not None
    return count
