"""Helpers for Spark's sessions and DataFrames. Importing this module doesn't import pyspark."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, TypeGuard

import pyarrow as pa

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, SparkSession
    from pyspark.sql.types import StructType

KNOWN_VERSIONS = ("3.5.", "4.")  # the versions whose private calls have been checked
BATCH_BYTES = 64 << 20


def is_dataframe(source: object) -> TypeGuard[DataFrame]:
    """Return whether `source` is a Spark DataFrame, either classic or Connect."""
    return any(c.__name__ == "DataFrame" and c.__module__.startswith("pyspark.sql") for c in type(source).__mro__)


def is_connect(thing: SparkSession | Column) -> bool:
    return "connect" in type(thing).__module__


def session_setting(session: SparkSession, name: str) -> str | None:
    """Return a setting or its default, or None if it has neither or the platform hides it, as serverless ones do."""
    try:
        value = session.conf.get(name, None)
        return session.conf.get(name) if value is None and name.startswith("spark.sql.") else value
    except Exception:  # Each platform has an error of its own for this.
        return None


def is_local_master(session: SparkSession) -> bool:
    return bool(re.match(r"local($|\[)", session_setting(session, "spark.master") or ""))


def is_this_machine(session: SparkSession) -> bool:
    """Return whether the session's tasks are sure to see this process's disk."""
    return not is_connect(session) and is_local_master(session)


def is_known_version() -> bool:
    import pyspark

    return pyspark.__version__.startswith(KNOWN_VERSIONS)


def task_slots(session: SparkSession) -> int | None:
    """Return how many tasks can run at once, or None if unknown. Cores and GPUs count as for a barrier stage."""
    if is_connect(session) or not is_known_version():
        return None
    from py4j.protocol import Py4JError

    try:
        context = session.sparkContext._jsc.sc()
        return int(context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile()))
    except Py4JError:  # A shared cluster may refuse these calls.
        return None


def with_numbered_columns(frame: DataFrame) -> DataFrame:
    """Rename the columns to `c0`, `c1` and so on, so that no user's column name needs quoting."""
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def numbered_without_collation(frame: DataFrame) -> DataFrame:
    """Rename the columns to `c<i>`, and remove collations, under which different strings can be equal."""
    renamed = with_numbered_columns(frame)
    casts = {}
    for name, type in renamed.dtypes:
        if type.startswith(("string collate", "array<string collate")):
            form = "ARRAY<{}>" if type.startswith("array") else "{}"
            casts[name] = renamed[name].cast(form.format("BINARY")).cast(form.format("STRING"))
    return renamed.withColumns(casts) if casts else renamed


def dataframe_from_arrow(session: SparkSession, table: pa.Table, schema: StructType | None = None) -> DataFrame:
    """Create a DataFrame with exactly the values of an Arrow table, on Spark 3 or 4."""
    import pyspark
    from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

    if schema is None:
        small = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}
        fields = [field.with_type(small.get(field.type, field.type)) for field in table.schema]
        schema = from_arrow_schema(pa.schema(fields))
    table = _in_small_batches(table)
    if not pyspark.__version__.startswith("3."):
        return session.createDataFrame(table, schema)

    # Spark 3 accepts Arrow only through pandas, which would change values, so the batches are sent as bytes.
    layout = pa.schema([field.with_type(_nullable(field.type)) for field in to_arrow_schema(schema)])
    rows = [(batch.serialize().to_pybytes(),) for batch in table.cast(layout).to_batches()]

    def unpack(batches):  # type: ignore[no-untyped-def]  # pyspark inspects annotations
        yield from (pa.ipc.read_record_batch(cell.as_buffer(), layout) for batch in batches for cell in batch[0])

    return session.createDataFrame(rows, "batch binary").mapInArrow(unpack, schema)


def _in_small_batches(table: pa.Table) -> pa.Table:
    """Split a large table into batches of about `BATCH_BYTES`.

    Each batch is copied so that its offsets start at zero, because Spark's Arrow offsets have only 32 bits.
    """
    step = max(1, table.num_rows * BATCH_BYTES // max(table.nbytes, BATCH_BYTES))
    if step >= table.num_rows:
        return table
    batches = []
    for batch in table.to_batches(step):
        batches.append(pa.record_batch([pa.concat_arrays([column]) for column in batch.columns], batch.schema))
    return pa.Table.from_batches(batches)


def _nullable(type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(type):
        return pa.list_(_nullable(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _nullable(field.type)) for field in type])
    return type
