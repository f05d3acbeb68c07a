"""Pipelines of steps on packed rows, with a shuffle between one step and the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .packed import PackedRows, concat_packed

Step = Callable[[Iterator[PackedRows]], Iterable[PackedRows]]

RUN_BYTES = 8 << 20  # Small buckets are passed to a step together, up to this size.


class ShufflePipeline(Protocol):
    """A lazy sequence of steps. Each step assigns its rows to buckets, by which they are shuffled to the next."""

    def shuffled(self, step: Step, dtype: np.dtype, *, whole: bool = True) -> ShufflePipeline:
        """Add a shuffle and a step. Each call of `step` gets all rows of some buckets, and yields rows of `dtype`.

        The step gets its rows in parts, none of which is empty. With `whole`, no bucket is split between two parts.
        """

    def collect(self) -> Iterator[PackedRows]:
        """Run the steps, and yield the last one's rows on the driver. No part is empty."""


@dataclass(frozen=True)
class LocalShufflePipeline:
    """Runs the steps in this process, for inputs so small that they finish before a Spark job would start."""

    parts: Iterable[PackedRows]

    def shuffled(self, step: Step, dtype: np.dtype, *, whole: bool = True) -> ShufflePipeline:
        parts = list(self.collect())
        return LocalShufflePipeline(step(iter([concat_packed(parts)] if parts else [])))

    def collect(self) -> Iterator[PackedRows]:
        return (part for part in self.parts if len(part))


def collect_reports(flow: ShufflePipeline) -> list[bytes]:
    """Run a pipeline whose last step yields `report`s, and return their texts."""
    return [text for part in flow.collect() if part.tails is not None for text in part.tails.to_pylist()]
