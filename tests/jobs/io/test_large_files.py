"""Tasks share large and remote files, and pyarrow's first pass gives what Spark's does or leaves the file to it."""

import csv
import gzip
import io
import random

import pytest
from reading import read_file, rows_of, save
from support import settings

from tensorspan.jobs import JobError
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._config.settings import Data
from tensorspan.jobs._io.staging import InputFiles
from tensorspan.jobs._io.table import ReadRequest
from tensorspan.jobs._io.text import csv_files, plain_csv
from tensorspan.jobs._io.text.read import read_text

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


@pytest.mark.parametrize(
    ("delimiter", "start", "end", "quoting"),
    [("|", "", "\n\n", csv.QUOTE_MINIMAL), ("\t", "\ufeff", "\r\n", csv.QUOTE_ALL)],
)
def test_both_parsers_agree_and_tasks_share_a_file_whose_quotes_close_on_their_lines(
    spark, by_spark, tmp_path, monkeypatch, delimiter, start, end, quoting
):
    rng = random.Random(0)
    remarks = ["x" + "".join(rng.choices(['"', delimiter, " ", "a", "é"], k=rng.randrange(6))) for _ in range(200)]
    remarks += [remark[::-1] for remark in remarks]
    rows = [[remark, *(rng.choice(cells) for cells in COLUMNS.values())] for remark in remarks]
    names = ["remark", *COLUMNS]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(
        [names, *rows, [""] * len(names)]
    )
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


def test_each_line_is_in_one_split_wherever_splits_end(tmp_path):
    content = b"n,y\n" + b"oops,a\r\n\n" * 3 + b"oops,b"
    file = save(tmp_path, content)
    for size in range(1, len(content) + 1):
        splits = [plain_csv._read_lines(file, start, start + size) for start in range(0, len(content), size)]
        assert b"".join(splits) == content and all(split.endswith((b"\n", b",b")) for split in splits if split)


def test_tasks_count_each_row_once(session, by_spark, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_csv, "SPLIT_BYTES", 50)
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


def read_as_remote(spark, file):
    """Spark is given the file by its URI, and the driver never opens it."""
    request = ReadRequest(Data(), str(file.parent), Console(False), ("y",))
    return read_text(spark, InputFiles(str(file), None, [f"file:{file}"]), "csv", request)


def test_tasks_share_a_remote_file_unless_it_has_quotes(spark, tmp_path):
    with settings(spark, spark_sql_files_maxPartitionBytes="4000"):
        assert read_as_remote(spark, save(tmp_path, LINES)).frame.rdd.getNumPartitions() > 1
        table = read_as_remote(spark, save(tmp_path, LINES + '2.5,"a\n1,b"\n'))
        assert rows_of(table, ["n", "y"])[1999:] == [(1, "a"), (2.5, "a\n1,b")]


@pytest.mark.parametrize(
    ("line", "message"), [(b"1,a,b\n", r"data\.csv has 1 record.*'1,a,b"), (b"1,caf\xe9\n", "is not all UTF-8")]
)
def test_a_fault_in_a_remote_file_is_shown(spark, tmp_path, line, message):
    with pytest.raises(JobError, match=message):
        read_as_remote(spark, save(tmp_path, LINES.encode() + line))
