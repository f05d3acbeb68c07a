"""Pipelines of NumPy steps on packed rows, with a shuffle between one step and the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from .packed import PackedRows, concat_packed


class Report(NamedTuple):
    """A small result that a step sends to the driver, past any later steps. It holds built-in and NumPy types only."""

    name: str
    value: Any


StepOutput = PackedRows | Report
Step = Callable[[Iterator[PackedRows]], Iterable[StepOutput]]
Reports = defaultdict[str, list[Any]]  # The reports' values by name, in no particular order.


class ShufflePipeline(Protocol):
    """A sequence of steps. Each step assigns its rows to buckets, by which they are shuffled to the next."""

    @property
    def partitions(self) -> int | None:
        """How many calls of a step share the buckets after a shuffle, or None if that is unknown."""

    def shuffled(self, dtype: np.dtype, step: Step, *, whole_buckets: bool = True) -> ShufflePipeline:
        """Shuffle the last step's rows, which have `dtype`, to a new step. Each call of it gets some buckets' rows.

        The step gets its rows in parts, none of which is empty. With `whole_buckets`, no bucket is split between parts.
        """

    def collect_rows(self, dtype: np.dtype) -> Iterator[PackedRows]:
        """Run the steps, and yield the last one's rows, which have `dtype`. No part is empty."""

    def collect_reports(self) -> Reports:
        """Run the steps, of which the last one yields no rows, and return the reports of all."""


@dataclass(frozen=True)
class LocalShufflePipeline:
    """Runs the steps in this process, where one step's rows go straight to the next. It is for small inputs."""

    outputs: Iterable[StepOutput]
    partitions: ClassVar[int] = 1

    def shuffled(self, dtype: np.dtype, step: Step, *, whole_buckets: bool = True) -> ShufflePipeline:
        outputs = list(self.outputs)
        reports = [output for output in outputs if isinstance(output, Report)]
        parts = list(_rows_among(outputs))
        all_rows = [concat_packed(parts)] if parts else []
        return LocalShufflePipeline([*reports, *step(iter(all_rows))])

    def collect_rows(self, dtype: np.dtype) -> Iterator[PackedRows]:
        return _rows_among(self.outputs)

    def collect_reports(self) -> Reports:
        return reports_by_name(output for output in self.outputs if isinstance(output, Report))


def reports_by_name(reports: Iterable[Report]) -> Reports:
    by_name: Reports = defaultdict(list)
    for name, value in reports:
        by_name[name].append(value)
    return by_name


def _rows_among(outputs: Iterable[StepOutput]) -> Iterator[PackedRows]:
    return (output for output in outputs if isinstance(output, PackedRows) and len(output))
