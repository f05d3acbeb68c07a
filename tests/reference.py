"""What the bridge should give, worked out in plain Python from rows that `collect()` gave."""

import datetime

import numpy as np
from pyspark.ml.linalg import MatrixUDT, VectorUDT
from pyspark.sql import types as T

DTYPES = {
    T.BooleanType: "bool",
    T.ByteType: "int8",
    T.ShortType: "int16",
    T.IntegerType: "int32",
    T.LongType: "int64",
    T.FloatType: "float32",
    T.DoubleType: "float64",
    T.DecimalType: "float64",
    T.NullType: "float64",
    T.DateType: "datetime64[D]",
    T.TimestampType: "datetime64[us]",
    T.TimestampNTZType: "datetime64[us]",
    T.DayTimeIntervalType: "timedelta64[us]",
}


def leaves(name, type, values, depth=0):
    """(name, type, values nested `depth` deep below the row, depth)"""

    def mapped(function, items=values, level=depth):
        return [mapped(function, item, level - 1) if level else function(item) for item in items]

    if isinstance(type, T.StructType):
        for index, field in enumerate(type):
            yield from leaves(f"{name}.{field.name}", field.dataType, mapped(lambda v, i=index: v and v[i]), depth)
    elif isinstance(type, T.ArrayType):
        yield from leaves(name, type.elementType, mapped(lambda v: v or []), depth + 1)
    elif isinstance(type, T.MapType):
        yield from leaves(f"{name}.keys", type.keyType, mapped(lambda v: list(v or {})), depth + 1)
        yield from leaves(f"{name}.values", type.valueType, mapped(lambda v: list((v or {}).values())), depth + 1)
    elif isinstance(type, T.StringType | T.BinaryType):
        yield name, "uint8", mapped(lambda v: list(v.encode() if isinstance(v, str) else v or b"")), depth + 1
    elif isinstance(type, T.TimestampType):
        yield (
            name,
            DTYPES[T.TimestampType],
            mapped(lambda v: v and v.astimezone(datetime.timezone.utc).replace(tzinfo=None)),
            depth,
        )
    else:
        assert not isinstance(type, VectorUDT | MatrixUDT)
        yield name, DTYPES[type.__class__], values, depth


def expected_arrays(schema, rows, fill=0, pad=0):
    expected = {}
    for index, field in enumerate(schema):
        for name, dtype, values, depth in leaves(field.name, field.dataType, [row[index] for row in rows]):
            timed = np.dtype(dtype).kind in "mM"
            items, shape = [((row,), value) for row, value in enumerate(values)], (len(rows),)
            for level in range(depth):
                lengths = expected[f"{name}_lengths" + (f"_{level + 1}" if level else "")] = np.zeros(shape, np.int64)
                for place, value in items:
                    lengths[place] = len(value)
                shape = (*shape, lengths.max(initial=0))
                items = [((*place, i), item) for place, value in items for i, item in enumerate(value)]
            expected[name] = np.full(shape, "NaT" if timed else 0 if dtype in ("uint8", "bool") else pad, dtype)
            for place, value in items:
                expected[name][place] = ("NaT" if timed else fill) if value is None else value
    return expected


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        found = np.asarray(actual[name])
        assert (found.dtype, found.shape) == (array.dtype, array.shape), name
        np.testing.assert_array_equal(found, array, name)
