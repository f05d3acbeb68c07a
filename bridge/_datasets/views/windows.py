"""Sliding windows over consecutive rows. Only the places where groups start are kept in memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ..._arrow.ragged import offsets_of
from ..._convert.layout import Arrays
from .view import Request, View, digest_of


class Windows(View):
    """Runs of `length` rows of `parent`, `stride` rows apart, within the groups of rows that have equal keys `by`."""

    def __init__(self, length: int, by: Sequence[str], stride: int, parent: View) -> None:
        for output in parent.ragged_outputs:
            raise ValueError(
                f"windows give every key an axis, and {output.name!r} is ragged. "
                "Materialize it with Tensor(pad=0), or leave it out."
            )
        self.parents = [parent]
        self.shown = f"windows of {parent.shown}"
        self._length = length
        self._stride = stride
        self._group_starts = _group_starts(parent, by) if by and parent.size else np.zeros(1, np.int64)
        group_sizes = np.diff(self._group_starts, append=parent.size)
        if group_sizes.max() < length:
            whose = f"the longest run of one {' and '.join(map(repr, by))}" if by else parent.shown
            raise ValueError(
                f"there is no window of {length:,} rows, since {whose} has {group_sizes.max():,}. "
                "Choose a shorter length."
            )
        self._first_windows = offsets_of(np.maximum((group_sizes - length) // stride + 1, 0))
        self.size = int(self._first_windows[-1])

    def read(self, request: Request) -> Arrays:
        windows = request.rows
        groups = np.searchsorted(self._first_windows, windows, "right") - 1
        starts = self._group_starts[groups] + (windows - self._first_windows[groups]) * self._stride
        rows = (starts[:, None] + np.arange(self._length)).ravel()
        arrays = self.parents[0].read(request._replace(rows=rows, slots=request.slots.repeat(self._length)))
        return {key: array.reshape(len(windows), self._length, *array.shape[1:]) for key, array in arrays.items()}

    @functools.cached_property
    def digest(self) -> str:
        return digest_of("windows", self.parents[0].digest, self._length, self._stride, self._group_starts)


def _group_starts(view: View, by: Sequence[str]) -> np.ndarray:
    """Return the rows at which the keys `by` change. Raises `ValueError` if a group comes twice."""
    known = view.no_rows()
    # With these, a null differs from its fill, and a text from the same text with zeros after it.
    companions = [f"{key}_{suffix}" for key in by for suffix in ("mask", "lengths") if f"{key}_{suffix}" in known]
    keys = [*by, *companions]
    starts = []
    group_keys = []  # for each chunk and key, the values of the groups that start there
    last_row = None
    for rows, batch in view.scan(keys):
        columns = [_comparable(batch[key]) for key in keys]
        is_start = np.zeros(len(rows), bool)
        for column in columns:
            is_start[1:] |= column[1:] != column[:-1]
        is_start[0] = [column[:1].tolist() for column in columns] != last_row
        last_row = [column[-1:].tolist() for column in columns]
        starts.append(rows[is_start])
        group_keys.append([column[is_start] for column in columns])
    all_starts = np.concatenate(starts)
    _check_groups_differ([np.concatenate(parts) for parts in zip(*group_keys, strict=True)], all_starts, by)
    return all_starts


def _comparable(array: np.ndarray) -> np.ndarray:
    """Return one value `(n,)` for each row. Numbers are compared by their bytes, so that NaN equals itself."""
    rows = array.reshape(len(array), -1)
    if array.dtype.hasobject:
        return array if array.ndim == 1 else np.array([repr(row) for row in rows.tolist()], object)
    if not rows.size:
        return np.zeros(len(array), bool)
    size = rows.shape[1] * array.itemsize
    return np.ascontiguousarray(rows).view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")[:, 0]


def _check_groups_differ(columns: Sequence[np.ndarray], starts: np.ndarray, by: Sequence[str]) -> None:
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], axis=1)
    _, firsts, groups = np.unique(_comparable(codes), return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
    if len(repeats):
        names = ", ".join(map(repr, by))
        raise ValueError(
            f"the rows of one {names} start at row {starts[firsts[groups[repeats[0]]]]:,}, and again at row "
            f"{starts[repeats[0]]:,}, so they are not in order.\n"
            f"Sort them before materialize, as with df.orderBy({names}, 'time')."
        )
