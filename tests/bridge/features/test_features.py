import collections
import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from fitting import fit_table
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same
from support import TESTS, collected, needs_spark_4

from tensorspan import bridge
from tensorspan.bridge import features
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge.features import (
    Bucketized,
    Crossed,
    FeatureError,
    Hashed,
    Identity,
    Numeric,
    Vocabulary,
    _counting,
    _sample,
)

NAN, INF = float("nan"), float("inf")
PADDING, MISSING, UNSEEN = 0, 1, 2

TRAINING = {
    "city": ["oslo", "rome", "oslo", "bern", "rome", "oslo", None, "007"],
    "x": [1.0, 2.0, 3.0, 4.0, 5.0, None, NAN, INF],
    "n": [0, 1, 2, 3, 0, 1, 2, 3],
    "tags": ["a|b", "b", None, "", " c | b ", "a", "a", "b"],
    "history": [[1, 2], [2], [], None, [3, 2, 1], [9], [9], [9]],
}


@pytest.fixture(scope="module")
def frame(spark):
    return dataframe_from_arrow(spark, pa.table(TRAINING))


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def test_vocabularies_go_by_count_and_then_by_value(frame):
    transform = features.fit(
        frame,
        {
            "city": Vocabulary(),
            "common": Vocabulary("city", min_count=2),
            "top": Vocabulary("city", max_size=3),
            "oov": Vocabulary("city", max_size=1, oov_buckets=2),
            "listed": Vocabulary("city", values=["bern", 7]),
        },
    )
    assert transform.vocabulary("city").to_pydict() == {"id": [3, 4, 5, 6], "value": ["oslo", "rome", "007", "bern"]}
    assert transform.sizes == {"city": 7, "common": 5, "top": 6, "oov": 6, "listed": 5}
    assert lists(transform.apply({"city": ["oslo", "bern", "007", "7", None]})) == {
        "city": [3, 6, 5, UNSEEN, MISSING],
        "common": [3, UNSEEN, UNSEEN, UNSEEN, MISSING],
        "top": [3, UNSEEN, 5, UNSEEN, MISSING],
        "oov": [5, *(3 + xxhash.xxh64_intdigest(text, 42) % 2 for text in (b"bern", b"007", b"7")), MISSING],
        "listed": [UNSEEN, 3, UNSEEN, 4, MISSING],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_file(tmp_path, encoding):
    file = tmp_path / "cities.txt"
    file.write_bytes("zürich\r\n\r\n oslo \r\n".encode(encoding))
    transform = fit_table(TRAINING, {"city": Vocabulary(file=file)})
    assert transform.apply({"city": ["oslo", "zürich"]})["city"].tolist() == [4, 3]
    file.write_text("a\nb\na\n")
    with pytest.raises(FeatureError, match="entry 3 of its vocabulary is 'a', for the second time"):
        fit_table(TRAINING, {"city": Vocabulary(file=file)})


def test_numbers_and_their_missing_and_infinite_values():
    definitions = {
        "x": Numeric(),
        "raw": Numeric("x", scale="raw", default=-1),
        "log": Numeric("x", scale="log"),
        "cut": Bucketized("x", boundaries=[2, 4]),
        "halves": Bucketized("x", quantiles=2),
        "same": Identity("x", buckets=3),
    }
    out = fit_table(TRAINING, definitions).apply(pa.table({"x": [2.0, 3.5, None, NAN, INF, -INF]}))
    seen, filled, logs = np.arange(1.0, 6), np.array([2, 3.5, NAN, NAN, 5, 1]), np.log1p(np.arange(1.0, 6))
    np.testing.assert_allclose(out.pop("x"), np.nan_to_num((filled - seen.mean()) / seen.std()), rtol=1e-6)
    np.testing.assert_allclose(out.pop("log"), np.nan_to_num((np.log1p(filled) - logs.mean()) / logs.std()), rtol=1e-6)
    assert lists(out) == {
        "raw": [2, 3.5, -1, -1, 5, 1],
        "cut": [4, 4, MISSING, MISSING, 5, 3],
        "halves": [3, 3, MISSING, MISSING, 4, 3],
        "same": [5, UNSEEN, MISSING, MISSING, UNSEEN, UNSEEN],
    }


def test_several_values_a_row():
    transform = fit_table(
        TRAINING | {"w": TRAINING["history"]},
        {
            "tags": Vocabulary(delimiter="|"),
            "hot": Vocabulary("tags", delimiter="|", indicator=True),
            "last": Identity("history", buckets=9, sequence=True, length=2, weights="w"),
            "first": Identity("history", buckets=9, length=1),
        },
    )
    assert lists(
        transform.apply({"tags": ["a | z|a", None], "history": [[4, 5, None], []], "w": [[1, 2, None], []]})
    ) == {
        "tags": [[4, UNSEEN, 4], [PADDING] * 3],
        "tags_lengths": [3, 0],
        "hot": [[0, 0, 1, 0, 2, 0], [0] * 6],
        "last": [[8, MISSING], [PADDING] * 2],
        "last_lengths": [2, 0],
        "last_weights": [[2, 1], [0, 0]],
        "last_weights_lengths": [2, 0],
        "first": [[7], [PADDING]],
        "first_lengths": [1, 0],
    }
    with pytest.raises(FeatureError, match="'w' has 1 weights for 2 values at row 0"):
        transform.apply({"tags": "", "history": [1, 2], "w": [1]})


def test_shared_features_count_together_and_have_the_same_ids():
    transform = fit_table(TRAINING, {"n": Vocabulary(), "history": Vocabulary(shared="n")})
    assert transform.vocabulary("history")["value"].to_pylist() == ["2", "1", "3", "9", "0"]
    out = transform.apply({"n": 9, "history": [9, 0]})
    assert (out["n"].tolist(), out["history"].tolist()) == ([6], [[6, 7]])


def test_a_cross_tells_combinations_apart():
    definitions = {"b": Bucketized("x", boundaries=[2]), "c": Crossed(columns=["city", "tags", "b"], buckets=10**9)}
    rows = {"city": ["a", "b", None, "a", "a", "a"], "tags": ["b", "a", "a", None, "b", "b"], "x": [0, 0, 0, 0, 3, 1]}
    ids = fit_table(TRAINING, definitions).apply(rows)["c"]
    assert len(set(ids[:5])) == 5 and ids[0] == ids[5]


def test_every_spelling_of_a_value_is_one_category():
    transform = fit_table(TRAINING, {"n": Hashed(buckets=10**9)})
    ids = [
        transform.apply({"n": value})["n"][0]
        for value in (7, "7", 7.0, np.int8(7), decimal.Decimal("7.00"), "x7", 7.5, True, "true")
    ]
    assert len(set(ids[:5])) == 1 and len(set(ids)) == 4 and ids[0] == 3 + xxhash.xxh64_intdigest(b"7", 42) % 10**9


def test_a_collation_does_not_merge_values(spark):
    needs_spark_4(spark)
    frame = spark.sql("SELECT s COLLATE UTF8_LCASE AS s FROM VALUES ('a'), ('A'), ('a') AS t(s)")
    transform = features.fit(frame, {"s": Vocabulary()})
    assert bridge.to_numpy(transform.apply(frame))["s"].tolist() == [3, 4, 3]
    assert transform.apply({"s": ["A"]})["s"].tolist() == [4]


def test_times_are_taken_apart_in_utc(spark):
    frame = spark.sql("SELECT TIMESTAMP'2024-02-29 23:30:00Z' AS t")
    parts = ("hour", "weekday", "day", "month", "year", "days")
    transform = fit_table(collected(frame), {part: Numeric("t", part=part, scale="raw") for part in parts})
    expected = {"hour": [23], "weekday": [3], "day": [29], "month": [2], "year": [2024], "days": [19782]}
    assert lists(transform.apply({"t": "2024-03-01T01:30:00+02:00"})) == expected
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        assert lists(bridge.to_numpy(transform.apply(frame))) == expected
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


TIMES = st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1))
TEXT = st.text("ab7 .|é\\", max_size=5)
DOUBLES = st.floats() | st.sampled_from([7.0, -0.0, 0.1, 2.0**63, -(2.0**63), 2e23])
COLUMNS = {
    "s": (pa.string(), TEXT),
    "bytes": (pa.binary(), st.binary(max_size=3)),
    "i": (pa.int64(), st.integers(-3, 9) | st.integers(-(2**63), 2**63 - 1)),
    "d": (pa.float64(), DOUBLES),
    "f": (pa.float32(), st.floats(width=32)),
    "m": (pa.decimal128(30, 4), st.decimals(-(10**25), 10**25, places=4) | st.decimals(-9, 9, places=0)),
    "b": (pa.bool_(), st.booleans()),
    "day": (pa.date32(), TIMES.map(datetime.datetime.date)),
    "t": (pa.timestamp("us", "UTC"), TIMES),
    "wall": (pa.timestamp("us"), TIMES),
    "l": (pa.list_(pa.float64()), st.lists(st.none() | DOUBLES, max_size=3)),
}
FEATURES = {
    **{f"{name} v": Vocabulary(name, oov_buckets=3) for name in ("s", "bytes", "i", "d", "f", "m", "b", "day", "l")},
    **{
        f"{name} n": Numeric(name, scale=scale)
        for name, scale in zip("idfmb", ["standardized", "log", "raw", "log", "raw"], strict=True)
    },
    **{
        f"{name} {part}": Hashed(name, part=part, buckets=999)
        for name in ("day", "t", "wall")
        for part in ("hour", "weekday")
    },
    "days": Numeric("t", part="days"),
    "words": Vocabulary("s", delimiter="|", indicator=True),
    "dots": Hashed("s", delimiter=".", buckets=99, length=2, sequence=True),
    "cut": Bucketized("d", quantiles=3),
    "cuts": Bucketized("l", quantiles=3),
    "id": Identity("i", buckets=5, weights="b"),
    "cross": Crossed(columns=["s", "cut", "m"], buckets=1000),
}
ROWS = st.lists(
    st.fixed_dictionaries({name: values | st.none() for name, (_, values) in COLUMNS.items()}), min_size=12, max_size=12
)


@settings(max_examples=3)
@given(ROWS)
def test_spark_arrow_pandas_and_dicts_give_identical_results(session, tmp_path_factory, rows):
    table = pa.Table.from_pylist(rows, pa.schema({name: type for name, (type, _) in COLUMNS.items()}))
    fitted = features.fit(dataframe_from_arrow(session, table[:7]), FEATURES)
    folder = tmp_path_factory.mktemp("features")
    fitted.save(folder)
    transform = features.load(folder)
    expected = bridge.to_numpy(fitted.apply(dataframe_from_arrow(session, table)), fitted.spec)
    for source in (table, table.to_pandas(types_mapper=pd.ArrowDtype), table.to_pydict(), table.to_pylist()):
        assert_same(transform.apply(source), expected)
    assert all(((expected[name] >= 0) & (expected[name] < size)).all() for name, size in transform.sizes.items())
    assert all(np.isfinite(array).all() for array in expected.values())


def test_fitting_does_not_depend_on_partitions_and_a_common_value_keeps_its_weight(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(_sample, "SAMPLE_ROWS", 2000)
    frame = spark.range(50_000).selectExpr("IF(id % 5 = 0, sqrt(id), 0) AS x", "string(id % 701) AS s")
    definitions = {"x": Numeric(), "cut": Bucketized("x", quantiles=50), "s": Vocabulary(max_size=500)}
    features.fit(frame.repartition(5), definitions).save(tmp_path / "a")
    fit_table(collected(frame), definitions).save(tmp_path / "b")
    first, second = ((tmp_path / name / "features.json").read_text() for name in "ab")
    assert first == second
    x = np.where(np.arange(50_000) % 5, 0, np.sqrt(np.arange(50_000)))
    moments = json.loads(first)["features"][0]["moments"]
    assert (moments["mean"], moments["deviation"]) == pytest.approx((x.mean(), x.std()), rel=0.05)


def test_only_the_commonest_values_are_kept_however_they_are_spread(spark, monkeypatch):
    monkeypatch.setattr(_counting, "BUFFER_BYTES", 1)
    frame = spark.range(0, 30_000, 1, 5).selectExpr("string(pmod(xxhash64(id), 9000)) AS s")
    counts = collections.Counter(value for (value,) in frame.collect())
    ranked = sorted(counts, key=lambda value: (-counts[value], value))
    transform = features.fit(frame, {"top": Vocabulary("s", max_size=700), "common": Vocabulary("s", min_count=5)})
    assert transform.vocabulary("top")["value"].to_pylist() == ranked[:700]
    assert transform.vocabulary("common")["value"].to_pylist() == [value for value in ranked if counts[value] >= 5]


def test_kept_columns_come_through_from_parquet_files(spark, tmp_path):
    columns = ["id", "array(id, NULL) AS l", "map('a', id) AS m", "struct(id / 2 AS x, X'00ff' AS b) AS s"]
    spark.range(50).selectExpr(*columns, "timestamp_seconds(id) AS t").write.parquet(str(tmp_path / "in"))
    frame = spark.read.parquet(str(tmp_path / "in"))
    transform = features.fit(frame, {"n": Identity("id", buckets=50)})
    for keep, route in ((frame.columns[:-1], "Range"), (frame.columns, "parquet")):  # a time may need Spark's reader
        encoded = transform.apply(frame, keep=keep)
        assert route in encoded._jdf.queryExecution().executedPlan().toString()
        assert encoded.collect() == frame.selectExpr(*keep, "id + 3").collect()


def test_no_rows_fit_to_features_that_know_nothing(frame):
    transform = features.fit(frame.where("n < 0"), {"city": Vocabulary(max_size=2), "x": Numeric()})
    assert lists(transform.apply({"city": "oslo", "x": 2})) == {"city": [UNSEEN], "x": [0]}


def test_fitting_reads_the_data_once_however_many_columns(spark):
    read = spark.sparkContext.accumulator(0)

    def counting(batches):
        for batch in batches:
            read.add(batch.num_rows)
            yield batch

    frame = spark.range(100).mapInArrow(counting, "id long").selectExpr(*(f"id % {i + 2} AS x{i}" for i in range(12)))
    features.fit(frame, {name: Vocabulary() if index % 2 else Numeric() for index, name in enumerate(frame.columns)})
    assert read.value == 100


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        ({"cty": Vocabulary()}, "no column 'cty'.*Did you mean 'city'"),
        ({"city": Numeric()}, "'city' is string, and its feature needs a number"),
        ({"n": Vocabulary(sequence=True)}, "must have several values"),
        ({"c": Crossed(columns=["n", "history"], buckets=5)}, "'history' is list"),
        ({"n": Vocabulary(shared="x"), "x": Numeric()}, "can share only with a Vocabulary"),
        ({"n": Hashed(buckets=10**6, indicator=True)}, "an indicator at most"),
        ({"n": {"kind": "hashed", "bucket": 5}}, "Did you mean 'buckets'"),
        ({"n": {"kind": "bucketized", "boundaries": [2, 1]}}, "rising order"),
    ],
)
def test_what_cannot_work_is_refused(frame, definitions, message):
    with pytest.raises(FeatureError, match=message):
        features.fit(frame, definitions)


def test_a_stored_transform_is_checked_and_never_overwritten(tmp_path):
    transform = fit_table(TRAINING, {"city": Vocabulary()})
    transform.save(tmp_path)
    with pytest.raises(bridge.DatasetError, match="nothing is overwritten"):
        transform.save(tmp_path)
    file = tmp_path / "vocabulary-0.arrow"
    file.write_bytes(file.read_bytes().replace(b"oslo", b"OSLO"))
    with pytest.raises(bridge.DatasetError, match=r"vocabulary-0\.arrow is damaged"):
        features.load(tmp_path)


def test_a_transform_of_format_1_gives_the_ids_that_it_always_gave():
    transform = features.load(TESTS / "fixtures" / "run-1" / "features")
    rows = {"city": ["oslo", "new", None], "price": [0.1, 7, NAN], "tags": ["a|b", "", "z"]}
    assert lists(transform.apply(rows)) == {
        "city": [4, 2, 1],
        "cross": [31, 38, 39],
        "cut": [3, 4, 1],
        "hashed": [43, 38, 1],
        "price": [-1.10512113571167, 1.396507978439331, 0.0],
        "tags": [[4, 3], [0, 0], [2, 0]],
        "tags_lengths": [2, 0, 1],
    }
