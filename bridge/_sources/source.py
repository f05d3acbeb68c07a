"""The interface of a source of Arrow batches, which is a Spark DataFrame or any Arrow stream.

A path picks a column: it is the position of a top-level column, followed by the positions of any struct fields.
"""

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


Rows: TypeAlias = "DataFrame | ArrowStream"  # what users pass as a source


class Explanation(NamedTuple):
    route: str
    reason: str


class Batches(Protocol):
    """One pass over a source. Any thread may call `cancel`, which stops the work that produces the batches."""

    def __iter__(self) -> BatchStream: ...
    def cancel(self) -> None: ...


class Source(Protocol):
    schema: pa.Schema

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        """Return batches with one column for each path. Nothing runs until they are iterated.

        `whole` says that the caller needs all batches before it can go on, so the first one may take longer.
        """

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        """Run `task` on each partition of those batches, wherever that partition is, and return the reports."""

    def explain(self, paths: Paths) -> Explanation: ...
