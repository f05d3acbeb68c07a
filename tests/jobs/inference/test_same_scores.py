"""A row scores the same from a file, a DataFrame, pandas, Arrow, a record and an export, or is refused."""

import datetime
import decimal
import json
import runpy

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import settings

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge.features import FeatureError
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inference.predict_files import predict_files

WALL_CLOCKS = [datetime.datetime(2024, 1, 1, 3), datetime.datetime(2024, 5, 31, 20, 30), datetime.datetime(2024, 7, 6)]
# For each column its type, the values of training, and one that training never saw.
COLUMNS = {
    "country": (pa.string(), ["NA", "DE", " Zu\u0308rich", ""], "a, b"),
    "zip": (pa.string(), ["0101", "0202", "2000"], "0303"),
    "version": (pa.string(), ["1.10", "1.1", "2b"], "3.0"),
    "shop_id": (pa.int64(), [7, 2**53 + 1, -1], 2**53),
    "count": (pa.int16(), [0, 1, 5], 30_000),
    "single": (pa.float32(), [0.1, 0.2, 0.7], 0.3),
    "double": (pa.float64(), [0.1, 0.2, 0.7], 1e30),
    "rounded": (pa.float64(), [0.3, 0.1 + 0.2], 0.31),
    "price": (pa.decimal128(6, 2), [decimal.Decimal(text) for text in ("1.10", "2.00", "9.99")], decimal.Decimal(5)),
    "flag": (pa.bool_(), [True, False], None),
    "day": (pa.date32(), [time.date() for time in WALL_CLOCKS], datetime.date(1969, 12, 31)),
    "wall": (pa.timestamp("us"), WALL_CLOCKS, datetime.datetime(2030, 2, 2, 2)),
    "instant": (pa.timestamp("us", "UTC"), WALL_CLOCKS, datetime.datetime(2030, 2, 2, 2)),
}
# Only in the run that is trained on a DataFrame, since a CSV file has no lists.
LISTS = {
    "tags": (pa.list_(pa.string()), [["a"], ["007", "b"], []], ["c"]),
    "look": (pa.list_(pa.float32()), [[0.1, 0.3], [0.2, 0.3]], [1e30, 0.31]),
}
CONFIG = {"data": {"label": "y", "task": "regression"}, "model": {"name": "lr"}, "train": {"epochs": 2}}
LABEL_MEAN = 1.7e9
NEEDS_TEXT = ["zip", "version", "shop_id"]


def random_rows(columns, rows, seed, with_new_values):
    rng = np.random.default_rng(seed)
    arrays = {}
    for name, (type, known, new) in columns.items():
        values = [*known, None, *[new] * with_new_values]
        arrays[name] = pa.array(values, type).take(rng.integers(len(values), size=rows))
    return pa.table(arrays)


@pytest.fixture(scope="module", params=["a DataFrame", "a CSV file"])
def case(request, spark, tmp_path_factory):
    """A run's folder, the run, and rows to score."""
    folder = tmp_path_factory.mktemp("same")
    columns = COLUMNS | LISTS if request.param == "a DataFrame" else COLUMNS
    table = random_rows(columns, 500, seed=0, with_new_values=False)
    effects = np.random.default_rng(1).normal(0, 15, (len(COLUMNS), 6))
    codes = [table[name].combine_chunks().dictionary_encode("encode").indices.to_numpy() for name in COLUMNS]
    labels = LABEL_MEAN + sum(effect[code] for effect, code in zip(effects, codes, strict=True))
    table = table.append_column("y", pa.array(labels))
    with settings(spark, spark_sql_session_timeZone="UTC"):
        if request.param == "a CSV file":
            pyarrow.csv.write_csv(table, folder / "train.csv")
        source = folder / "train.csv" if request.param == "a CSV file" else dataframe_from_arrow(spark, table)
        run = jobs.train(source, folder / "run", CONFIG)
    assert set(run.transform.columns) == set(columns)
    return folder, run, random_rows(columns, 60, seed=2, with_new_values=True)


def retyped(table, **types):
    """By way of text, as a file would carry the values."""
    for name, type in types.items():
        table = table.set_column(table.column_names.index(name), name, table[name].cast(pa.string()).cast(type))
    return table


def scores_of_file(run, path):
    out = path.with_name(f"scores-of-{path.name}.parquet")
    predict_files(run._stored, str(path), str(out), [], {}, None, Console(False))
    return pq.read_table(out)["prediction"].to_numpy()


def scores_of_frame(run, frame):
    return np.array([row.prediction for row in run.predict(frame, keep=[]).collect()])


def assert_same_scores(found, expected, way):
    np.testing.assert_allclose(found - LABEL_MEAN, expected - LABEL_MEAN, rtol=0, atol=1e-3, err_msg=way)


@pytest.mark.filterwarnings("ignore:these rows are unlike")
def test_a_row_scores_the_same_from_every_source_or_is_refused(spark, case):
    folder, run, table = case
    expected = run.predict(table)
    assert len(np.unique(expected)) == len(table)
    as_json = [json.loads(json.dumps(row, default=str)) for row in retyped(table, price=pa.float64()).to_pylist()]
    pq.write_table(table, folder / "rows.parquet")
    other_floats = retyped(table, single=pa.float64(), price=pa.float32())
    categories = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).astype({"zip": "category"})

    # These lose nothing of a row, so none may be refused.
    exact = {
        "records": lambda: run.predict(table.to_pylist()),
        "single records": lambda: np.concatenate([run.predict(row) for row in table.to_pylist()]),
        "records from JSON": lambda: run.predict(as_json),
        "pandas with Arrow's types": lambda: run.predict(table.to_pandas(types_mapper=pd.ArrowDtype)),
        "pandas with categories": lambda: run.predict(categories),
        "floats of the other precision": lambda: run.predict(other_floats),
        "a DataFrame": lambda: scores_of_frame(run, dataframe_from_arrow(spark, table)),
        "a Parquet file": lambda: scores_of_file(run, folder / "rows.parquet"),
    }
    lossy = {"pandas, whose ids with gaps are floats": lambda: run.predict(table.to_pandas())}
    if "tags" not in table.column_names:
        path = folder / "rows.csv"
        pyarrow.csv.write_csv(table, path)
        as_text = dict.fromkeys(run.transform.text_columns, "string")
        options = {"dtype": as_text | {"shop_id": "Int64"}, "keep_default_na": False, "na_values": [""]}
        exact["a CSV file"] = lambda: scores_of_file(run, path)
        exact["pandas' reader, told of text"] = lambda: run.predict(pd.read_csv(path, **options))
        exact["pyarrow's reader, told of text"] = lambda: run.predict(
            pyarrow.csv.read_csv(path, convert_options=pyarrow.csv.ConvertOptions(column_types=as_text))
        )
        lossy["pandas' reader"] = lambda: run.predict(pd.read_csv(path))
        lossy["pyarrow's reader"] = lambda: run.predict(pyarrow.csv.read_csv(path))

    with settings(spark, spark_sql_session_timeZone="UTC"):
        for way, score in exact.items():
            assert_same_scores(score(), expected, way)
        for score in lossy.values():
            with pytest.raises(FeatureError, match="|".join(NEEDS_TEXT)):
                score()

    with settings(spark, spark_sql_session_timeZone="Asia/Tokyo"):
        frame = dataframe_from_arrow(spark, table)
        as_spark_reads_csv = frame.withColumn("wall", frame["wall"].cast("string").cast("timestamp"))
        assert_same_scores(scores_of_frame(run, as_spark_reads_csv), expected, "a DataFrame in Tokyo")
        with pytest.raises(FeatureError, match="'instant' has times without a zone"):
            run.predict(frame.withColumn("instant", frame["instant"].cast("timestamp_ntz")))


def test_values_far_from_those_of_training_leave_the_predictions_near_the_labels(case):
    _, run, table = case
    assert np.abs(run.predict(table) - LABEL_MEAN).max() < 1000  # the labels' deviation is about 50


def test_an_export_keeps_the_digits_of_a_label_that_is_far_from_zero(case):
    folder, run, table = case
    run.export(folder / "served")
    found = runpy.run_path(str(folder / "served" / "load.py"))["load"]()(run.transform.apply(table))
    assert_same_scores(found, run.predict(table), "the export")
    assert json.loads((folder / "served" / "schema.json").read_text())["output"]["dtype"] == found.dtype == "float64"
