"""Tell the keys that go with a column, such as its mask, from columns that only have such a name."""

from __future__ import annotations

import re

COMPANION_SUFFIX = re.compile(r"_((lengths|offsets|mask)(_\d+)?|indices|size)\Z")


class ColumnKey(str):
    """The key of a column of its own, such as a user's `face_mask`, which `to_spark` must not fold into `face`.

    The mark is on the key, so that it outlives whatever is done to the dict or to its arrays.
    """

    __slots__ = ()


class CompanionKey(str):
    """The key of a mask, or of a vector's indices or sizes, that the bridge made for another key."""

    __slots__ = ()


def column_key(name: str) -> str:
    """A plain string, unless the name looks like that of a companion."""
    return ColumnKey(name) if COMPANION_SUFFIX.search(name) else name
