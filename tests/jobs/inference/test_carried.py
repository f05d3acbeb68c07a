"""The columns that `predict` and `recommend` copy to their output keep their values, between any two formats."""

import csv
import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from clicks import click_table
from reading import read_file, rows_of, save

from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.run import open_run
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inference.output_files import as_written, output_to
from tensorspan.jobs._inference.predict_files import predict_files
from tensorspan.jobs._io.formulas import with_guard, without_guard
from tensorspan.jobs._io.table import PassthroughColumns

RUNNABLE = ["=1+1", "@SUM(A1)", "-2+3+cmd|' /C calc'!A0", '\t+HYPERLINK ("a")', "+[book]sheet!A1", "'=A1"]
HARMLESS = ["@ann", "+49 30", "+49 (0) 30", "-2+3", "-1,5", "- great!", "'t Zandt", "=", "f(x)"]
TEXTS = {
    "version": ["1.10", "1.1"],
    "phone": ["+4930123", "4930123"],
    "code": ["12E3", "7"],
    "long": ["9007199254740993", "0.5"],
    "country": ["NA", "null"],
    "padded": [" a", "7 "],
    "finest": ["2024-01-31T10:00:00.123456789", "2024-01-31T10:00:00"],
    "formula": ["=A1", "@ann"],
}


def rows_in(file):
    """As other programs read them."""
    if file.suffix == ".csv":
        with file.open(newline="") as lines:
            return list(csv.DictReader(lines))
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in file.read_text().splitlines()]
    return (pq if file.suffix == ".parquet" else pyarrow.orc).read_table(file).to_pylist()


def columns_in(file):
    rows = rows_in(file)
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture
def copied(spark):
    """Copies a file as the commands do, with no model in between."""

    def copy(source, suffix):
        target = source.with_name(f"{source.name}.copy.{suffix}")
        with output_to(str(target), [str(source)], {}, None) as output:
            request = {"others": "text", "carried": PassthroughColumns(output.format)}
            table = read_file(spark, output.scratch, source, request=request)
            output.write(table.frame.select(*as_written(table, range(len(table.names)))).toDF(*table.names))
        return target

    return copy


def test_only_what_could_call_or_link_is_guarded():
    assert [with_guard(text) for text in RUNNABLE] == [f"'{text}" for text in RUNNABLE]
    assert [with_guard(text) for text in HARMLESS] == HARMLESS
    assert [without_guard(with_guard(text)) for text in RUNNABLE + HARMLESS] == RUNNABLE + HARMLESS


@pytest.mark.parametrize(("source", "target"), [("csv", "jsonl"), ("csv", "parquet"), ("csv", "csv"), ("jsonl", "orc")])
def test_text_stays_as_it_was(copied, tmp_path, source, target):
    columns = TEXTS | {"count": ["1", "2"]}
    rows = pa.table(columns).to_pylist()
    lines = [",".join(columns), *(",".join(row.values()) for row in rows)] if source == "csv" else map(json.dumps, rows)
    if target == "csv":
        columns["formula"] = ["'=A1", "@ann"]
    elif source == "csv":
        columns["count"] = [1, 2]
    assert columns_in(copied(save(tmp_path, "\n".join(lines), f"in.{source}"), target)) == columns


def test_spaces_that_are_a_files_layout_are_no_part_of_its_cells(copied, tmp_path):
    assert columns_in(copied(save(tmp_path, "a, b\n1, x\n", "all.csv"), "jsonl")) == {"a": [1], "b": ["x"]}
    assert columns_in(copied(save(tmp_path, 'a,b\n1, "x, y"\n', "one.csv"), "jsonl")) == {"a": [1], "b": ["x, y"]}


def test_json_numbers_keep_their_digits_and_nulls_their_keys(copied, tmp_path):
    text = '{"id": 9007199254740993, "mixed": 9007199254740993, "large": 1e+20, "none": null}\n'
    text += '{"id": 1, "mixed": 0.5, "large": 0.25, "none": null}\n'
    assert columns_in(copied(save(tmp_path, text, "in.jsonl"), "jsonl")) == {
        "id": [9007199254740993, 1],
        "mixed": ["9007199254740993", "0.5"],
        "large": [1e20, 0.25],
        "none": [None, None],
    }


@pytest.mark.parametrize("target", ["csv", "jsonl"])
def test_typed_values_are_written_whole(copied, tmp_path, target):
    wall = datetime.datetime(2024, 3, 31, 2, 30, 0, 123456)
    instant = wall.replace(tzinfo=datetime.timezone.utc)
    amount = decimal.Decimal("12345678901234567890.12")
    row = {"wall": wall, "instant": instant, "nested": [wall], "id": 2**53 + 1, "amount": amount, "bytes": b"\xff" * 60}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    file = copied(tmp_path / "in.parquet", target)
    (found,) = rows_in(file)
    nested = json.loads(found["nested"]) if target == "csv" else found["nested"]
    times = [datetime.datetime.fromisoformat(text) for text in (found["wall"], found["instant"], *nested)]
    assert times == [wall, instant, wall]
    assert int(found["id"]) == 2**53 + 1 and str(amount) in file.read_text() and found["bytes"] == "/" * 80


def test_a_guarded_csv_is_read_back_as_it_was(copied, spark, tmp_path):
    columns = {"=note": RUNNABLE + HARMLESS + ['a\\"b', " x "], "y": list(range(len(RUNNABLE + HARMLESS) + 2))}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    guarded = copied(tmp_path / "in.parquet", "csv")
    assert columns_in(guarded)["'=note"][:-2] == [f"'{text}" for text in RUNNABLE] + HARMLESS
    assert columns_in(copied(guarded, "parquet")) == columns
    assert rows_of(read_file(spark, tmp_path, guarded), ["=note"])[0] == ("=1+1",)


def test_predict_carries_ids_and_gives_the_models_numbers_as_numbers(trained, spark, tmp_path):
    table = click_table()[:2].drop_columns("price").append_column("price", [["9.50", "NA"]])
    for name, cells in TEXTS.items():
        table = table.append_column(name, [cells])
    pyarrow.csv.write_csv(table, tmp_path / "in.csv")
    run = open_run(folder_at(trained / "run"))
    predict_files(run, f"{tmp_path}/in.csv", f"{tmp_path}/out.jsonl", None, {}, None, Console(False))
    found = columns_in(tmp_path / "out.jsonl")
    assert {name: found[name] for name in TEXTS} == TEXTS and found["price"] == [9.5, None]
