"""Rows that a user's function makes from other rows when they are read."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ..._convert.layout import Arrays
from .view import Request, View, digest_of

MapFunction = Callable[[Arrays, np.random.Generator], Mapping[str, Any]]

DIGEST_ROWS = 64


class Mapped(View):
    """The results of `function`, which is called once for each of the `lanes` equal parts of a global batch.

    A lane has the same rows on any number of ranks, and so the same results.
    """

    def __init__(self, function: MapFunction, lanes: int, parent: View) -> None:
        self.parents = [parent]
        self.size = parent.size
        self.shown = f"a map of {parent.shown}"
        self._function = function
        self._lanes = lanes
        self._depth = sum(isinstance(view, Mapped) for view in parent.walk())  # Maps in a row draw other numbers.
        first_row = np.arange(min(self.size, 1))
        self._no_rows = {key: array[:0].copy() for key, array in self._read_lane(Request.of(first_row)).items()}

    @property
    def lanes(self) -> int:
        return min(self._lanes, super().lanes or self._lanes)

    def derive(self, make: Callable[[View], View]) -> View:
        return self.parents[0].derive(lambda parent: make(Mapped(self._function, self._lanes, parent)))

    def fixed(self) -> View:
        parent = self.parents[0].fixed()
        return self if parent is self.parents[0] else Mapped(self._function, self._lanes, parent)

    @functools.cached_property
    def digest(self) -> str:
        """Code can't be hashed together with all that it uses, so its results on some rows stand for it."""
        rows = np.unique(np.arange(DIGEST_ROWS) * self.size // DIGEST_ROWS)[: self.size]
        sample = self.read(Request.of(rows))
        return digest_of("map", self.parents[0].digest, self._lanes, list(sample), *sample.values())

    def read(self, request: Request) -> Arrays:
        if not len(request.rows):
            return dict(self._no_rows)
        request = request._replace(keys=None)
        first_slots = -(-np.arange(self._lanes + 1) * request.batch_size // self._lanes)
        edges = np.searchsorted(request.slots, first_slots).tolist()
        lanes = [slice(start, stop) for start, stop in pairwise(edges) if start < stop]
        lane_requests = [request._replace(rows=request.rows[lane], slots=request.slots[lane]) for lane in lanes]
        if self.parents[0].ragged_outputs:  # Those can't be sliced, so each lane is read by itself.
            results = [self._checked(self._read_lane(each)) for each in lane_requests]
            return {key: np.concatenate([result[key] for result in results]) for key in self._no_rows}

        whole = self.parents[0].read(request)
        batches = [{key: array[lane] for key, array in whole.items()} for lane in lanes]
        results = [self._checked(self._call(*pair)) for pair in zip(batches, lane_requests, strict=True)]

        key_of_slice = {id(array): key for batch in batches for key, array in batch.items()}

        def joined(key: str) -> np.ndarray:
            """Arrays that the function has only passed on are together already."""
            source = key_of_slice.get(id(results[0][key]), key)
            if all(result[key] is batch.get(source) for result, batch in zip(results, batches, strict=True)):
                return whole[source]
            return np.concatenate([result[key] for result in results])

        return {key: joined(key) for key in self._no_rows}

    def _read_lane(self, request: Request) -> Arrays:
        return self._call(self.parents[0].read(request), request)

    def _call(self, batch: Arrays, request: Request) -> Arrays:
        """Call the function, and check that it returns an array with an entry for each row under every key."""
        identity = f"{request.seed} {request.epoch} {self._depth} ".encode() + request.rows.tobytes()
        rng = np.random.default_rng(np.frombuffer(hashlib.sha256(identity).digest(), "<u4", count=4))
        result = self._function(dict(batch), rng)
        if not isinstance(result, Mapping) or not result:
            raise ValueError(
                f"map's function returned {result!r:.60}. Return a dict of arrays, as in batch | {{'x': x}}."
            )
        arrays = {key: np.asarray(value) for key, value in result.items()}
        for key, array in arrays.items():
            if array.shape[:1] != request.rows.shape:
                raise ValueError(
                    f"map's function returned {key!r} in the shape {array.shape}, for {len(request.rows)} row(s). "
                    "Return an entry for every row. To drop rows, use filter."
                )
            if array.dtype.kind in "UT":
                arrays[key] = array.astype(object)
        return arrays

    def _checked(self, result: Arrays) -> Arrays:
        """Raise `ValueError` unless the result has the keys, dtypes and shapes of the first row's."""
        for key in result.keys() | self._no_rows.keys():
            now, before = _form(result.get(key)), _form(self._no_rows.get(key))
            if now != before:
                raise ValueError(
                    f"map's function returned {key!r} as {_described(now)}, and for the first row as "
                    f"{_described(before)}. Return the same keys, dtypes and shapes for all rows."
                )
        return result


def _form(array: np.ndarray | None) -> tuple[np.dtype, tuple[int, ...]] | None:
    return None if array is None else (array.dtype, array.shape[1:])


def _described(form: tuple[np.dtype, tuple[int, ...]] | None) -> str:
    return "nothing" if form is None else f"{form[0]} {form[1]} a row"
