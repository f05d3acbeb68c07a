"""Where Arrow batches come from: a Spark DataFrame or any Arrow stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from .route import BatchStream, Task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Paths = Sequence[tuple[int, ...]]


class ArrowStream(Protocol):
    """A pyarrow table or reader, or a frame of pandas, Polars or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Rows: TypeAlias = "DataFrame | ArrowStream"  # what users give


class Explanation(NamedTuple):
    route: str
    reason: str


class Batches(Protocol):
    """One pass over a source. `cancel` may be called from any thread, and ends the work behind it."""

    def __iter__(self) -> BatchStream: ...
    def cancel(self) -> None: ...


class Source(Protocol):
    schema: pa.Schema

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        """Batches with a column for each path. Nothing runs until they are iterated.

        With `whole`, the caller needs all of them before it can go on, so the first may take longer.
        """

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        """Run `task` on each partition of those batches, where that partition lies, and return the reports."""

    def explain(self, paths: Paths) -> Explanation: ...
