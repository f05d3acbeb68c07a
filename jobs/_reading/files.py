"""Find the files behind a path, and open them whatever their compression and encoding. No Spark."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlparse

import pyarrow as pa

from tensorspan.bridge._base.errors import suggestion

from .._base.errors import JobError

HEAD_BYTES = 1 << 20
COMPRESSIONS = {b"\x1f\x8b": "gz", b"BZh9": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zst", b"PK\x03\x04": "zip"}
SUFFIXES = {
    "csv": "csv", "tsv": "csv", "psv": "csv", "tab": "csv",
    "json": "json", "jsonl": "json", "ndjson": "json",
    "parquet": "parquet", "pq": "parquet", "orc": "orc",
}  # fmt: skip


def is_remote(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", path)) and not path.startswith("file:")


def local_path(path: str) -> Path:
    return Path(unquote(urlparse(path).path) if path.startswith("file:") else os.path.expanduser(path))


def list_files(path: str) -> tuple[Path, list[Path]]:
    """The folder that the files' `key=value` folders start from, and the files that aren't empty, by name."""
    given = local_path(path)
    matches = [given] if given.exists() else [Path(match) for match in glob.glob(str(given), recursive=True)]
    if not matches:
        near = suggestion(given.name, os.listdir(given.parent)) if given.parent.is_dir() else ""
        raise JobError(f"there is no file at {path}. {near if near.startswith('Did') else 'Check the path.'}")
    files = set()
    for match in matches:
        if not match.is_dir():
            files |= {match} if match == given or not _hidden(match.name) else set()
        for folder, folders, names in os.walk(match, followlinks=True):
            if "_delta_log" in folders:
                raise JobError(f"{folder} is a Delta table, whose files include deleted rows. Give it as table:NAME.")
            folders[:] = [name for name in folders if not _hidden(name)]
            files |= {Path(folder, name) for name in names if not _hidden(name)}
    filled = sorted(Path(os.path.abspath(file)) for file in files if file.stat().st_size)
    if not filled:
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    base = os.path.abspath(given) if given.is_dir() else os.path.commonpath([file.parent for file in filled])
    return Path(base), filled


def format_by_name(name: str) -> str | None:
    parts = name.lower().split(".")[1:][-2:]
    return next((SUFFIXES[part] for part in reversed(parts) if part in SUFFIXES), None)


def format_of(file: Path) -> str:
    head = read_head(file, 4096)
    if head.startswith(b"PAR1") or (head.startswith(b"ORC") and b"\0" in head):
        return "parquet" if head.startswith(b"PAR1") else "orc"
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise JobError(f"{file} is an Excel workbook. Save the sheet as CSV.")
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return format_by_name(file.name) or ("json" if re.match(rb'(\[\s*)?\{\s*"', start) else "csv")


def compression_of(file: Path) -> str | None:
    with _readable(file), file.open("rb") as raw:
        start = re.sub(rb"^BZh[1-9]", b"BZh9", raw.read(6))
    return next((name for magic, name in COMPRESSIONS.items() if start.startswith(magic)), None)


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    openers: dict[str | None, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, None: open}
    kind = compression_of(file)
    with _readable(file), contextlib.ExitStack() as stack:
        if kind == "zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(names) != 1:
                what = "an Excel workbook. Save the sheet as CSV" if "xl/workbook.xml" in names else None
                raise JobError(f"{file} is {what or f'an archive of {len(names)} files. Unpack it first'}.")
            yield stack.enter_context(archive.open(names[0]))
        else:
            yield stack.enter_context(pa.input_stream(file, "zstd") if kind == "zst" else openers[kind](file, "rb"))


@contextlib.contextmanager
def open_text(file: Path, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    with open_bytes(file) as raw:
        try:
            yield io.TextIOWrapper(raw, "utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)
        except UnicodeError as error:
            raise JobError(f"{file} is not all {encoding} ({error}). Name its encoding with --encoding.") from None


def read_head(file: Path, size: int = HEAD_BYTES) -> bytes:
    with open_bytes(file) as raw:
        return raw.read(size)


def encoding_of(head: bytes, given: str | None) -> str:
    if given:
        return codecs.lookup(given).name.removesuffix("-sig")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for name, high_bytes in (("utf-16-le", head[1:200:2]), ("utf-16-be", head[:200:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return name
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeError:
        return "cp1252"
    return "utf-8"


def is_utf8(file: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with open_bytes(file) as raw:
        try:
            while chunk := raw.read(1 << 24):
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
        except UnicodeError:
            return False
    return True


def _hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$")) and "=" not in name


@contextlib.contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise JobError(f"can't read {file}: {error}. If it is cut short or damaged, fetch it again.") from None
