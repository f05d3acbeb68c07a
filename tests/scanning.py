"""Parquet files from three writers, and a check of the bridge against `collect()`."""

import duckdb
import pyarrow.parquet as pq
import pytest
from reference import assert_same, expected_arrays
from support import routes

from tensorspan import bridge
from tensorspan.bridge._base.spark import dataframe_from_arrow

every_writer = pytest.mark.parametrize("writer", ["spark", "pyarrow", "duckdb"])


def write(spark, writer, table, path, group_rows=None):
    """One file at `path`, or for Spark a folder with one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if writer == "spark":
        small = {"parquet.block.size": 1, "parquet.page.size.row.check.min": group_rows} if group_rows else {}
        dataframe_from_arrow(spark, table).coalesce(1).write.options(**small).parquet(str(path))
    elif writer == "pyarrow":
        pq.write_table(table, path, row_group_size=group_rows)
    else:
        duckdb.connect().from_arrow(table).write_parquet(str(path), row_group_size=group_rows or 122_880)
    return str(path)


def check(frame, route="scan", reason=""):
    """The frame takes that route, and gives Spark's rows. Returns them."""
    explained = bridge.explain(frame)
    assert explained.route == route and reason in explained.reason, explained
    rows = frame.collect()
    with routes(frame.sparkSession, route):  # so that no other route can help out
        assert_same(bridge.to_numpy(frame, fill=0, pad=0), expected_arrays(frame.schema, rows))
    return rows


def check_refused_by_spark(frame, message):
    for read in (frame.collect, lambda: bridge.to_numpy(frame, fill=0, pad=0)):
        with pytest.raises(Exception, match=message):
            read()
