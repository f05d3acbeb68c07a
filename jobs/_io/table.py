"""The request that tells the readers what a job needs, and the table that they return."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import pyarrow as pa

from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.internal import Task, feature_source

from .._artifacts.records import CsvOptions, ReadType
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import Data

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType

DataSource: TypeAlias = "DataFrame | str | os.PathLike[str]"  # a path, a glob, `table:NAME` or `sql:QUERY`


@dataclass(frozen=True)
class PassthroughColumns:
    """The input columns that a command copies to its output: those in `names`, or all if that is None.

    `format` is the output file's format, or None if the output is a folder or a table.
    """

    format: str | None
    names: Sequence[str] | None = None

    @property
    def has_times(self) -> bool:
        """Return whether the output format has types for dates and timestamps."""
        return self.format not in ("csv", "json")

    def includes(self, name: str) -> bool:
        return self.names is None or name in self.names


@dataclass(frozen=True)
class ReadRequest:
    """How a job needs its data to be read.

    `wants` says what the named columns are read as: "number", "time", "category", "text" or "any". The types of other
    columns are inferred if `others` is "infer", and stay text if it is "text". `expected` has names that a header
    should hold.
    """

    options: Data
    scratch: str
    console: Console
    expected: tuple[str, ...] = ()
    wants: Mapping[str, ReadType] = field(default_factory=dict)
    others: Literal["infer", "text"] = "infer"
    habits: CsvOptions = field(default_factory=CsvOptions)  # the training data's, when reading later files
    # If false, files may be read without the column `place`, which costs time and rules out the route `scan`.
    needs_order: bool = True
    carried: PassthroughColumns | None = None
    # Whether this read decides the types of the columns in `wants`, as `others="infer"` does for all columns.
    decides_types: bool = False

    @property
    def is_training(self) -> bool:
        """Return whether these rows train a new run. If not, they must be read as an existing run's rows were."""
        return self.decides_types or self.others == "infer"

    def cleans_column(self, name: str) -> bool:
        """Return whether a text column's cells are trimmed, and its words for a missing value become null."""
        return name in self.wants or (self.others == "infer" and name not in self.options.drop)

    def types_column(self, name: str) -> bool:
        """Return whether a text column may be cast to another type."""
        return self.cleans_column(name) and self.wants.get(name) != "text"

    def keeps_missing_words(self, name: str) -> bool:
        """Return whether "NA", "null" and the like are real values in a column that has stayed text."""
        if self.habits.missing_words_in_text:
            return False
        if self.wants.get(name) == "category" and not self.is_training:  # It wasn't text in training.
            return False
        label = self.options.every_label.get(name)
        is_yes_or_no = label is not None and label.task == "binary" and not isinstance(label.positive, str)
        return not is_yes_or_no


@dataclass(frozen=True)
class Table:
    """Rows that a job has read. The column `names[i]` is `c<i>` in `frame`, so that SQL never quotes a user's name.

    A table from text files also has `r<i>`, the cell as it was written. If the column is copied to the output, `r<i>`
    has a type that preserves its cells. A table from files may have `place`, which sorts the rows into the files'
    order.
    """

    frame: DataFrame
    names: tuple[str, ...]
    source: str
    partitions: frozenset[str] = frozenset()
    habits: CsvOptions = field(default_factory=CsvOptions)
    is_small: bool = False

    def column(self, name: str, role: str) -> str:
        """Return the name in `frame` of the user's column `name`. Raises as `position` does."""
        return f"c{self.position(name, role)}"

    def position(self, name: str, role: str) -> int:
        """Return a column's index. If it is absent or ambiguous, raise a `JobError`, in which `role` says its use."""
        if name not in self.names:
            hint = suggestion(name, self.names)
            if all(other == f"_c{index}" for index, other in enumerate(self.names)):
                hint = f"It seems to have no header, so its columns are _c0 to {self.names[-1]}. Or pass --header."
            elif len(self.names) == 1:
                hint = (
                    f"Its only column is {self.names[0][:80]!r}. If that is a title, pass --skip-rows with the number "
                    "of lines above the header. If it is several columns, name the --delimiter."
                )
            raise JobError(f"{self.source} has no column {name!r} {role}. {hint}")
        if self.names.count(name) > 1:
            raise JobError(f"{self.source} has {self.names.count(name)} columns called {name!r}. Rename all but one.")
        return self.names.index(name)

    @functools.cached_property
    def fields(self) -> dict[str, pa.Field]:
        return dict(zip(self.names, feature_source(self.frame).schema, strict=False))

    @functools.cached_property
    def arrow_types(self) -> dict[str, pa.DataType]:
        return {name: field.type for name, field in self.fields.items()}

    def type_of(self, name: str) -> DataType:
        return self.frame.schema[self.column(name, "to read")].dataType


def map_partitions_json(frame: DataFrame, task: Task, is_small: bool) -> list[Any]:
    """Run `task` on the Arrow batches of each partition, and return its JSON results, parsed.

    A small frame is processed on the driver as one partition, which is faster than starting a Python worker.
    """
    source = feature_source(frame)
    paths = [(index,) for index in range(len(source.schema))]
    reports = [task(source.read(paths, whole=True), None)] if is_small else source.run_in_tasks(paths, task)
    return [json.loads(report) for report in reports]


def collect_arrow(frame: DataFrame) -> pa.Table:
    source = feature_source(frame)
    batches = source.read([(index,) for index in range(len(source.schema))], whole=True)
    tables = [pa.table(batch.columns, names=frame.columns) for batch in batches]
    return pa.concat_tables(tables) if tables else source.schema.empty_table()
