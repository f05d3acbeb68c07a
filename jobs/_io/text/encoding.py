"""Open a local file as text, and tell its encoding if the user named none."""

from __future__ import annotations

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tensorspan.bridge._base.encoding import UTF_8, is_utf8, narrow_encoding, wide_encoding

from ..._base.errors import JobError
from ..compression import open_bytes


@contextlib.contextmanager
def open_text(file: Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(file) as raw:
        try:
            yield io.TextIOWrapper(raw, "utf-8-sig" if encoding == UTF_8 else encoding)
        except UnicodeError as error:
            raise JobError(f"{file} is not all {encoding} ({error}). Name its encoding with --encoding.") from None


def encoding_of(file: Path | str, head: bytes, given: str | None, in_training: str | None = None) -> str:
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
        return whole_encoding(file, in_training)
    raise JobError(f"{file} is not UTF-8, and only local files are repaired. Convert it, or copy it here.")


def whole_encoding(file: Path, in_training: str | None = None) -> str:
    """Detect a file's encoding from all of its bytes. `in_training` is the one that was named then."""
    with open_text(file, "latin-1") as lines:  # Latin-1 keeps every byte, and text mode handles all line ends.
        encoding = narrow_encoding((line.encode("latin-1") for line in lines), in_training)
    if encoding:
        return encoding
    with open_text(file, "latin-1") as lines:
        number = next(n for n, line in enumerate(lines, 1) if not is_utf8(line.encode("latin-1") + b"\n"))
    raise JobError(
        f"line {number} of {file} is not UTF-8, and the file's bytes don't show which encoding it has. "
        "If the rest is UTF-8, correct that line. Otherwise name its --encoding: cp1252 for Western European text, "
        "cp1250 for Central European, cp1251 for Cyrillic, and so on."
    )
