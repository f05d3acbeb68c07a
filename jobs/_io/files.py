"""List the local files behind a path, and open them whatever their compression and encoding, without Spark."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import errno
import functools
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import filetype
import pyarrow as pa

from tensorspan.bridge._base.encoding import UTF_8, is_utf8, narrow_encoding, wide_encoding
from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge._base.spark import is_dataframe
from tensorspan.bridge._base.storage import json_sha256

from .._artifacts.own_files import is_jobs_folder, is_scratch
from .._base.errors import JobError
from .._config.config import Config

HEAD_BYTES = 1 << 20
HIDDEN_STARTS = (".", "_", "~$")
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.input_stream(file, "zstd"),
}
SUFFIXES = {
    "csv": "csv", "tsv": "csv", "psv": "csv", "tab": "csv",
    "json": "json", "jsonl": "json", "ndjson": "json",
    "parquet": "parquet", "pq": "parquet", "orc": "orc",
}  # fmt: skip


def is_remote(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", path)) and not path.startswith("file:")


def is_sql(path: str) -> bool:
    return path.startswith(("table:", "sql:"))


def check_exists(source: object) -> None:
    """Raise `JobError` if a source has the wrong type, or is a local path without data. Others need Spark to check."""
    if source is None or is_dataframe(source):
        return
    if not isinstance(source, str | os.PathLike):
        raise JobError(f"the data must be a Spark DataFrame or a path, not a {type(source).__name__}.")
    if (path := _local_pattern(source)) is not None:
        list_files(path)


def fingerprint(source: object, config: Config) -> str | None:
    """Return a hash that changes when the local files that a job reads do, or None if the job reads anything else."""
    vocabularies = [getattr(feature, "file", None) for feature in config.features.values()]
    sources = [source, config.data.valid, config.data.test, *vocabularies]
    listed = []
    for path in (_local_pattern(source) for source in sources if source is not None):
        if path is None:
            return None
        listed.append([(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in list_files(path)[1]])
    return json_sha256([listed, config.data.valid, config.data.test])


def _local_pattern(source: object) -> str | None:
    """Return the source as a local path or glob, or None if it is anything else."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.fspath(source)
    return None if is_sql(path) or is_remote(path) else path


def local_path(path: str) -> Path:
    """Convert a path or a `file:` URI to a `Path`. As in Spark, %, ? and # in the URI are ordinary characters."""
    if path.startswith("file:"):
        return Path(re.sub(r"^file:(//[^/]*)?", "", path))
    return Path(os.path.expanduser(path))


def list_files(path: str) -> tuple[Path, list[Path]]:
    """Return the base folder for `key=value` partitions, and the sorted, non-empty files of a path or glob."""
    given = local_path(path)
    matches = [given] if given.exists() else _matches(given)
    if not matches:
        hint = suggestion(given.name, os.listdir(given.parent)) if given.parent.is_dir() else ""
        raise JobError(f"there is no file at {path}. {hint if hint.startswith('Did') else 'Check the path.'}")
    files = set()
    for match in matches:
        if not match.is_dir():
            files |= {match}
        for folder, folders, names in os.walk(match, followlinks=True):
            if "_delta_log" in folders:
                raise JobError(f"{folder} is a Delta table, whose files include deleted rows. Give it as table:NAME.")
            folders[:] = [name for name in folders if not _hidden(name) and not is_jobs_folder(Path(folder, name))]
            files |= {Path(folder, name) for name in names if not _hidden(name)}
    for file in sorted(file for file in files if not file.exists()):
        raise JobError(f"{file} is a link to a file that is missing. Restore that file, or remove the link.")
    filled = sorted(Path(os.path.abspath(file)) for file in files if file.stat().st_size)
    if not filled:
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    base = os.path.abspath(given) if given.is_dir() else os.path.commonpath([file.parent for file in filled])
    return Path(base), filled


def _matches(pattern: Path) -> list[Path]:
    """Expand a glob. Wildcards skip what `list_files` skips in a folder: hidden names, and our jobs' own folders."""
    fixed = next((index for index, part in enumerate(pattern.parts) if glob.has_magic(part)), len(pattern.parts))
    start = Path(*pattern.parts[:fixed])
    asked_for = [part for part in pattern.parts[fixed:] if part.startswith(HIDDEN_STARTS)]

    @functools.cache
    def is_passed_over(path: Path) -> bool:
        if path in (start, path.parent):
            return False
        if _hidden(path.name) and not any(fnmatchcase(path.name, part) for part in asked_for):
            return True
        return is_scratch(path.name) or is_passed_over(path.parent) or (path.is_dir() and is_jobs_folder(path))

    matches = map(Path, glob.glob(str(pattern), recursive=True))
    return [match for match in matches if not is_passed_over(match)]


def format_by_name(name: str) -> str | None:
    parts = name.lower().split(".")[1:][-2:]
    return next((SUFFIXES[part] for part in reversed(parts) if part in SUFFIXES), None)


def format_of(file: Path) -> str:
    """Detect a local file's format from its first bytes and its name."""
    head = read_head(file, 4096)
    if head.startswith(b"PAR1") or (head.startswith(b"ORC") and b"\0" in head):
        return "parquet" if head.startswith(b"PAR1") else "orc"
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise JobError(f"{file} is an Excel workbook. Save the sheet as CSV.")
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return format_by_name(file.name) or ("json" if re.match(rb'(\[\s*)?\{\s*"', start) else "csv")


def compression_of(file: Path) -> str | None:
    """Detect a file's compression from its content, since its name may be wrong. Return None if it has none."""
    with _readable(file):
        kind = filetype.archive_match(file)
    return kind.extension if kind and kind.extension in (*DECOMPRESSORS, "zip") else None


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    kind = compression_of(file)
    with _readable(file), contextlib.ExitStack() as stack:
        if kind is None:
            yield stack.enter_context(file.open("rb"))
        elif kind == "zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            yield stack.enter_context(archive.open(_only_member(archive)))
        else:
            yield stack.enter_context(DECOMPRESSORS[kind](file))


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if "xl/workbook.xml" in names:
        raise JobError(f"{archive.filename} is an Excel workbook. Save the sheet as CSV.")
    if len(names) != 1:
        raise JobError(f"{archive.filename} is an archive of {len(names)} files. Unpack it first.")
    return names[0]


@contextlib.contextmanager
def open_text(file: Path, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    with open_bytes(file) as raw:
        try:
            yield io.TextIOWrapper(raw, "utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)
        except UnicodeError as error:
            raise JobError(f"{file} is not all {encoding} ({error}). Name its encoding with --encoding.") from None


def check_readable(file: Path) -> None:
    """Read a file to its end, which is where a truncated compressed file fails. Raises `JobError` if it does."""
    with open_bytes(file) as raw:
        while raw.read(HEAD_BYTES):
            pass


def read_head(file: Path, size: int = HEAD_BYTES) -> bytes:
    with open_bytes(file) as raw:
        return raw.read(size)


def encoding_of(file: Path | str, head: bytes, given: str | None, usual: str | None = None) -> str:
    """Return the `given` encoding, or detect a file's encoding from `head`, its first bytes.

    If `head` is valid UTF-8, the rest isn't read. A remote file is passed as a `str`, and only its head is available.
    """
    if given:
        return codecs.lookup(given).name.removesuffix("-sig")
    if b"\0" in head:
        if encoding := wide_encoding(head):
            return encoding
        raise JobError(
            f"{file} has NUL bytes, so it is not text in UTF-8, nor is it Parquet or ORC. "
            "If it is text, remove them, or name its --encoding."
        )
    if is_utf8(head):
        return UTF_8
    if isinstance(file, Path):
        return whole_encoding(file, usual)
    raise JobError(f"{file} is not UTF-8, and only local files are repaired. Convert it, or copy it here.")


def whole_encoding(file: Path, usual: str | None = None) -> str:
    """Detect a file's encoding from all of its bytes. `usual` is the training data's, if that wasn't UTF-8."""
    with open_text(file, "latin-1") as lines:  # Latin-1 keeps every byte, and text mode handles all line ends.
        encoding = narrow_encoding((line.encode("latin-1") for line in lines), usual)
    if encoding:
        return encoding
    with open_text(file, "latin-1") as lines:
        number = next(n for n, line in enumerate(lines, 1) if not is_utf8(line.encode("latin-1") + b"\n"))
    raise JobError(
        f"line {number} of {file} is not UTF-8, and the file's bytes don't show which encoding it has. "
        "If the rest is UTF-8, correct that line. Otherwise name its --encoding: cp1252 for Western European text, "
        "cp1250 for Central European, cp1251 for Cyrillic, and so on."
    )


def _hidden(name: str) -> bool:
    return name.startswith(HIDDEN_STARTS) and "=" not in name


@contextlib.contextmanager
def _readable(file: Path) -> Iterator[None]:
    """Turn errors of reading and decompression into a `JobError` that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:  # The caller was writing a repaired copy.
            raise JobError(f"there is no room for a repaired copy of {file}. Free some space beside --out.") from None
        raise JobError(f"can't read {file}: {error}. If it is cut short or damaged, fetch it again.") from None
