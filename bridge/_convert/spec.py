"""The spec, in which a user says which arrays a conversion gives."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from .._arrow.values import IN_MONTHS
from .._base.errors import ConversionError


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


Spec = Mapping[str, Tensor] | Sequence[str] | None


def tensors_of(spec: Mapping[str, Tensor] | Sequence[str]) -> list[tuple[str, Tensor]]:
    names = _names([spec] if isinstance(spec, str) else spec, "the spec")
    if not isinstance(spec, Mapping):
        return [(name, Tensor()) for name in names]
    for name, tensor in spec.items():
        if not isinstance(tensor, Tensor):
            raise ConversionError(f"the spec maps {name!r} to {tensor!r}. Map it to a bridge.Tensor(...).")
    return list(spec.items())


def source_columns(name: str, tensor: Tensor) -> list[str]:
    """Return the columns that the spec's entry `name` reads."""
    columns = name if tensor.columns is None else tensor.columns
    return [columns] if isinstance(columns, str) else list(columns)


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
