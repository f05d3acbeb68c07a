"""Exchange values among the processes that train together. Each must make the same calls, in the same order."""

from __future__ import annotations

import json
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


class ProcessGroup:
    def __init__(self) -> None:
        self.rank = jax.process_index()
        self.size = jax.process_count()
        self.shard = (self.rank, self.size)

    def join(self, array: np.ndarray) -> np.ndarray:
        """All-gather an array that has the same shape in every process, and stack the results by rank."""
        if self.size == 1:
            return array[None]
        # The array travels as bytes, because JAX would narrow 64-bit numbers.
        joined = multihost_utils.process_allgather(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return np.asarray(joined).view(array.dtype).reshape(self.size, *array.shape)

    def each(self, value: T) -> list[T]:
        """All-gather a JSON value, as a list by rank. No process continues until all have called this."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = self.join(np.array([len(text)])).max()
        size = 256  # Padding to one of a few sizes limits how many programs are compiled.
        while size < longest:
            size *= 16
        return [json.loads(row.tobytes()) for row in self.join(np.frombuffer(text.ljust(size), np.uint8))]

    def first(self, value: T) -> T:
        """Return the JSON value of rank 0 in every process."""
        return self.each(value)[0]

    def wait(self) -> None:
        """Block until every process has called this."""
        self.join(np.zeros(1, np.uint8))
