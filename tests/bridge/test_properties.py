"""Drawn schemas and values: every entry point agrees with `collect()`."""

import datetime
import decimal
import importlib.util
import inspect
import re

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_schema
from reference import assert_same, expected_arrays
from support import collected, routes

from tensorspan import bridge

TIMES = st.datetimes(datetime.datetime(1900, 1, 2), datetime.datetime(2200, 1, 1))
SPAN = datetime.timedelta(days=10_000)


def decimals(precision, scale):
    digits = st.integers(1 - 10**precision, 10**precision - 1)
    return T.DecimalType(precision, scale), digits.map(lambda n: decimal.Decimal(f"{n}e-{scale}"))


SCALARS = [
    (T.BooleanType(), st.booleans()),
    *(
        (type(), st.integers(-(2**bits), 2**bits - 1))
        for type, bits in [(T.ByteType, 7), (T.ShortType, 15), (T.IntegerType, 31), (T.LongType, 63)]
    ),
    (T.FloatType(), st.floats(width=32)),
    (T.DoubleType(), st.floats()),
    decimals(10, 2),
    decimals(38, 18),
    (T.StringType(), st.text(max_size=4)),
    (T.BinaryType(), st.binary(max_size=4)),
    (T.DateType(), TIMES.map(datetime.datetime.date)),
    (T.TimestampType(), TIMES.map(lambda time: time.replace(tzinfo=datetime.timezone.utc))),
    (T.TimestampNTZType(), TIMES),
    (T.DayTimeIntervalType(), st.timedeltas(-SPAN, SPAN)),
]


def nullable(values):
    return st.one_of(values, values, values, st.none())


def struct_of(fields):
    names = ["a", "b c", "é`", "d.e", *"fghijklmnop"]
    type = T.StructType([T.StructField(name, type) for name, (type, _) in zip(names, fields, strict=False)])
    return type, st.tuples(*(nullable(values) for _, values in fields))


def nest(inner):
    # One entry at most: collect() doesn't keep the order of a map.
    maps = inner.map(
        lambda t: (T.MapType(T.StringType(), t[0]), st.dictionaries(st.text(max_size=2), nullable(t[1]), max_size=1))
    )
    arrays = inner.map(lambda t: (T.ArrayType(t[0]), st.lists(nullable(t[1]), max_size=3)))
    return st.one_of(arrays, arrays, maps, st.lists(inner, min_size=1, max_size=2).map(struct_of))


@st.composite
def tables(draw):
    schema, row = struct_of(
        draw(st.lists(st.recursive(st.sampled_from(SCALARS), nest, max_leaves=3), min_size=2, max_size=4))
    )
    count = draw(st.sampled_from([7, 4, 1, 0]))
    return schema, draw(st.lists(row, min_size=count, max_size=count))


@st.composite
def wide_tables(draw):
    """A table with a column for every scalar type, nested at random. Spark's cost is per table, not per column."""
    schema, row = struct_of([draw(st.recursive(st.just(scalar), nest, max_leaves=2)) for scalar in SCALARS])
    count = draw(st.sampled_from([5, 1]))
    return schema, draw(st.lists(row, min_size=count, max_size=count))


def check_entry_points(source, schema, rows, folder, batch_size):
    options = {"fill": 1, "pad": -1}
    expected = expected_arrays(schema, rows, **options)
    assert_same(bridge.to_numpy(source, **options), expected)

    batches = list(bridge.stream(source, batch_size=batch_size, **options))
    starts = range(0, len(rows), batch_size)
    for start, batch in zip(starts, batches, strict=True):
        assert_same(batch, expected_arrays(schema, rows[start : start + batch_size], **options))

    bridge.materialize(source, folder, **options)
    picks = np.random.default_rng(0).integers(len(rows), size=5) if rows else np.zeros(0, int)
    assert_same(bridge.open(folder)[:], expected)
    assert_same(bridge.open(folder)[picks], {name: array[picks] for name, array in expected.items()})

    names = [field.name for field in schema if not re.search("date|time|interval", field.dataType.simpleString())]
    if names and importlib.util.find_spec("jax"):  # The oldest NumPy has no JAX.
        import jax

        with jax.enable_x64():
            arrays = bridge.to_jax(source, names, **options)
            assert_same(arrays, {key: array for key, array in expected.items() if key.startswith(tuple(names))})
    return expected


@settings(max_examples=4)
@given(wide_tables(), st.integers(1, 4))
def test_spark_agrees_with_collect(routed, tmp_path_factory, table, batch_size):
    schema, rows = table
    frame = routed.createDataFrame(rows, schema)
    expected = check_entry_points(frame, schema, frame.collect(), tmp_path_factory.mktemp("dataset"), batch_size)
    assert_same(bridge.to_numpy(bridge.to_spark(routed, expected), pad=-1), expected)


@settings(max_examples=4)
@given(wide_tables(), st.integers(1, 4))
def test_a_scan_agrees_with_collect(spark, tmp_path_factory, table, batch_size):
    schema, rows = table
    folder = tmp_path_factory.mktemp("scan")
    spark.createDataFrame(rows, schema).write.parquet(str(folder / "files"))
    frame = spark.read.parquet(str(folder / "files"))
    with routes(spark, "scan"):
        check_entry_points(frame, schema, frame.collect(), folder / "dataset", batch_size)


IN_UTC = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_schema).parameters else {}


@settings(max_examples=100)
@given(tables(), st.integers(1, 4), st.integers(0, 2))
def test_sliced_and_chunked_arrow_agrees_with_its_rows(tmp_path_factory, table, batch_size, skip):
    schema, rows = table
    row_type = pa.struct(to_arrow_schema(schema, **IN_UTC))
    arrow = pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(rows, row_type))])
    source = pa.Table.from_batches(arrow.slice(min(skip, len(rows))).to_batches(3), arrow.schema)
    check_entry_points(source, schema, rows[skip:], tmp_path_factory.mktemp("dataset"), batch_size)


def test_every_parquet_file_from_other_writers(spark, real_data):
    files = sorted(real_data.glob("parquet/*.parquet"))
    assert files
    for file in files:
        if spark.version < "4" and "byte_stream_split" in file.name:  # Spark 3.5 can't read that encoding
            continue
        frame = spark.read.parquet(str(file))
        # The values are collect()'s. It loses the order of a map's keys, so that comes from toArrow().
        values = frame.collect()
        columns = collected(frame).columns if values else []
        rows = [
            [_in_order(value, arrow.as_py()) for value, arrow in zip(row, cells, strict=True)]
            for row, cells in zip(values, zip(*columns, strict=True), strict=True)
        ]
        expected = expected_arrays(frame.schema, rows)
        for allowed in ("scan,bulk", "bulk", "arrow"):
            with routes(spark, allowed):
                assert_same(bridge.to_numpy(frame, fill=0, pad=0), expected)


def _in_order(value, ordered):
    if isinstance(value, dict):
        assert len(value) == len(ordered)
        return {key: _in_order(value[key], item) for key, item in ordered}
    if isinstance(value, list | tuple):
        items = ordered.values() if isinstance(ordered, dict) else ordered
        return [_in_order(a, b) for a, b in zip(value, items, strict=True)]
    return value
