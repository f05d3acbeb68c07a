"""Decide how one leaf of a column is read: its dtype, its levels of nesting, and what its nulls become."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .._arrow.lists import is_bytes, is_string
from .._arrow.schema import SHAPE, SchemaLeaf, ml_kind, unsupported_type_error
from .._arrow.values import IN_MONTHS, WIDER_DTYPE_FIX, can_cast, is_number, natural_dtype, scalar_as
from .._base.errors import ConversionError
from .spec import Tensor

NO_X64_FIX = "Without x64, JAX has only 32 bits. Set JAX_ENABLE_X64=1, or map the values to smaller ones first."


@dataclass(frozen=True)
class Level:
    """One level of nesting. In the mode "even", all its lists must have the same length.

    `size` is the length that the type or the shape asks for. With `allows_null`, an even level may also have null
    lists, which are padded.
    """

    mode: Literal["even", "padded", "ragged"]
    size: int | None = None
    allows_null: bool = False


@dataclass(frozen=True)
class Defaults:
    """The call's `fill` and `pad`, and JAX's limits: no text or times and, with `narrow`, no 64-bit dtypes.

    With `keeps_files`, images stay encoded, to be stored.
    """

    fill: object = None
    pad: object = None
    numbers_only: bool = False
    narrow: bool = False
    keeps_files: bool = False


@dataclass(frozen=True)
class Leaf:
    """The plan for reading one leaf. `input` is its column in a batch, and `descent` is as in `SchemaLeaf`."""

    name: str
    input: int
    descent: tuple[int | None, ...]
    kind: str  # One of value, bytes, text, vector, sparse and matrix.
    stored: np.dtype  # The dtype that the values are read as, before any cast.
    dtype: np.dtype
    rounds: bool
    cast_fix: str
    levels: tuple[Level, ...]
    last_axis_shape: tuple[int, ...] | None  # The shape that the last axis is reshaped to.
    truncate: str | None
    fill: Any  # If None, a null is an error unless a mask records it.
    pad: Any
    null_fill: Any  # The value that fills a null vector, or a null binary value of fixed shape.
    masks: int  # The number of depths that have a mask, counted from the row inwards.


def plan_leaf(schema_leaf: SchemaLeaf, input: int, tensor: Tensor, defaults: Defaults, *, strict: bool) -> Leaf:
    """Plan how to read one leaf as `tensor` asks.

    `strict` says that the tensor is meant for this leaf alone, so a `fill` or `pad` that doesn't fit is an error.
    """
    tensor = _with_stored_shape(schema_leaf, tensor)
    kind, stored = _kind(schema_leaf, tensor)
    requested = stored if kind in ("bytes", "text") or tensor.dtype is None else tensor.dtype
    if defaults.numbers_only:
        _check_jax_has_dtype(schema_leaf.name, kind, requested)
    dtype = requested
    if defaults.narrow and dtype.itemsize == 8:
        dtype = np.dtype(f"{dtype.kind}4")

    def option(name: str, convert: Callable[[Any], object]) -> Any:
        """Return the tensor's `fill` or `pad` or else the call's, converted. It is None if neither fits."""
        given = getattr(tensor, name)
        default = getattr(defaults, name)
        if given is not None and (value := convert(given)) is not None:
            return value
        if given is not None and strict:
            raise ConversionError(
                f"{name}={given!r} doesn't fit column {schema_leaf.name!r}, which becomes "
                f"{'text' if kind == 'text' else dtype}.\nGive a value of that type, or another dtype."
            )
        return None if default is None else convert(default)

    zero = np.zeros((), dtype)[()]
    not_a_value = None  # NaN or NaT, if the dtype has one
    if dtype.kind in "fmM":
        not_a_value = np.array("NaN" if dtype.kind == "f" else "NaT", dtype)[()]
    if kind in ("bytes", "text"):
        fill = option("fill", lambda value: b"" if is_number(value) else _encoded(value))
        is_padded = tensor.pad is not None or defaults.pad is not None
        pad = (_encoded(tensor.pad) or b"") if kind == "text" else _byte_pad(tensor.pad, dtype)
    else:
        fill = _value_or(option("fill", lambda value: scalar_as(value, dtype)), not_a_value)
        # Among booleans or times, a number that doesn't fit the dtype asks for padding with False or NaT.
        neutral = {"b": zero, "m": not_a_value, "M": not_a_value}.get(dtype.kind)
        pad = option("pad", lambda value: _value_or(scalar_as(value, dtype), neutral if is_number(value) else None))
        is_padded = pad is not None

    levels = _list_levels(schema_leaf, tensor, is_padded)
    levels += _inner_levels(schema_leaf, kind, tensor, is_padded)
    levels, last_axis_shape = _shaped(schema_leaf.name, levels, tensor.shape, kind)
    null_fill = fill
    if kind == "bytes":
        null_fill = option("fill", lambda value: _value_or(scalar_as(value, dtype), zero))
    return Leaf(
        name=schema_leaf.name,
        input=input,
        descent=schema_leaf.descent,
        kind=kind,
        stored=stored,
        dtype=dtype,
        rounds=tensor.dtype is not None or dtype != requested,
        cast_fix=WIDER_DTYPE_FIX if dtype == requested else NO_X64_FIX,
        levels=tuple(levels),
        last_axis_shape=last_axis_shape,
        truncate=tensor.truncate,
        fill=fill,
        pad=_value_or(pad, zero),
        null_fill=_value_or(null_fill, zero),
        masks=len(schema_leaf.sizes) + 1 if tensor.mask == "all" else int(tensor.mask),
    )


def _check_jax_has_dtype(name: str, kind: str, dtype: np.dtype) -> None:
    if kind == "text":
        problem = "text, which JAX lacks.\nLeave dtype='str' out to get its bytes"
    elif dtype.kind in "mM":
        problem = f"{dtype}, which JAX lacks.\nUse Tensor(dtype='int64') for a count"
    else:
        return
    raise ConversionError(f"column {name!r} would be {problem}, or cast it to a number in Spark.")


def _kind(schema_leaf: SchemaLeaf, tensor: Tensor) -> tuple[str, np.dtype]:
    """Return the leaf's kind, and the dtype that its values are read as."""
    type = schema_leaf.type
    as_text = isinstance(tensor.dtype, str)
    if is_bytes(type):
        stored = np.dtype(np.uint8) if as_text or tensor.dtype is None else tensor.dtype
        if stored.kind in "mM" or (is_string(type) and stored != np.uint8):
            raise ConversionError(
                f"column {schema_leaf.name!r} is {type}, and is not parsed as {stored}. Cast it first."
            )
        return "text" if as_text else "bytes", stored
    ml = ml_kind(type)
    natural = np.dtype(np.float64) if ml else natural_dtype(type)
    if schema_leaf.in_months:
        natural = IN_MONTHS
    if natural is None:
        raise unsupported_type_error(schema_leaf.name, type, "Cast it to a number or a string")
    if tensor.dtype is not None and (as_text or not can_cast(natural, tensor.dtype)):
        shown = ml or schema_leaf.shown_type
        raise ConversionError(
            f"column {schema_leaf.name!r} is {shown}, and can't become {tensor.dtype}. Cast it first."
        )
    if ml == "vector" and tensor.ragged:
        return "sparse", natural
    return ml or "value", natural


def _list_levels(schema_leaf: SchemaLeaf, tensor: Tensor, is_padded: bool) -> list[Level]:
    """Return a level for each list around the leaf. A size that the type fixes holds unless the tensor has a shape."""
    if tensor.ragged:
        return [Level("ragged") for _ in schema_leaf.sizes]
    if is_padded:
        return [Level("padded") for _ in schema_leaf.sizes]
    return [Level("even", size if tensor.shape is None else None) for size in schema_leaf.sizes]


def _inner_levels(schema_leaf: SchemaLeaf, kind: str, tensor: Tensor, is_padded: bool) -> list[Level]:
    """Return the levels inside a string, a vector or a matrix. The call's `pad` applies to them only inside a list."""
    if kind == "value":
        return []
    count = 2 if kind == "matrix" else 1
    pads_or_truncates = tensor.pad is not None or tensor.truncate is not None
    if kind == "bytes":
        inner_shape = tuple(tensor.shape or ())[len(schema_leaf.sizes) :]
        has_fixed_size = (inner_shape and None not in inner_shape) or (tensor.shape == () and not schema_leaf.sizes)
        # On a list of images, `pad` applies to the list, and each image must still have its full size.
        if has_fixed_size and not is_string(schema_leaf.type) and (schema_leaf.sizes or not pads_or_truncates):
            return [Level("even", allows_null=True)]
        return [Level("ragged" if tensor.ragged else "padded")]
    if kind == "text" or tensor.ragged:
        return [Level("ragged")] * count
    padded = is_padded and (tensor.pad is not None or bool(schema_leaf.sizes))
    return [Level("padded") if padded else Level("even", allows_null=True)] * count


def _shaped(name: str, levels: list[Level], shape: Any, kind: str) -> tuple[list[Level], tuple[int, ...] | None]:
    """Give each level its size from `shape`. Also return the shape for the last level, if `shape` has extra sizes."""
    if shape is None:
        return levels, None
    count = len(levels) - (kind in ("text", "sparse"))
    sizes = list(shape)
    last_axis_shape = None
    if len(shape) > count or (not shape and count == 1 and levels[0].mode == "even"):
        last_axis_shape = tuple(shape[max(count - 1, 0) :])
        if not count or None in last_axis_shape or kind in ("text", "sparse") or levels[-1].mode == "ragged":
            raise ConversionError(
                f"shape={shape} doesn't fit column {name!r}, which has {count} level(s) that can be sized.\n"
                "Give one size per level or, to reshape the last one, only whole numbers and no ragged=True."
            )
        sizes = [*shape[: count - 1], math.prod(last_axis_shape)]
    sizes += [None] * (len(levels) - len(sizes))
    return [replace(level, size=size) for level, size in zip(levels, sizes, strict=True)], last_axis_shape


def _with_stored_shape(schema_leaf: SchemaLeaf, tensor: Tensor) -> Tensor:
    """Use the shape that `to_spark` or Arrow's tensor type left in the schema, unless the user chose a form."""
    if tensor.shape is not None or tensor.ragged or tensor.pad is not None:
        return tensor
    if (
        not schema_leaf.descent
        and tensor.dtype is None
        and SHAPE in (schema_leaf.field.metadata or {})
        and is_bytes(schema_leaf.type)
    ):
        return replace(tensor, shape=json.loads(schema_leaf.field.metadata[SHAPE]))
    return replace(tensor, shape=schema_leaf.shape) if schema_leaf.shape else tensor


def _byte_pad(pad: Any, dtype: np.dtype) -> Any:
    encoded = _encoded(pad)
    return scalar_as(encoded[0] if encoded and len(encoded) == 1 else pad, dtype)


def _encoded(value: object) -> bytes | None:
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, bytes | bytearray) else None


def _value_or(value: Any, otherwise: Any) -> Any:
    return otherwise if value is None else value
