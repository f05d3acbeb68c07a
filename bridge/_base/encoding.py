"""The encoding of a user's text file: one of those that the manual lists, or none."""

from __future__ import annotations

import codecs
from collections.abc import Iterable

import charset_normalizer

UTF_8 = "utf-8"
WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # lines of text in these always hold NUL bytes
NARROW = ["cp1252"]
# Windows' code pages for Western, Central European, Turkish and Baltic text. No file says which of them it is in.
SIMILAR_CODE_PAGES = ["cp1252", "cp1250", "cp1254", "cp1257"]
SHARED_BYTES = bytes(
    byte for byte in range(256) if len({bytes([byte]).decode(name, "replace") for name in SIMILAR_CODE_PAGES}) == 1
)
SAMPLE_LINES = 1000


def wide_encoding(head: bytes) -> str | None:
    return _best(head, WIDE)


def narrow_encoding(lines: Iterable[bytes], usual: str | None = None) -> str | None:
    """Return UTF-8, else the `usual` encoding, else Windows-1252 if its relatives would give the same text.

    It is None for any other text, and for a mixture, such as UTF-8 with a stray byte.
    """
    # Among many plain lines charset_normalizer overlooks the few that matter, so it gets only those.
    unusual: dict[bool, list[bytes]] = {True: [], False: []}
    for line in lines:
        if not usual and is_ambiguous(line):
            return None
        if not line.isascii() and len(alike := unusual[is_utf8(line + b"\n")]) < SAMPLE_LINES:
            alike.append(line)
    if not unusual[False]:
        return UTF_8
    if unusual[True]:
        return None
    return usual or _best(b"".join(unusual[False]), NARROW)


def is_ambiguous(line: bytes) -> bool:
    """Return whether a line isn't UTF-8, and is another text in Windows-1252 than in one of its relatives."""
    return bool(line.translate(None, SHARED_BYTES)) and not is_utf8(line + b"\n")


def is_utf8(data: bytes) -> bool:
    """It may end in the middle of a character."""
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeError:
        return False
    return True


def decoded(data: bytes) -> str:
    """A small file in UTF-8, UTF-16 or UTF-32, such as a config. Raises `UnicodeError`."""
    encoding = wide_encoding(data) if b"\0" in data else UTF_8
    if encoding is None:
        raise UnicodeError("it has NUL bytes")
    return data.decode(encoding).removeprefix("\ufeff")


def _best(data: bytes, encodings: list[str]) -> str | None:
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings).best()
    return None if match is None else codecs.lookup(match.encoding).name
