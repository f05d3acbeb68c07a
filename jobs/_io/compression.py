"""Read a local file's bytes, whatever its compression."""

from __future__ import annotations

import bz2
import contextlib
import errno
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filetype
import pyarrow as pa

from .._base.errors import JobError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.input_stream(file, "zstd"),
}


def compression_of(file: Path) -> str | None:
    """Detect a file's compression from its content, since its name may be wrong. Return None if it has none."""
    with _as_job_error(file):
        kind = filetype.archive_match(file)
    return kind.extension if kind and kind.extension in (*DECOMPRESSORS, "zip") else None


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    compression = compression_of(file)
    with _as_job_error(file), contextlib.ExitStack() as stack:
        if compression is None:
            yield stack.enter_context(file.open("rb"))
        elif compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            yield stack.enter_context(archive.open(_only_member(archive)))
        else:
            yield stack.enter_context(DECOMPRESSORS[compression](file))


def read_head(file: Path, size: int) -> bytes:
    with open_bytes(file) as raw:
        return raw.read(size)


def check_readable(file: Path) -> None:
    """Read a file to its end, which is where a truncated compressed file fails. Raises `JobError` if it does."""
    with open_bytes(file) as raw:
        while raw.read(1 << 20):
            pass


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if "xl/workbook.xml" in names:
        raise JobError(f"{archive.filename} is an Excel workbook. Save the sheet as CSV.")
    if len(names) != 1:
        raise JobError(f"{archive.filename} is an archive of {len(names)} files. Unpack it first.")
    return names[0]


@contextlib.contextmanager
def _as_job_error(file: Path) -> Iterator[None]:
    """Turn errors of reading and decompression into a `JobError` that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:  # The caller was writing a repaired copy.
            raise JobError(f"there is no room for a repaired copy of {file}. Free some space beside --out.") from None
        raise JobError(f"can't read {file}: {error}. If it is cut short or damaged, fetch it again.") from None
