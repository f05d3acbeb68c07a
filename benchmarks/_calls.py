"""The bridge's calls that the benchmarks of conversion time, and their peer."""

from __future__ import annotations

import collections
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
from _tables import Case

from tensorspan import bridge

PEER = "`toArrow`, then NumPy"

Calls = dict[str, Callable[[], object]]


def peer_call(frame: Any, case: Case) -> Callable[[], object]:
    """Each call plans its query anew, as ours do. A DataFrame that has run would keep its plan and its files."""
    return lambda: case.from_arrow(frame.alias("again").toArrow())


def our_calls(frame: Any, case: Case, folder: str, is_ordered: bool = True) -> Calls:
    """Check the result against the peer's first. If the table's order varies, compare the sums of the bytes."""

    def materialize() -> None:
        bridge.materialize(frame, f"{folder}/dataset", case.spec)
        shutil.rmtree(f"{folder}/dataset")

    ours = bridge.to_numpy(frame, case.spec)
    for key, theirs in case.from_arrow(frame.toArrow()).items():
        if is_ordered:
            assert np.array_equal(ours[key], theirs)
        elif not key.endswith("_offsets"):
            assert _byte_sum(ours[key]) == _byte_sum(theirs)
    return {
        "`to_numpy`": lambda: bridge.to_numpy(frame, case.spec),
        "`stream`": lambda: collections.deque(bridge.stream(frame, case.spec, batch_size=4096), 0),
        "`materialize`": materialize,
    }


def _byte_sum(array: np.ndarray) -> int:
    return int(array.view(np.uint8).sum(dtype=np.int64))
