"""A whole source as arrays in memory."""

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
    """Convert a Spark DataFrame or an Arrow stream to a dict of arrays `(n, ...)`, in the source's order.

    `spec` is None (all columns), a list of names, or a dict of output name to `Tensor`. `fill` replaces
    nulls and `pad` fills up short lists, in every column whose type they fit. The arrays are writable and
    aligned, so `torch.from_numpy` and `jax.device_put` don't copy them. Raises `ConversionError`.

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
    """As `to_numpy`, as JAX arrays on `device`, which is a device or a sharding.

    Without x64, float64 is rounded to float32, and int64 becomes int32 if every value fits. Text, times and
    values that don't fit raise `ConversionError`.

    Examples:
        >>> bridge.to_jax(spark.range(3))["id"]
        Array([0, 1, 2], dtype=int32)
    """
    try:
        import jax
    except ImportError:
        raise ImportError("to_jax needs JAX. Run: pip install 'tensorspan[train]'") from None
    # This import sets XLA up before JAX starts, so that a later job gets its usual bits.
    with contextlib.suppress(ImportError):
        import tensorspan.models  # noqa: F401

    narrow = jax.dtypes.canonicalize_dtype(np.int64) != np.int64
    arrays = _collect(source, spec, Defaults(fill, pad, numbers_only=True, narrow=narrow), progress)
    for name, array in arrays.items():
        if narrow and array.dtype == np.int64:  # only lengths and offsets are left this wide
            if array.max(initial=0) >= 2**31:
                raise ConversionError(f"{name!r} reaches {array.max():,}.\n{NO_X64_FIX}")
            arrays[name] = aligned(array.astype(np.int32))
    return {name: jax.device_put(array, device, may_alias=True) for name, array in arrays.items()}


def _collect(source: Rows, spec: Spec, defaults: Defaults, progress: bool | None) -> Arrays:
    opened = open_source(source, spec)
    plan = make_plan(opened.schema, spec, defaults)
    return collect(iter(opened.read(plan.paths, whole=True)), plan, progress)
