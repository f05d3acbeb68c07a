"""Convert a source to batches of a fixed size, in bounded memory."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Literal

from ._base.prefetch import prefetch
from ._base.progress import row_counter
from ._convert.layout import Arrays, check_batching
from ._convert.leaf import Defaults
from ._convert.plan import Plan, make_plan
from ._convert.rebatch import unpadded_batches
from ._convert.spec import Spec
from ._sources.opening import open_source
from ._sources.source import Batches, Rows


def stream(
    source: Rows,
    spec: Spec = None,
    *,
    batch_size: int,
    last: Literal["keep", "drop", "pad"] = "keep",
    fill: object = None,
    pad: object = None,
    progress: bool | None = None,
) -> Generator[Arrays, None, None]:
    """Iterate over a source in batches of arrays, while Spark computes later partitions in the background.

    Args:
        source: A Spark DataFrame, or any object with `__arrow_c_stream__`.
        spec: The arrays to make: None for all columns, a list of column names, or a dict from output name to `Tensor`.
        batch_size: The number of rows in a batch.
        last: Whether a short last batch is kept, dropped, or padded with zeros. With `"pad"`, every batch has the key
            `_valid`, a boolean array of shape `(batch_size,)` that marks the real rows.
        fill: The value that replaces nulls, in every column whose type it fits.
        pad: The value that short lists are padded with, in every column whose type it fits. Unless its `Tensor` has a
            `shape`, a list is padded to the longest one in its batch.
        progress: Whether to show how many rows have been converted. By default, only a notebook shows it.

    Returns:
        A generator of dicts of arrays of shape `(batch_size, ...)`, in the source's order. Closing the generator, or
        dropping the last reference to it, cancels its Spark jobs.

    Raises:
        ConversionError: If the spec doesn't match the source or, during iteration, a value has no exact tensor form.
        TypeError: If `source` is neither a DataFrame nor an Arrow stream.
        ValueError: If `batch_size` or `last` is invalid.

    Examples:
        >>> [batch["id"].tolist() for batch in bridge.stream(spark.range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """
    check_batching(batch_size, last)
    opened = open_source(source, spec)
    plan = make_plan(opened.schema, spec, Defaults(fill, pad))
    batches = opened.read(plan.paths)
    return prefetch(_rebatched(batches, plan, batch_size, last, progress), cancel=batches.cancel)


def _rebatched(batches: Batches, plan: Plan, size: int, last: str, progress: bool | None) -> Iterator[Arrays]:
    source = iter(batches)
    with contextlib.closing(source), row_counter(progress) as count:
        for batch in unpadded_batches(source, plan, size):
            count(batch.rows)
            if batch.rows == size or last != "drop":
                yield batch.arrays(plan.layout, size if last == "pad" else None)
