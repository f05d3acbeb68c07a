"""A source as batches of one size, in bounded memory."""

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
    """Yield dicts of arrays `(batch_size, ...)` in the source's order, while Spark computes later partitions.

    A short last batch is kept, dropped, or padded with zeros; with `"pad"` every batch has `_valid`, bool
    `(batch_size,)`. Without a `shape`, a padded width is the longest in the batch. Closing the generator, or
    dropping it, cancels its Spark jobs. The other arguments are those of `to_numpy`.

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
        for cut in unpadded_batches(source, plan, size):
            count(cut.rows)
            if cut.rows == size or last != "drop":
                yield cut.arrays(plan.layout, size if last == "pad" else None)
