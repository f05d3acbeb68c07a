"""Detect the encoding of a user's text file. Only the encodings that the manual lists are recognized."""

from __future__ import annotations

import codecs
from collections.abc import Iterable

import charset_normalizer

UTF_8 = "utf-8"
WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # Lines of text in these always contain NUL bytes.
NARROW = ["cp1252"]
# Windows code pages for Western, Central European, Turkish and Baltic text. A file doesn't say which one it uses.
SIMILAR_CODE_PAGES = ["cp1252", "cp1250", "cp1254", "cp1257"]
SHARED_BYTES = bytes(
    byte for byte in range(256) if len({bytes([byte]).decode(name, "replace") for name in SIMILAR_CODE_PAGES}) == 1
)
SAMPLE_LINES = 1000


def wide_encoding(head: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 encoding of a file that starts with `head`, or None if it has neither."""
    return _best(head, WIDE)


def narrow_encoding(lines: Iterable[bytes], usual: str | None = None) -> str | None:
    """Return the encoding of lines that are not in UTF-16 or UTF-32, or None if it is uncertain.

    The candidates are UTF-8, then `usual`, and then Windows-1252 if the similar code pages would give the same text. A
    mixture, such as UTF-8 with a stray byte, gives None.
    """
    # charset_normalizer overlooks a few non-ASCII lines among many ASCII ones, so it gets only the former. They are
    # grouped by whether they are valid UTF-8.
    non_ascii: dict[bool, list[bytes]] = {True: [], False: []}
    for line in lines:
        if not usual and is_ambiguous(line):
            return None
        if line.isascii():
            continue
        sample = non_ascii[is_utf8(line + b"\n")]
        if len(sample) < SAMPLE_LINES:
            sample.append(line)
    if not non_ascii[False]:
        return UTF_8
    if non_ascii[True]:
        return None
    return usual or _best(b"".join(non_ascii[False]), NARROW)


def is_ambiguous(line: bytes) -> bool:
    """Return whether a line isn't UTF-8, and decodes differently in Windows-1252 and a similar code page."""
    return bool(line.translate(None, SHARED_BYTES)) and not is_utf8(line + b"\n")


def is_utf8(data: bytes) -> bool:
    """Return whether `data` is valid UTF-8. It may end in the middle of a character."""
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeError:
        return False
    return True


def decoded(data: bytes) -> str:
    """Decode a small file, such as a config, from UTF-8, UTF-16 or UTF-32. Raises `UnicodeError`."""
    encoding = wide_encoding(data) if b"\0" in data else UTF_8
    if encoding is None:
        raise UnicodeError("it has NUL bytes")
    return data.decode(encoding).removeprefix("\ufeff")


def _best(data: bytes, encodings: list[str]) -> str | None:
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings).best()
    return None if match is None else codecs.lookup(match.encoding).name
