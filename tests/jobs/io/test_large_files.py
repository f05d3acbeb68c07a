"""pyarrow's first pass over a large file gives what Spark's own does, or leaves the file to Spark."""

import csv
import gzip
import io
import random

import pytest
from reading import read_file, rows_of, save
from support import settings

from tensorspan.jobs import JobError
from tensorspan.jobs._io.text import csv_files, plain_csv

COLUMNS = {
    "whole": ["1", " 22", "-3 ", "", "NA", " "],
    "code": ["7", "007", "\u00a08"],
    "word": ["a", "Zürich", "#b", "c\\", "it's", "d e", "?", "", "\u2028"],
    "fraction": ["1.5", "2e3", "-", ""],
    "y": ["yes", "no"],
}
LINES = "n,y\n" + "1,a\n" * 2000  # longer than the head in which a quote rules splitting out


@pytest.fixture
def by_spark(monkeypatch):
    """Files count as large, and this gets an entry whenever Spark makes the first pass."""
    monkeypatch.setattr(csv_files, "SPLIT_FROM_BYTES", 0)
    monkeypatch.setattr(plain_csv, "SPLIT_BYTES", 1000)
    calls = []
    compute_stats = csv_files.compute_stats
    monkeypatch.setattr(csv_files, "compute_stats", lambda *arguments: calls.append(1) or compute_stats(*arguments))
    return calls


@pytest.mark.parametrize(("delimiter", "start", "end"), [(",", "", "\n"), ("\t", "\ufeff", "\r\n"), ("|", "", "\n\n")])
def test_both_parsers_give_the_same_types_and_rows(spark, by_spark, tmp_path, monkeypatch, delimiter, start, end):
    rng = random.Random(0)
    rows = [[rng.choice(cells) for cells in COLUMNS.values()] for _ in range(400)]
    file = save(tmp_path, start + end.join(map(delimiter.join, [COLUMNS, *rows, [""] * len(COLUMNS)])))
    quick = read_file(spark, tmp_path, file)
    assert not by_spark
    monkeypatch.setattr(csv_files, "plain_csv_stats", lambda *_: None)
    slow = read_file(spark, tmp_path, file)
    assert by_spark and quick.frame.dtypes == slow.frame.dtypes
    assert rows_of(quick, COLUMNS) == rows_of(slow, COLUMNS)


@pytest.mark.parametrize(
    ("delimiter", "start", "end", "quoting"),
    [(",", "", "\n", csv.QUOTE_MINIMAL), ("\t", "\ufeff", "\r\n", csv.QUOTE_ALL), ("|", "", "\n", csv.QUOTE_ALL)],
)
def test_quotes_that_close_on_their_lines_let_tasks_share_a_file(
    spark, by_spark, tmp_path, monkeypatch, delimiter, start, end, quoting
):
    rng = random.Random(0)
    remarks = ["x" + "".join(rng.choices(['"', delimiter, " ", "a", "é"], k=rng.randrange(6))) for _ in range(200)]
    remarks += [remark[::-1] for remark in remarks]
    rows = [[remark, *(rng.choice(cells) for cells in COLUMNS.values())] for remark in remarks]
    names = ["remark", *COLUMNS]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows([names, *rows])
    file = save(tmp_path, start + content.getvalue())

    with settings(spark, spark_sql_files_maxPartitionBytes="1000"):
        quick = read_file(spark, tmp_path, file)
        assert not by_spark and quick.frame.rdd.getNumPartitions() > 5
        quick_rows = rows_of(quick, names)
    assert [row[0] for row in quick_rows] == [remark.strip(" \t") for remark in remarks]

    monkeypatch.setattr(csv_files, "plain_csv_stats", lambda *_: None)
    slow = read_file(spark, tmp_path, file)
    assert by_spark and quick.frame.dtypes == slow.frame.dtypes
    assert quick_rows == rows_of(slow, names)


@pytest.mark.parametrize("split_bytes", [1, 6, 7, 8, 50])
def test_each_line_is_counted_once_wherever_a_split_ends(session, by_spark, tmp_path, monkeypatch, split_bytes):
    monkeypatch.setattr(plain_csv, "SPLIT_BYTES", split_bytes)
    for name in ("in/0.csv", "in/1.csv"):
        save(tmp_path, "n,y\n" + "oops,a\n" * 30 + "oops,b", name)
    with pytest.raises(JobError, match=r"'n' holds 'oops' \(rows like it: 62\)"):
        read_file(session, tmp_path, tmp_path / "in", wants={"n": "number"})
    assert not by_spark


def test_without_a_header_the_first_line_counts(spark, by_spark, tmp_path):
    table = read_file(spark, tmp_path, save(tmp_path, "0.5,a\n" + "1,a\n" * 9), "_c1")
    assert rows_of(table, ["_c0"])[0] == (0.5,) and not by_spark


@pytest.mark.parametrize(
    "content",
    [
        LINES + '2.5,"a\n1,b"\n',
        LINES + '2.5,a"b\n',
        LINES + ' "2.5" ,a\n',
        LINES + '2.5,"a\\"b"\n',
        LINES + "\t2.5\x01,a\n",
        LINES + "1,a\r2.5,a\n",
        LINES + "  \n2.5,a\n",
        gzip.compress((LINES + "2.5,a\n").encode()),
    ],
    ids=[
        "a quoted line break",
        "a quote in a bare cell",
        "spaces around quotes",
        "a backslash",
        "control characters",
        "a lone return",
        "a line of spaces",
        "gzip",
    ],
)
def test_text_that_is_not_plain_is_left_to_spark(spark, by_spark, tmp_path, content):
    assert rows_of(read_file(spark, tmp_path, save(tmp_path, content)), ["n"])[-1] == (2.5,) and by_spark


def test_a_faulty_line_is_named(spark, by_spark, tmp_path):
    with pytest.raises(JobError, match=r"line 2002 of .* has 3 fields"):
        read_file(spark, tmp_path, save(tmp_path, LINES + "1,a,b\n"))
