"""Steps on packed rows, with a shuffle between each two."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .packed import PackedRows, concat_packed

Step = Callable[[Iterator[PackedRows]], Iterable[PackedRows]]

RUN_BYTES = 8 << 20  # a step gets small buckets together, up to this size


class ShufflePipeline(Protocol):
    def shuffled(self, step: Step, dtype: np.dtype, *, whole: bool = True) -> ShufflePipeline:
        """A call of `step` gets all rows of some buckets, and gives rows of `dtype`.

        With `whole`, no bucket is divided between two of the parts that it gets. No part is empty.
        """

    def collect(self) -> Iterator[PackedRows]:
        """Run the steps. No part is empty."""


@dataclass(frozen=True)
class LocalShufflePipeline:
    """In this process, for so few rows that they are done before Spark would have started."""

    parts: Iterable[PackedRows]

    def shuffled(self, step: Step, dtype: np.dtype, *, whole: bool = True) -> ShufflePipeline:
        parts = list(self.collect())
        return LocalShufflePipeline(step(iter([concat_packed(parts)] if parts else [])))

    def collect(self) -> Iterator[PackedRows]:
        return (part for part in self.parts if len(part))


def collect_reports(flow: ShufflePipeline) -> list[bytes]:
    return [text for part in flow.collect() if part.tails is not None for text in part.tails.to_pylist()]
