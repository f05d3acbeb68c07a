"""A Spark DataFrame as a source: only the columns that a plan reads, by the first route that can carry them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from .._arrow.schema import field_at
from .._base.errors import ConversionError, Declined, suggestion
from .._base.spark import with_numbered_columns
from .arrow import arrow_route
from .bulk import BulkRoute
from .passthrough import passthrough_type
from .query import Query, uses_large_types
from .route import Mapper, Route, Task, slice_batches
from .scan import ScanRoute
from .source import Batches, Explanation, Paths
from .spark_types import arrow_schema, needs_stand_in, with_stand_ins

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import StructType

T = TypeVar("T")

SETTING = "spark.tensorspan.routes"
ROUTES: dict[str, Callable[[Query], Route]] = {"scan": ScanRoute, "bulk": BulkRoute, "arrow": arrow_route}


class SparkSource:
    """Without `tensor_forms`, no type gets a stand-in. See `arrow_schema`."""

    def __init__(self, frame: DataFrame, *, tensor_forms: bool = True) -> None:
        self.frame = frame
        self._tensor_forms = tensor_forms
        self.schema = arrow_schema(frame.schema, large=uses_large_types(frame), tensor_forms=tensor_forms)

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        self.check_ends()
        return _RoutedBatches(self._routes(paths, whole))

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        self.check_ends()
        return self._routes(paths).first(lambda route: route.run_in_tasks(task))

    def mapped(self, paths: Paths, mapper: Mapper, schema: StructType | str) -> DataFrame:
        """What `mapper` makes of each partition's batches, as a DataFrame that hasn't run."""
        return self._routes(paths).first(lambda route: route.mapped(mapper, schema))

    def scanned(self, paths: Paths, mapper: Mapper, schema: StructType) -> DataFrame:
        """The same by the route `scan` alone. Raises `Declined`."""
        if "scan" not in _allowed_routes(self.frame):
            raise Declined(f"{SETTING} leaves it out")
        return ScanRoute(self._routes(paths).query).mapped(mapper, schema)

    def check_ends(self) -> None:
        if self.frame.isStreaming:
            raise ConversionError("a streaming DataFrame has no end. Convert each micro-batch, in foreachBatch.")

    def arrives_as_it_is(self, position: int) -> bool:
        type = self.frame.schema[position].dataType
        return not needs_stand_in(type) and passthrough_type(type) == type

    def explain(self, paths: Paths) -> Explanation:
        routes = self._routes(paths)
        for name, route in routes:
            with routes.yielding(name):
                route.check()
                return Explanation(name, "\n".join(routes.reasons) or "The plan only picks from Parquet files.")
        raise routes.exhausted()

    def _routes(self, paths: Paths, whole: bool = True) -> _Routes:
        schema = pa.schema([field_at(self.schema, path) for path in paths])
        return _Routes(Query(self._select(paths), schema, whole))

    def _select(self, paths: Paths) -> DataFrame:
        """A new DataFrame with a column for each path. Going by position keeps users' names out of SQL."""
        fields = self.frame.schema.fields
        has_stand_ins = self._tensor_forms and any(needs_stand_in(fields[path[0]].dataType) for path in paths)
        as_they_are = not has_stand_ins and all(len(path) == 1 for path in paths)
        if as_they_are and [path[0] for path in paths] == list(range(len(fields))):
            return self.frame.alias("source")  # planned anew, so it sees today's tables, caches and settings
        renamed = with_numbered_columns(self.frame)
        if as_they_are:
            return renamed.selectExpr(*(f"c{path[0]}" for path in paths))
        return renamed.select(*self.columns_at(renamed, paths))

    def columns_at(self, renamed: DataFrame, paths: Paths) -> list[Column]:
        """Of `numbered(frame)`, as they cross Arrow."""
        fields = self.frame.schema.fields
        columns = []
        for index, (position, *steps) in enumerate(paths):
            column = renamed[f"c{position}"]
            field = fields[position]
            for step in steps:
                field = field.dataType[step]  # type: ignore[index]  # a path leads through structs only
                column = column.getField(field.name)
            if self._tensor_forms:
                column = with_stand_ins(column, field.dataType)
            columns.append(column.alias(f"c{index}"))
        return columns


class _Routes:
    """The routes that can start on a query, fastest first, and the reasons of those that were passed over."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.reasons: list[str] = []
        self._allowed = _allowed_routes(query.frame)

    def __iter__(self) -> Iterator[tuple[str, Route]]:
        for name, start in ROUTES.items():
            with self.yielding(name):
                if name not in self._allowed:
                    raise Declined(f"{SETTING} leaves it out")
                yield name, start(self.query)

    def first(self, action: Callable[[Route], T]) -> T:
        """Its result on the first route that doesn't decline."""
        for name, route in self:
            with self.yielding(name):
                return action(route)
        raise self.exhausted()

    @contextlib.contextmanager
    def yielding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Declined as reason:
            self.reasons.append(f"Not {name}: {reason}.")

    def exhausted(self) -> ConversionError:
        lines = ["no allowed route can read this DataFrame.", *self.reasons, f"Add arrow to {SETTING}, or unset it."]
        return ConversionError("\n".join(lines))


def _allowed_routes(frame: DataFrame) -> set[str]:
    setting = frame.sparkSession.conf.get(SETTING, None) or ""
    names = set(setting.lower().replace(",", " ").split())
    for name in names - ROUTES.keys():
        raise ConversionError(f"{SETTING} names {name!r}, which is no route. {suggestion(name, ROUTES)}")
    return names or set(ROUTES)


class _RoutedBatches:
    def __init__(self, routes: _Routes) -> None:
        self._routes = routes

    def cancel(self) -> None:
        self._routes.query.cancel()

    def __iter__(self) -> Generator[pa.RecordBatch, None, None]:
        # Only a scan declines after its first row, at a page or a value that the footers didn't announce. Its plan
        # gives the same rows in the same order every time, so the next route goes on from there.
        given = 0
        for name, route in self._routes:
            with self._routes.yielding(name), contextlib.closing(slice_batches(route.batches(), given)) as batches:
                for batch in batches:
                    given += batch.num_rows
                    yield batch
                return
        raise self._routes.exhausted()
