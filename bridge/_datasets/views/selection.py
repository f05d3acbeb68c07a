"""Some of a view's rows, picked by number or by a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..._convert.layout import Arrays
from .view import Reindexed, View, digest_of


class Selection(Reindexed):
    """The rows of `parent` at `indices`. If the parent is a mixture, these are rows of the draw that indexing shows."""

    def __init__(self, parent: View, indices: np.ndarray) -> None:
        self.parents = [parent.fixed()]
        self.size = len(indices)
        self.shown = f"a selection from {parent.shown}"
        self._indices = indices.astype(index_dtype(parent.size), copy=False)

    @property
    def root(self) -> View:
        return self.parents[0].root

    def rows_in_root(self, rows: np.ndarray, seed: int | None, epoch: int) -> np.ndarray:
        return self.parents[0].rows_in_root(self._indices.take(rows).astype(np.int64), seed, epoch)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of("select", self.parents[0].digest, self._indices)


def index_dtype(size: int) -> np.dtype:
    return np.dtype(np.uint32 if size <= 1 << 32 else np.int64)


def checked_rows(indices: slice | ArrayLike, size: int) -> np.ndarray:
    """Turn an integer, a slice, integers or a mask into int64 row numbers. Raises `TypeError` or `IndexError`."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(size))
    rows = np.asarray(indices)
    if rows.dtype == bool and rows.shape == (size,):
        return np.flatnonzero(rows)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"a dataset's rows are picked by an integer, a slice, integers or a mask of all rows, not {indices!r}. "
            "For one key, write dataset[:][key]."
        )
    outside = (rows >= size) | (rows < -size)
    if outside.any():
        raise IndexError(f"there is no row {rows[outside].flat[0]} in a dataset of {size} rows.")
    flat = rows.astype(np.int64).reshape(-1)
    return np.where(flat < 0, flat + size, flat)


def filtered(function: Callable[[Arrays], ArrayLike], keys: Sequence[str] | None, parent: View) -> Selection:
    """Select the rows for which `function` is true. It sees each row once, in order."""
    dtype = index_dtype(parent.size)
    kept = [np.zeros(0, dtype)]
    for rows, batch in parent.scan(keys):
        is_kept = np.asarray(function(batch))
        if is_kept.dtype != bool or is_kept.shape != rows.shape:
            raise ValueError(
                f"filter's function gave {is_kept.dtype} {is_kept.shape} for a batch of {len(rows)} rows. "
                "Return one boolean for each row, as in batch['label'] > 0."
            )
        kept.append(rows[is_kept].astype(dtype))
    return Selection(parent, np.concatenate(kept))
