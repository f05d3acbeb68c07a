"""Read the columns of a Spark DataFrame that a conversion needs, by the first route that doesn't decline."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from .._arrow.schema import field_at
from .._base.errors import ConversionError, Declined, suggestion
from .._base.spark import session_setting, with_numbered_columns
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
    """A Spark DataFrame as a `Source`.

    With `tensor_forms`, variants are read as JSON text and year-month intervals as months. See `arrow_schema`.
    """

    def __init__(self, frame: DataFrame, *, tensor_forms: bool = True) -> None:
        self.frame = frame
        self._tensor_forms = tensor_forms
        self.schema = arrow_schema(frame.schema, large=bool(uses_large_types(frame)), tensor_forms=tensor_forms)

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        self.check_ends()
        return _RoutedBatches(self._routes(paths, whole))

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        self.check_ends()
        return self._routes(paths).first(lambda route: route.run_in_tasks(task))

    def map_partitions(self, paths: Paths, mapper: Mapper, schema: StructType | str) -> DataFrame:
        """Return a lazy DataFrame of what `mapper` yields for each partition's batches."""
        return self._routes(paths).first(lambda route: route.map_partitions(mapper, schema))

    def map_by_scan(self, paths: Paths, mapper: Mapper, schema: StructType) -> DataFrame:
        """Like `map_partitions`, but only by the route `scan`. Raises `Declined`."""
        if "scan" not in _allowed_routes(self.frame):
            raise Declined(f"{SETTING} leaves it out")
        return ScanRoute(self._routes(paths).query).map_partitions(mapper, schema)

    def check_ends(self) -> None:
        """Raise `ConversionError` if the DataFrame is a stream."""
        if self.frame.isStreaming:
            raise ConversionError("a streaming DataFrame has no end. Convert each micro-batch, in foreachBatch.")

    def needs_no_cast(self, position: int) -> bool:
        """Return whether the column at `position` can cross Arrow without a cast to another type."""
        type = self.frame.schema[position].dataType
        return not needs_stand_in(type) and passthrough_type(type) == type

    def explain(self, paths: Paths) -> Explanation:
        routes = self._routes(paths)
        for name, route in routes:
            with routes.recording_decline(name):
                how = route.check()
                return Explanation(name, "\n".join([*routes.reasons, how]).strip())
        raise routes.no_route_error()

    def _routes(self, paths: Paths, whole: bool = True) -> _Routes:
        schema = pa.schema([field_at(self.schema, path) for path in paths])
        return _Routes(Query(self._select(paths), schema, whole, _allowed_routes(self.frame)))

    def _select(self, paths: Paths) -> DataFrame:
        """Return a new DataFrame with one column for each path. Selecting by position keeps users' names out of SQL."""
        fields = self.frame.schema.fields
        has_stand_ins = self._tensor_forms and any(needs_stand_in(fields[path[0]].dataType) for path in paths)
        is_plain_selection = not has_stand_ins and all(len(path) == 1 for path in paths)
        if is_plain_selection and [path[0] for path in paths] == list(range(len(fields))):
            # The alias makes Spark plan the query again, with the current tables, caches and settings.
            return self.frame.alias("source")
        renamed = with_numbered_columns(self.frame)
        if is_plain_selection:
            return renamed.selectExpr(*(f"c{path[0]}" for path in paths))
        return renamed.select(*self.columns_at(renamed, paths))

    def columns_at(self, renamed: DataFrame, paths: Paths) -> list[Column]:
        """Return a column expression for each path, in the type in which it crosses Arrow.

        `renamed` must be `with_numbered_columns(self.frame)`.
        """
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
    """Iterates over the routes that accept a query, fastest first, and records why the others declined."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.reasons: list[str] = []

    def __iter__(self) -> Iterator[tuple[str, Route]]:
        for name, start in ROUTES.items():
            with self.recording_decline(name):
                if name not in self.query.allowed_routes:
                    raise Declined(f"{SETTING} leaves it out")
                yield name, start(self.query)

    def first(self, action: Callable[[Route], T]) -> T:
        """Return the result of `action` on the first route that doesn't decline."""
        for name, route in self:
            with self.recording_decline(name):
                return action(route)
        raise self.no_route_error()

    @contextlib.contextmanager
    def recording_decline(self, name: str) -> Iterator[None]:
        """Suppress `Declined` and record its reason, so that the caller's loop goes on to the next route."""
        try:
            yield
        except Declined as reason:
            self.reasons.append(f"Not {name}: {reason}.")

    def no_route_error(self) -> ConversionError:
        if "arrow" in self.query.allowed_routes:
            fix = f"Set {SETTING} to arrow."
        else:
            fix = f"Add arrow to {SETTING}, or unset it."
        return ConversionError("\n".join(["no allowed route can read this DataFrame.", *self.reasons, fix]))


def _allowed_routes(frame: DataFrame) -> set[str]:
    setting = session_setting(frame.sparkSession, SETTING) or ""
    names = set(setting.lower().replace(",", " ").split())
    for name in names - ROUTES.keys():
        raise ConversionError(f"{SETTING} names {name!r}, which is not a route. {suggestion(name, ROUTES)}")
    return names or set(ROUTES)


class _RoutedBatches:
    def __init__(self, routes: _Routes) -> None:
        self._routes = routes

    def cancel(self) -> None:
        self._routes.query.cancel()

    def __iter__(self) -> Generator[pa.RecordBatch, None, None]:
        # Only a scan can decline after its first row, at a page or a value that the footers didn't reveal. Its plan
        # gives the same rows in the same order every time, so the next route skips the rows that were already yielded.
        rows_yielded = 0
        for name, route in self._routes:
            if rows_yielded and not route.shares_plan:
                self._routes.reasons.append(f"Not {name}: it can't go on from row {rows_yielded:,}.")
                continue
            with (
                self._routes.recording_decline(name),
                contextlib.closing(slice_batches(route.batches(), rows_yielded)) as batches,
            ):
                for batch in batches:
                    rows_yielded += batch.num_rows
                    yield batch
                return
        raise self._routes.no_route_error()
