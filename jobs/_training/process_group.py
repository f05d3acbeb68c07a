"""The processes that train together. Each makes the same calls, in the same order."""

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
        """Every process's array, of one shape, stacked by rank."""
        if self.size == 1:
            return array[None]
        # As bytes, since JAX would narrow 64-bit numbers.
        joined = multihost_utils.process_allgather(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return np.asarray(joined).view(array.dtype).reshape(self.size, *array.shape)

    def each(self, value: T) -> list[T]:
        """Every process's JSON value, by rank. No process gets past this before all have reached it."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = self.join(np.array([len(text)])).max()
        size = 256  # few sizes, since each is a program to compile
        while size < longest:
            size *= 16
        return [json.loads(row.tobytes()) for row in self.join(np.frombuffer(text.ljust(size), np.uint8))]

    def first(self, value: T) -> T:
        """Rank 0's, in the same way."""
        return self.each(value)[0]

    def wait(self) -> None:
        self.join(np.zeros(1, np.uint8))
