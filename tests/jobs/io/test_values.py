"""No value changes on its way from a file, and later files are read as the training data was."""

import datetime
import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from reading import read_file, rows_of, save
from support import settings

from tensorspan import bridge, jobs
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs import JobError
from tensorspan.jobs._artifacts.records import CsvOptions
from tensorspan.jobs._artifacts.run import open_run
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inference.predict_files import predict_files
from tensorspan.jobs._io.table import PassthroughColumns

QUICK = {"model": {"name": "lr"}, "train": {"epochs": 1}}


@pytest.fixture
def read(spark, tmp_path_factory):
    return lambda source, **options: read_file(spark, tmp_path_factory.mktemp("scratch"), source, **options)


def column(table, name="x"):
    return [value for (value,) in rows_of(table, [name])]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_categories_stay_apart(read, tmp_path):
    cases = {
        "zeros": (["1.1", "1.10"], ["1.1", "1.10"]),
        "exponent": (["12E3", "12000"], ["12E3", "12000"]),
        "long": (["9007199254740993", "7.0"], [9007199254740993, 7]),
        "rounded": (["9007199254740993", "7.5"], ["9007199254740993", "7.5"]),
        "short": (["1.5", "7.0"], [1.5, 7.0]),
        "phone": (["+4930123", "4930123"], ["+4930123", "4930123"]),
    }
    rows = zip(*([name, *cells] for name, (cells, _) in cases.items()), strict=True)
    table = read(save(tmp_path, "\n".join(map(",".join, rows))), wants=dict.fromkeys(cases, "category"))
    found = zip(*rows_of(table, cases), strict=True)
    assert list(map(list, found)) == [expected for _, expected in cases.values()]


WORDS = "country,count,day,y\nNA,NA,NA,NA\n null ,2,2024-01-31,1\n,?,,0\nUnknown,unknown,unknown,0\n"


def test_in_text_only_an_empty_cell_and_the_users_words_are_missing(read, tmp_path):
    table = read(save(tmp_path, WORDS), missing=["unknown"], labels={"y": {}, "count": {"task": "regression"}})
    assert rows_of(table, ["country", "count", "day", "y"]) == [
        ("NA", None, None, None),
        ("null", 2, datetime.date(2024, 1, 31), "1"),
        (None, None, None, "0"),
        (None, None, None, "0"),
    ]


def test_a_run_that_learned_na_as_missing_text_keeps_that_rule_and_passes_it_on(read, spark, tmp_path):
    older = {"habits": CsvOptions(missing_words_in_text=True), "others": "text"}
    table = read(save(tmp_path, WORDS), wants={"country": "text"}, request=older)
    assert column(table, "country") == [None, None, None, "Unknown"]
    assert table.habits.missing_words_in_text
    assert read(spark.range(1), request=older).habits.missing_words_in_text


def test_a_later_cell_means_the_same_whatever_stands_in_other_rows(read, tmp_path):
    def later(*cells):
        file = save(tmp_path, "x,y\n" + "".join(f"{cell},1\n" for cell in cells))
        return column(read(file, wants={"x": "category"}, request={"others": "text"}))

    assert later("7", "NA", "U100") == ["7", None, "U100"]
    assert later("TRUE", "maybe") == ["true", "maybe"]
    with pytest.raises(JobError, match=r"'U100'.*in training its categories were plain numbers"):
        later("7.0", "U100")


@pytest.mark.parametrize(("cell", "value"), [("7", 7), ("2024-01-31", datetime.date(2024, 1, 31))])
def test_a_row_of_totals_does_not_turn_its_column_into_text(read, tmp_path, cell, value):
    file = save(tmp_path, "x,y\n" + f"{cell},1\n" * 12 + "Total,12\n")
    with pytest.warns(match="left out the row of totals, which has 'Total' in column 'x'"):
        assert column(read(file)) == [value] * 12
    with pytest.raises(JobError, match="'x' holds 'Total'"):
        read(file, keep_totals=True)


@pytest.mark.parametrize("text", ["x,y\n9007199254740993,1\n7.0,0\n", lines({"x": 9007199254740993}, {"x": 7.0})])
def test_a_long_id_keeps_its_digits_beside_one_that_pandas_wrote(read, tmp_path, text):
    assert column(read(save(tmp_path, text, "data"))) == [9007199254740993, 7]


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_a_folders_code_keeps_its_zeros(read, tmp_path, format):
    for folder in ("branch=007/day=1", "branch=04/day=2"):
        file = save(tmp_path, "y\n1\n" if format == "csv" else lines({"y": 1}), f"{folder}/part.{format}")
        if format == "parquet":
            pq.write_table(pa.table({"y": [1]}), file)
    assert rows_of(read(tmp_path), ["branch", "day"]) == [("007", 1), ("04", 2)]


@pytest.mark.parametrize("text", ["x;y\n1.200;1\n950;0\n", "x;y\n1.200;1\n", "x\ty\n1.200\t1\n950\t0\n"])
def test_dots_that_may_be_thousands_need_the_flag(read, tmp_path, text):
    with pytest.raises(JobError, match=r"'1\.200'.*--decimal"):
        read(save(tmp_path, text))
    assert column(read(tmp_path, decimal=","))[0] == 1200


@pytest.mark.parametrize("text", ["x,y\n1.200,1\n950,0\n", "x;z;y\n1.200;0.5;1\n"])
def test_dots_that_the_file_shows_to_be_decimal_do_not(read, tmp_path, text):
    assert column(read(save(tmp_path, text)))[0] == 1.2


@pytest.mark.parametrize(("nested", "what"), [(["a"], "a list"), ({"a": 1}, "an object")])
def test_a_json_key_of_two_kinds_is_named(read, tmp_path, nested, what):
    with pytest.raises(JobError, match=f"'x' is {what} in some records of .*data.jsonl"):
        read(save(tmp_path, lines({"x": nested, "y": 1}, {"x": "a", "y": 0}), "data.jsonl"))


def test_json_text_that_looks_nested_stays_text(read, tmp_path):
    texts = ['["a"]', '{"a": 1}']
    assert column(read(save(tmp_path, lines(*({"x": text} for text in texts)), "data.jsonl"))) == texts


def test_parquet_files_of_unlike_numbers_are_widened(read, tmp_path):
    columns = [pa.array([1], pa.int32()), pa.array([2**53]), pa.array([0.5]), pa.nulls(1)]
    for index, values in enumerate(columns):
        pq.write_table(pa.table({"x": values, "n": columns[index % 2]}), tmp_path / f"{index}.parquet")
    assert rows_of(read(tmp_path), ["x", "n"]) == [(1, 1), (2**53, 2**53), (0.5, 1), (None, 2**53)]
    assert column(read(tmp_path, drop=["x"], wants={"x": "any"})) == [1, 2**53, 0.5, None]  # as a group is read


@pytest.mark.parametrize(("other", "message"), [(2**53 + 1, "holds 9007199254740993 in"), ("a", "is double in")])
def test_parquet_files_without_a_common_type_are_both_named(read, tmp_path, other, message):
    for name, value in (("a", 0.5), ("b", other)):
        pq.write_table(pa.table({"x": [value], "y": [1]}), tmp_path / f"{name}.parquet")
    with pytest.raises(JobError, match=f"column 'x' {message}") as error:
        read(tmp_path)
    assert "a.parquet" in str(error.value) and "b.parquet" in str(error.value)
    assert column(read(tmp_path, drop=["x"]), "y") == [1, 1]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_a_renamed_column_stops_the_job_and_an_added_one_is_warned_of(read, tmp_path, format):
    def write(name, **record):
        file = save(tmp_path, lines(*[record] * 10), f"{name}.{format}")
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist([record] * 10), file)

    write("monday", price=1, y=1)
    write("tuesday", cost=2, y=0)
    with pytest.raises(JobError, match=r"different columns.*'(price|cost)'.*'(price|cost)'"):
        read(tmp_path)
    write("tuesday", price=3, cost=2, y=0)
    with pytest.warns(match=r"monday.* lacks \['cost'\]"):
        assert rows_of(read(tmp_path), ["price", "cost"])[9:11] == [(1, None), (3, 2)]


def test_times_in_nanoseconds(read, tmp_path):
    def write(nanoseconds):
        pq.write_table(pa.table({"x": pa.array([nanoseconds], pa.timestamp("ns")), "y": [1]}), tmp_path / "f.parquet")

    write(1000)
    assert column(read(tmp_path)) == [datetime.datetime(1970, 1, 1, microsecond=1)]
    write(1001)
    assert column(read(tmp_path, request={"carried": PassthroughColumns("csv", ["y"])}), "y") == [1]
    with pytest.raises(JobError, match=r"'x' of .* has nanoseconds.*--keep"):
        read(tmp_path, request={"carried": PassthroughColumns("csv")})


def test_a_date_format_gives_a_zone_only_if_it_names_one(read, spark, tmp_path):
    def parsed(text, pattern, **options):
        table = read(save(tmp_path, f"x,y\n{text},1\n"), date_format=pattern, **options)
        return table.frame.selectExpr("typeof(c0)", "CAST(c0 AS STRING)").first()[:]

    pattern = "dd/MM/yyyy HH:mm"
    older = {"habits": CsvOptions(date_format_in_utc=True)}
    with settings(spark, spark_sql_session_timeZone="Asia/Tokyo"):
        assert parsed("31/01/2024 10:00", pattern) == ("timestamp_ntz", "2024-01-31 10:00:00")
        assert parsed("31/01/2024 10:00+01:00", pattern + "XXX") == ("timestamp", "2024-01-31 18:00:00")
        assert parsed("31/01/2024 10:00", pattern, request=older) == ("timestamp", "2024-01-31 19:00:00")


def test_a_gzip_file_that_is_cut_far_down_is_named(read, tmp_path):
    text = "x,y\n" + "".join(f"{number:0500},1\n" for number in range(4000))
    with pytest.raises(JobError, match=r"data\.csv\.gz.*cut short"):
        read(save(tmp_path, gzip.compress(text.encode())[:-500], "data.csv.gz"))


@pytest.mark.parametrize("name", ["frame.parquet", "frame.csv"])
def test_the_index_that_pandas_saves_is_no_feature(spark, tmp_path, name):
    rng = np.random.default_rng(0)
    at = 1_700_000_000 * 10**9 + rng.integers(10**15, size=200)
    frame = pd.DataFrame({"at": at, "y": at % 2}, index=rng.integers(50, size=200))
    (frame.to_csv if name.endswith("csv") else frame.to_parquet)(tmp_path / name)
    with pytest.warns(match="left out.*the index that pandas stored"):
        jobs.prepare(tmp_path / name, tmp_path / "out", {"data": {"label": "y"}})
    features = json.loads((tmp_path / "out" / "prepared.json").read_text())["features"]
    assert sorted(features) == ["at", "at.bucket", "at.piecewise"]


@pytest.mark.jax
def test_what_training_decided_about_its_file_holds_for_the_later_ones(spark, tmp_path):
    def predicted(content):
        out = tmp_path / f"scores-{len(content)}.parquet"
        today = str(save(tmp_path, content, "today.csv"))
        predict_files(open_run(folder_at(tmp_path / "run")), today, str(out), [], {}, None, Console(True))
        return pq.read_table(out)["prediction"].to_pylist()

    header = "price;city;version;y\n"
    rows = "2.800;Москва;1,1;1\n950,5;Тула;1,2;0\n" * 20
    train = save(tmp_path, (header + rows).encode("cp1251"), "train.csv")
    valid = save(tmp_path, header + "2.800;a;1;1\n950;a;1;0\n", "valid.csv")
    features = {"price": {"kind": "numeric", "scale": "raw"}, "version": {"kind": "vocabulary"}}
    config = {"data": {"label": "y", "valid": valid, "encoding": "cp1251"}, "features": features} | QUICK
    run = jobs.train(train, tmp_path / "run", config | {"optimizer": {"learning_rate": 1e-4}}, progress=True)
    assert sorted(bridge.open(tmp_path / "run" / "data" / "valid")[:]["numbers"].ravel()) == [950, 2800]

    later = header + "2.800;Москва;1;1\n"
    assert predicted(later.encode("cp1251")) == run.predict({"price": 2800, "city": "Москва", "version": 1}).tolist()
    with pytest.raises(JobError, match="'version' holds '1,10', and in training"):
        predicted(header + "1;a;1,10;1\n")

    again = save(tmp_path, header + "2.800;a;1;1\n950;a;1;0\n" * 60, "again.csv")
    jobs.prepare(again, tmp_path / "again", init_from=tmp_path / "run", progress=True)
    assert set(bridge.open(tmp_path / "again" / "train")[:]["numbers"].ravel()) == {950, 2800}


def test_tasks_type_files_as_the_driver_does(session, tmp_path, monkeypatch):
    from tensorspan.jobs._io import staging

    monkeypatch.setattr(staging, "SMALL_BYTES", 0)
    save(tmp_path, "n;code;y\n1;7;a\nN/A;8;b\n", "in/0.csv")
    save(tmp_path, "n;code;y\n2,5;007;a\n", "in/1.csv")
    table = read_file(session, tmp_path, tmp_path / "in")
    assert rows_of(table, ["n", "code"]) == [(1.0, "7"), (None, "8"), (2.5, "007")]
    save(tmp_path, "n;code;y\n" + "3;9;a\n" * 30 + "oops;9;a\n", "in/2.csv")
    with pytest.raises(JobError, match=r"'n' holds 'oops' \(rows like it: 1\)"):
        read_file(session, tmp_path, tmp_path / "in")
