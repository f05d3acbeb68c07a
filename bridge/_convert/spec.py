"""The spec, in which a user says which arrays a conversion gives."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from .._arrow.values import IN_MONTHS
from .._base.errors import ConversionError
from .pixels import CHANNELS, MAX_PIXELS


@dataclass(frozen=True)
class Tensor:
    """Describes how one output array is made from the source's columns.

    docs/conversion.md has the rules for each type.

    Args:
        columns: The source column, if its name isn't the output's. A list of columns joins numbers, lists and vectors
            into one array `(n, k)`.
        dtype: A NumPy dtype, or `"str"`. A float dtype rounds to nearest, and any other cast must keep the value.
        shape: The sizes of the axes after the first. `None` or -1 takes that size from the data.
        fill: The value that replaces a null.
        pad: The value that short lists are padded with. It adds `<name>_lengths`, int64 `(n,)`.
        truncate: The side, `"start"` or `"end"`, that is cut from lists longer than `shape`.
        ragged: Whether to give flat values and `<name>_offsets`, int64 `(n + 1,)`. A vector then stays sparse.
        mask: Whether to add `<name>_mask`, bool `(n,)`, which is true where a value is present. `"all"` also adds a
            mask for each level of a list.

    Raises:
        ConversionError: If an option is invalid, or if two options conflict.

    Examples:
        >>> table = pa.table({"history": [[1, 2, 3], [4]]})
        >>> last_two = bridge.Tensor("history", shape=(2,), pad=0, truncate="start")
        >>> bridge.to_numpy(table, {"recent": last_two})["recent"].tolist()
        [[2, 3], [4, 0]]
    """

    columns: str | Sequence[str] | None = None
    _: KW_ONLY
    dtype: Any = None
    shape: Sequence[int | None] | None = None
    fill: object = None
    pad: object = None
    truncate: Literal["start", "end"] | None = None
    ragged: bool = False
    mask: bool | Literal["all"] = False

    def __post_init__(self) -> None:
        if self.columns is not None and not isinstance(self.columns, str):
            object.__setattr__(self, "columns", _names(self.columns, "Tensor(columns=...)"))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _dtype(self.dtype))
        if self.shape is not None:
            object.__setattr__(self, "shape", _shape(self.shape))
        if self.truncate not in (None, "start", "end"):
            raise ConversionError(f"truncate is 'start' or 'end', the side to cut, not {self.truncate!r}.")
        if self.truncate and not any(size is not None for size in self.shape or ()):
            raise ConversionError("truncate needs a length to cut to. Add one, as in shape=(50,).")
        if self.ragged and self.pad is not None:
            raise ConversionError("a Tensor is padded or ragged, not both. Remove pad or ragged.")
        if self.mask not in (False, True, "all"):
            raise ConversionError(f"mask is False, True or 'all', not {self.mask!r}.")


@dataclass(frozen=True)
class Image:
    """Describes an array of uint8 pixels `(n, height, width, channels)` that is decoded from JPEG, PNG or WebP files.

    Each image is turned upright by its EXIF orientation. A dataset stores the files, and decodes them when it is read.
    This needs the extra `images`.

    Args:
        column: The source column, if its name isn't the output's. It holds the files' bytes, or is the struct of
            Spark's `image` source. For Spark's `binaryFile` source, the default is `content`.
        size: `(height, width)`. Each image is scaled until it just covers that, and its centre is cropped. Without it,
            all images must have one size.
        mode: `"RGB"`, `"L"` for one channel of grey, or `"RGBA"`. Files in other modes are converted.

    Raises:
        ConversionError: If an option is invalid.

    Examples:
        >>> import io, PIL.Image
        >>> PIL.Image.new("RGB", (50, 30), "red").save(file := io.BytesIO(), "PNG")
        >>> table = pa.table({"photo": [file.getvalue()]})
        >>> bridge.to_numpy(table, {"photo": bridge.Image(size=(1, 2))})["photo"].tolist()
        [[[[255, 0, 0], [255, 0, 0]]]]
    """

    column: str | None = None
    _: KW_ONLY
    size: tuple[int, int] | None = None
    mode: Literal["RGB", "L", "RGBA"] = "RGB"

    def __post_init__(self) -> None:
        _check_column(self.column)
        if self.mode not in CHANNELS:
            raise ConversionError(f"mode is 'RGB', 'L' or 'RGBA', not {self.mode!r}.")
        if self.size is not None:
            is_pair = isinstance(self.size, Sequence) and len(self.size) == 2 and all(map(_is_count, self.size))
            if not is_pair or int(self.size[0]) * int(self.size[1]) > MAX_PIXELS:
                raise ConversionError(
                    f"size is (height, width), such as (224, 224), of up to {MAX_PIXELS:,} pixels, not {self.size!r}."
                )
            object.__setattr__(self, "size", tuple(map(int, self.size)))


@dataclass(frozen=True)
class Tokens:
    """Describes int32 token ids `(n, length)` that are made from a column of text, and their `<name>_lengths`.

    The ids include the tokenizer's special tokens. Shorter rows are padded at the end, with the tokenizer's padding id
    if it has one, and else with 0. This needs the extra `tokens`.

    Args:
        column: The source column, if its name isn't the output's.
        tokenizer: A `tokenizers.Tokenizer`, which is not changed, or the path of its JSON file.
        length: The number of ids in a row. The tokenizer cuts longer texts, and keeps their special tokens.

    Raises:
        ConversionError: If an option is invalid.

    Examples:
        >>> import tokenizers
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "?": 1, "tea": 2}, "?"))
        >>> words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> spec = {"text": bridge.Tokens(tokenizer=words, length=3)}
        >>> bridge.to_numpy(pa.table({"text": ["green tea"]}), spec)["text"].tolist()
        [[1, 2, 0]]
    """

    column: str | None = None
    _: KW_ONLY
    tokenizer: Any
    length: int

    def __post_init__(self) -> None:
        _check_column(self.column)
        if not _is_count(self.length):
            raise ConversionError(f"length must be a whole number of at least 1, not {self.length!r}.")
        object.__setattr__(self, "length", int(self.length))


Entry = Tensor | Image | Tokens
Spec = Mapping[str, Entry] | Sequence[str] | None


def entries_of(spec: Mapping[str, Entry] | Sequence[str]) -> list[tuple[str, Entry]]:
    names = _names([spec] if isinstance(spec, str) else spec, "the spec")
    if not isinstance(spec, Mapping):
        return [(name, Tensor()) for name in names]
    for name, entry in spec.items():
        if not isinstance(entry, Entry):
            raise ConversionError(
                f"the spec maps {name!r} to {entry!r}. Map it to a bridge.Tensor(...), an Image(...) or Tokens(...)."
            )
    return list(spec.items())


def source_columns(name: str, entry: Entry) -> list[str]:
    """Return the columns that the spec's entry `name` reads."""
    given = entry.columns if isinstance(entry, Tensor) else entry.column
    columns = name if given is None else given
    return [columns] if isinstance(columns, str) else list(columns)


def _check_column(column: object) -> None:
    if column is not None and not isinstance(column, str):
        raise ConversionError(f"column is the name of one column, not {column!r}. Pass the other options by keyword.")


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


def _names(names: Any, what: str) -> tuple[str, ...]:
    listed = tuple(names) if hasattr(type(names), "__len__") else ()
    if not listed or not all(isinstance(name, str) for name in listed):
        raise ConversionError(f"{what} must name at least one column, as strings; got {names!r}.")
    return listed


def _dtype(dtype: Any) -> Any:
    if dtype is str or (isinstance(dtype, str) and dtype == "str"):
        return "str"
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        parsed = np.dtype(object)
    is_temporal = parsed.kind in "mM" and np.datetime_data(parsed)[0] not in ("generic", "Y", "M")
    is_temporal = is_temporal or parsed == IN_MONTHS
    if not (parsed.kind in "biuf" or is_temporal) or parsed.itemsize > 8 or not parsed.isnative:
        raise ConversionError(
            f"dtype={dtype!r} is not supported. Use bool, an int or float of up to 64 bits, "
            "a time with a unit such as 'datetime64[us]', or 'str'."
        )
    return parsed


def _shape(shape: Any) -> tuple[int | None, ...]:
    error = ConversionError(f"shape={shape!r} is not a tuple of sizes, such as (28, 28).")
    try:
        listed = [shape] if isinstance(shape, int) else shape
        sizes = tuple(None if size is None or size == -1 else operator.index(size) for size in listed)
    except TypeError:
        raise error from None
    if any(size is not None and size < 0 for size in sizes):
        raise error
    return sizes
