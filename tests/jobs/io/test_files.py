"""Files as people save them give the rows of the clean file, or a message with the cause."""

import bz2
import contextlib
import datetime
import gzip
import io
import json
import lzma
import re
import zipfile

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest
import reading
from reading import read_file, save

from tensorspan import jobs
from tensorspan.jobs import JobError
from tensorspan.jobs._io.compression import open_bytes
from tensorspan.jobs._io.text import csv_files

NAMES = ["city", "net.price", "zip", "y"]
ROWS = [("Zürich", 1234.5, "007", "yes"), ('a "b", c', None, "120", "no"), (None, -0.25, "120", "no")]
CLEAN = 'city,net.price,zip,y\nZürich,1234.5,007,yes\n"a ""b"", c",,120,no\n,-0.25,120,no\n'
SEMICOLONS = 'city;net.price;zip;y\nZürich;1234.5;007;yes\n"a ""b"", c";;120;no\n;-0.25;120;no\n'
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner.csv", data)
    return buffer.getvalue()


@pytest.fixture
def read(spark, tmp_path_factory):
    return lambda *arguments, **options: read_file(spark, tmp_path_factory.mktemp("scratch"), *arguments, **options)


def rows_of(table, names=NAMES):
    return reading.rows_of(table, names)


VARIANTS = {
    "clean.csv": CLEAN,
    "pipes [1] no last line end.txt": SEMICOLONS.replace(";", "|").rstrip(),
    "decimal commas.csv": SEMICOLONS.replace("1234.5", "1.234,5").replace("0.25", "0,25"),
    "thousands.csv": CLEAN.replace("1234.5", '"1,234.50"'),
    "bom and crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends.csv": CLEAN.replace("\n", "\r\n", 2),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "utf-16.csv": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": CLEAN.encode("cp1252"),
    "title.csv": "Calls, by city\nExported today,,,\n\n" + CLEAN,
    "excel hint.csv": "sep=;\n" + SEMICOLONS,
    "blank rows.csv": CLEAN.replace("yes\n", "yes\n\n,,,\n  \n") + "\n,,,\n",
    "spaces.csv": SEMICOLONS.replace(";", " ; "),
    "missing.csv": CLEAN.replace(",,", ",-,"),
    "backslashes.csv": CLEAN.replace('""b""', '\\"b\\"'),
    "data.csv.bz2": bz2.compress(CLEAN.encode()),
    "data.zip": zipped(CLEAN),
    "_gzip: without a suffix": gzip.compress(CLEAN.encode()),
    "lines.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "lines.json": JSON_LINES.encode("utf-16"),
    "an array on each line.json": "".join(json.dumps(part) + "\n" for part in (RECORDS[:2], RECORDS[2:])),
    "an array on one line.json": json.dumps(RECORDS) + "\n\n",
    "array.json": "\ufeff" + json.dumps(RECORDS, indent=2),
}
NOT_UTF_8 = {"windows.csv": ["cp1252"]}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_rows(read, tmp_path, recwarn, name):
    assert rows_of(read(save(tmp_path, VARIANTS[name], name))) == ROWS
    warned = [re.search("is not UTF-8, and is read as (.*?)[.]", str(warning.message)) for warning in recwarn]
    assert [found[1] for found in warned if found] == NOT_UTF_8.get(name, [])


@pytest.mark.parametrize("compress", [lzma.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
def test_other_compressions_are_told_by_their_content(tmp_path, compress):
    with open_bytes(save(tmp_path, compress(CLEAN.encode()))) as file:
        assert file.read() == CLEAN.encode()


def test_a_stray_byte_stops_the_job_and_a_named_encoding_is_read(read, tmp_path):
    far_down = CLEAN.encode() + (b"x" * 1000 + b",1,2,no\n") * 1100 + b"caf\xe9,1,2,no\n"
    with pytest.raises(JobError, match=r"line 1105 of .* is not UTF-8.*--encoding"):
        read(save(tmp_path, far_down))
    russian = save(tmp_path, "city,y\nМосква,1\n".encode("cp1251"))  # noqa: RUF001
    assert rows_of(read(russian, encoding="cp1251"), ["city"]) == [("Москва",)]


@pytest.mark.filterwarnings("ignore:.*is read as cp1252")
def test_only_a_named_encoding_holds_for_later_files(read, tmp_path):
    file = save(tmp_path, "city,y\nKraków,1\n".encode("cp1250"))
    assert read(file).habits.encoding is None
    assert read(file, encoding="cp1250").habits.encoding == "cp1250"


@pytest.mark.parametrize("title", ["Users to score\n", "Users, by signup\n\n"])
def test_a_title_above_one_column(read, tmp_path, title):
    file = save(tmp_path, title + "user\nann\nbob\n")
    with pytest.warns(match="above the header"):
        assert rows_of(read(file, "user"), ["user"]) == [("ann",), ("bob",)]


def test_one_column_of_another_name_may_be_a_title(read, tmp_path):
    with pytest.raises(JobError, match=r"only column is 'Users to score'.*--skip-rows"):
        read(save(tmp_path, "Users to score\nid\nann\n")).column("user", "for the user")


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.orc.write_table])
def test_columnar_files_whatever_their_name(read, tmp_path, write):
    write(pa.Table.from_pylist(RECORDS), tmp_path / "export.dat")
    assert rows_of(read(tmp_path / "export.dat")) == ROWS


@pytest.mark.filterwarnings("ignore:.*is read as cp1252")
def test_a_folder_and_a_glob_of_unlike_files(read, tmp_path):
    save(tmp_path, "y;zip;net.price;city\nyes;007;1234.5;Zürich\n".encode("cp1252"), "day=1/a.csv")
    save(tmp_path, CLEAN.replace("Zürich,1234.5,007,yes\n", ""), "day=2/b.csv")
    save(tmp_path, "", "_SUCCESS")
    table = read(tmp_path)
    assert rows_of(table) == rows_of(read(tmp_path / "*" / "*.csv")) == ROWS
    assert table.partitions == {"day"} and rows_of(table, ["day"]) == [(1,), (2,), (2,)]
    save(tmp_path, "town,y\na,no\n", "day=3/c.csv")
    with pytest.raises(JobError, match=r"c\.csv and .* have different columns"):
        read(tmp_path)


def test_a_table_and_a_query(read, spark):
    spark.createDataFrame(ROWS, NAMES).coalesce(1).write.partitionBy("y").saveAsTable("calls")
    table = read("table:calls")
    assert set(rows_of(table)) == set(ROWS) and table.partitions == {"y"}
    assert rows_of(read("sql:SELECT * FROM calls WHERE y = 'yes'")) == ROWS[:1]


def test_json_with_nan_and_with_brackets_in_its_text(read, tmp_path):
    table = read(save(tmp_path, '{"x": NaN, "y": "}{"}\n\n{"x": -Infinity, "y": "]["}\n', "data.jsonl"))
    assert rows_of(table, ["y"]) == [("}{",), ("][",)] and rows_of(table, ["x"])[1] == (float("-inf"),)


def test_no_header(read, tmp_path):
    file, names = save(tmp_path, CLEAN.partition("\n")[2]), ["_c0", "_c1", "_c2", "_c3"]
    assert rows_of(read(file, "_c3"), names) == ROWS
    with pytest.raises(JobError, match="seems to have no header, so its columns are _c0 to _c3"):
        read(file).column("y", "for the label")


@pytest.mark.filterwarnings("ignore:.*is read as cp1252")
def test_oddities_beyond_the_sniffed_head_of_a_split_file(read, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "SPLIT_FROM_BYTES", 0)
    text = "y,note\n" + f"no,{'x' * 2000}\n" * 600 + 'yes,"café\nno,more"\n'
    rows = rows_of(read(save(tmp_path, text.encode("cp1252"))), ["note"])
    assert len(rows) == 601 and rows[-1] == ("café\nno,more",)


def test_columns_get_the_types_that_all_their_cells_allow(read, tmp_path):
    text = (
        "long,huge,flag,day,wall,zoned,y\n"
        "9223372036854775807,9223372036854775808,TRUE,2024-02-29,2024-03-31 02:30,2024-01-01T01:00:00+01:00,1\n"
    )
    table = read(save(tmp_path, text))
    zoned = datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc).astimezone().replace(tzinfo=None)
    assert rows_of(table, table.names[:-1]) == [
        (2**63 - 1, str(2**63), True, datetime.date(2024, 2, 29), datetime.datetime(2024, 3, 31, 2, 30), zoned)
    ]


@pytest.mark.parametrize(
    ("text", "message", "options", "value"),
    [
        ("x;y\n1,234;1\n", "'1,234'.*--decimal", {"decimal": ","}, 1.234),
        ("x;z;y\n1.234;0,5;1\n", "'1.234'.*--decimal", {"decimal": ","}, 1234),
        ("x,y\nunknown,1\n" + "1,0\n" * 20, "'unknown'.*--missing", {"missing": ["unknown"]}, None),
        (
            "x,y\n01/02/2024,1\n",
            "'01/02/2024'.*--date-format",
            {"date_format": "dd/MM/yyyy"},
            datetime.date(2024, 2, 1),
        ),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_resolves_it(read, tmp_path, text, message, options, value):
    with pytest.raises(JobError, match=f"column 'x' holds {message}"):
        read(save(tmp_path, text))
    assert rows_of(read(tmp_path, **options), ["x"])[0] == (value,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n" + CLEAN + "Bern,1,2\n", "line 6 of .* has 3 fields, and the header has 4"),
        (CLEAN + "Bern,1,2,no,extra\n", "line 5 of .* has 5 fields"),
        (CLEAN + 'Bern,1,2,"no\nRome,1,2,no\n', "line 5 of .* a quote opens"),
        (JSON_LINES + '{"y": \n', "line 4 of .* is not a JSON record"),
        (JSON_LINES.rstrip() + JSON_LINES, "line 3 of .* goes on after the end of a JSON value"),
        (JSON_LINES.replace("\n", ",", 1), "line 1 of .* goes on after"),
        (JSON_LINES + '{"y": 1} and more\n', "line 4 of .* goes on after"),
        (json.dumps(RECORDS) * 2, "line 1 of .* goes on after"),
        ((json.dumps(RECORDS, indent=1) + "\n") * 2, "line 21 of .* goes on after"),
        (gzip.compress(CLEAN.encode())[:-20], "cut short"),
        (" \n\n", "is empty"),
        ("x,y\n$5,1\n", r"'\$5'.*not a plain number"),
        ("x,y\n2023-02-30,1\n", "not a valid time"),
        ("x,y\n" + "2023-02-03,1\n" * 10 + "soon,1\n", "'soon'.*not a time"),
        ("x,y\n1.5,1\n2.5-,1\n", "'2.5-'.*not a plain number"),
        ("x,y\n1.5 kg,1\n", "'1.5 kg'.*not a plain number"),
        ("a,b;c\n1,2;3\n", "--delimiter"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
    ],
    ids=range(18),
)
def test_a_broken_file_is_reported_with_where(read, tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        read(save(tmp_path, content, "data"))


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [
        (["1.0", "0"], None, "1"),
        (["-1", "+1"], None, "1"),
        (["TRUE", "false", "True"], None, "true"),
        (["No", " YES "], None, "yes"),
        (["won", "lost"], "Lost", "lost"),
        (["won", "lost"], None, JobError("--positive")),
        (["won", "lost"], "win", JobError("doesn't occur")),
        (["no", "No"], None, JobError("only one class: 'no' in 2")),
        (["0", "1", "2"], None, JobError("must have two values")),
        (["0", "1", None], None, JobError("missing in 1 row")),
    ],
)
def test_labels(spark, tmp_path, values, positive, expected):
    file = str(tmp_path / "data.parquet")
    pyarrow.parquet.write_table(pa.table({"y": values, "x": range(len(values))}), file)
    data = {"label": "y", "valid": file} | ({} if positive is None else {"positive": positive})
    with pytest.raises(JobError, match=str(expected)) if isinstance(expected, JobError) else contextlib.nullcontext():
        jobs.prepare(file, tmp_path / "out", {"data": data})
        assert json.loads((tmp_path / "out" / "prepared.json").read_text())["classes"]["positive"] == expected
