"""Tell companion keys, such as a column's mask or lengths, from columns whose names merely look like them."""

from __future__ import annotations

import re

COMPANION_SUFFIX = re.compile(r"_((lengths|offsets|mask)(_\d+)?|indices|size)\Z")


class ColumnKey(str):
    """The key of an independent column, such as a user's `face_mask`, which `to_spark` must not fold into `face`.

    The key itself carries the mark, so the mark survives whatever is done to the dict or to its arrays.
    """

    __slots__ = ()


class CompanionKey(str):
    """The key of a mask, or of a vector's indices or sizes, that the bridge made for another key."""

    __slots__ = ()


def column_key(name: str) -> str:
    """Return the name as a `ColumnKey` if it looks like a companion key, and otherwise unchanged."""
    return ColumnKey(name) if COMPANION_SUFFIX.search(name) else name
