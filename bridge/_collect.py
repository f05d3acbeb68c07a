"""Convert a whole source to arrays in memory."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from ._base.errors import ConversionError
from ._base.memory import aligned
from ._convert.collect import collect
from ._convert.layout import Arrays
from ._convert.leaf import NO_X64_FIX, Defaults
from ._convert.plan import make_plan
from ._convert.spec import Spec
from ._sources.opening import open_source
from ._sources.source import Rows

if TYPE_CHECKING:
    import jax


def to_numpy(
    source: Rows, spec: Spec = None, *, fill: object = None, pad: object = None, progress: bool | None = None
) -> Arrays:
    """Convert a Spark DataFrame or an Arrow stream to a dict of NumPy arrays.

    Args:
        source: A Spark DataFrame, or any object with `__arrow_c_stream__`, such as a pyarrow table or a pandas, Polars
            or DuckDB frame.
        spec: The arrays to make: None for all columns, a list of column names, or a dict from output name to `Tensor`.
        fill: The value that replaces nulls, in every column whose type it fits.
        pad: The value that short lists are padded with, in every column whose type it fits.
        progress: Whether to show how many rows have been converted. By default, only a notebook shows it.

    Returns:
        A dict of arrays of shape `(n, ...)`, with the rows in the source's order. The arrays are writable and aligned,
        so `torch.from_numpy` and `jax.device_put` don't copy them.

    Raises:
        ConversionError: If the spec doesn't match the source, a value has no exact tensor form, or the rows don't fit
            in memory.
        TypeError: If `source` is neither a DataFrame nor an Arrow stream.

    Examples:
        >>> frame = spark.sql("SELECT id, sequence(0, id) AS history FROM range(2)")
        >>> arrays = bridge.to_numpy(frame, pad=-1)
        >>> arrays["history"].tolist(), arrays["history_lengths"].tolist()
        ([[0, -1], [0, 1]], [1, 2])
    """
    return _collect(source, spec, Defaults(fill, pad), progress)


def to_jax(
    source: Rows,
    spec: Spec = None,
    *,
    fill: object = None,
    pad: object = None,
    device: jax.Device | jax.sharding.Sharding | None = None,
    progress: bool | None = None,
) -> dict[str, jax.Array]:
    """Convert a Spark DataFrame or an Arrow stream to a dict of JAX arrays.

    Unless JAX's x64 mode is on, float64 is rounded to float32, and int64 becomes int32 if every value fits.

    Args:
        source: A Spark DataFrame, or any object with `__arrow_c_stream__`.
        spec: The arrays to make: None for all columns, a list of column names, or a dict from output name to `Tensor`.
        fill: The value that replaces nulls, in every column whose type it fits.
        pad: The value that short lists are padded with, in every column whose type it fits.
        device: The device or the sharding to put the arrays on. None means JAX's default device.
        progress: Whether to show how many rows have been converted. By default, only a notebook shows it.

    Returns:
        A dict of arrays of shape `(n, ...)`, with the rows in the source's order.

    Raises:
        ConversionError: If a column holds text, times or values that don't fit, and wherever `to_numpy` raises it.
        TypeError: If `source` is neither a DataFrame nor an Arrow stream.
        ImportError: If JAX is not installed.

    Examples:
        >>> bridge.to_jax(spark.range(3))["id"]
        Array([0, 1, 2], dtype=int32)
    """
    try:
        import jax
    except ImportError:
        raise ImportError("to_jax needs JAX. Run: pip install 'tensorspan[train]'") from None
    # Importing `models` configures XLA before JAX starts, so that a later job's results stay the same bit for bit.
    with contextlib.suppress(ImportError):
        import tensorspan.models  # noqa: F401

    narrow = jax.dtypes.canonicalize_dtype(np.int64) != np.int64
    arrays = _collect(source, spec, Defaults(fill, pad, numbers_only=True, narrow=narrow), progress)
    for name, array in arrays.items():
        if narrow and array.dtype == np.int64:  # Only lengths and offsets can still be int64 here.
            if array.max(initial=0) >= 2**31:
                raise ConversionError(f"{name!r} reaches {array.max():,}.\n{NO_X64_FIX}")
            arrays[name] = aligned(array.astype(np.int32))
    return {name: jax.device_put(array, device, may_alias=True) for name, array in arrays.items()}


def _collect(source: Rows, spec: Spec, defaults: Defaults, progress: bool | None) -> Arrays:
    opened = open_source(source, spec)
    plan = make_plan(opened.schema, spec, defaults)
    return collect(iter(opened.read(plan.paths, whole=True)), plan, progress)
