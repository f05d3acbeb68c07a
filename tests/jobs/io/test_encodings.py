"""Which encoding a file is read in. This needs no Spark."""

import gzip

import pytest

from tensorspan.jobs import JobError
from tensorspan.jobs._io.compression import read_head
from tensorspan.jobs._io.text.encoding import encoding_of, open_text, whole_encoding
from tensorspan.jobs._io.text.text_file import HEAD_BYTES

PLAIN = "".join(f"Bern,{number}.5,no\n" for number in range(30_000))
HEADER = "city,price,y\n"


def text_of(path, content):
    path.write_bytes(content)
    encoding = encoding_of(path, read_head(path, HEAD_BYTES), None)
    with open_text(path, whole_encoding(path) if encoding == "utf-8" else encoding) as file:
        return file.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "rows", ["Zürich,5 €,yes\n", "„groß“,1,no\r", PLAIN + "Malmö café,20 °C,yes\n" + PLAIN], ids=len
)
def test_each_documented_encoding_gives_the_text(tmp_path, encoding, rows):
    assert text_of(tmp_path / "f", (HEADER + rows).encode(encoding)) == HEADER + rows.replace("\r", "\n")


@pytest.mark.parametrize("rows", ["\x1b[0m\x01,1,no\n", "ZÃ¼rich,1,no\n", "東京,😀,!@#$%^&*\n", "ü" * 600_000], ids=len)
def test_utf_8_is_read_as_it_is_however_odd_it_looks(tmp_path, rows):
    assert text_of(tmp_path / "f", (HEADER + rows).encode()) == HEADER + rows


@pytest.mark.parametrize(
    ("city", "encoding"),
    [("Łódź", "cp1250"), ("Plzeň", "cp1250"), ("Iğdır", "cp1254"), ("Rīga", "cp1257"), ("São João", "cp1252")],  # noqa: RUF001
)
def test_text_that_related_code_pages_read_differently_needs_its_encoding(tmp_path, city, encoding):
    text = HEADER + "Kraków,1,no\n" * 2000 + f"{city},1,yes\n"
    with pytest.raises(JobError, match=r"is not UTF-8.*--encoding"):
        text_of(tmp_path / "f", text.encode(encoding))
    assert whole_encoding(tmp_path / "f", in_training=encoding) == encoding


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("filler", ["", PLAIN * 3], ids=len)
@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("Zürich,1,yes\n".encode(), b"caf\xe9,1,no\n"),
        (b"Rome,1,yes\n", "Москва,1,да\nПетербург,2,нет\n".encode("cp1251")),  # noqa: RUF001
        (b"Rome,1,yes\n", "東京都,1,no\n大阪,2,no\n".encode("shift_jis")),
    ],
    ids=["a stray byte", "Windows-1251", "Shift JIS"],
)
def test_any_other_file_is_refused_with_its_line_and_the_flag(tmp_path, pack, filler, first, last):
    line = 3 + filler.count("\n")
    with pytest.raises(JobError, match=f"line {line} of .* is not UTF-8.*--encoding"):
        text_of(tmp_path / "f", pack(HEADER.encode() + first + filler.encode() + last))
