"""A source as batches of one size, in bounded memory."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from typing import Literal

from ._arrow.ragged import Ragged, as_ragged, concatenate
from ._base.memory import aligned
from ._base.prefetch import prefetch
from ._base.progress import row_counter
from ._convert.convert import Converter
from ._convert.layout import Arrays, Extent, check_batching
from ._convert.leaf import Defaults
from ._convert.plan import Plan, make_plan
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
    converter = Converter(plan, keeps_all=False)
    layout = plan.layout
    vectors = [
        (group.column, i)
        for group in plan.groups
        for i, level in enumerate(group.leaves[0].levels)
        if level.holes and level.size is None and None not in group.leaves[0].route
    ]
    waiting: deque[list[Ragged]] = deque()
    sent = used = 0  # rows yielded, and rows of the first waiting piece among them

    def take(rows: int) -> Arrays:
        nonlocal sent, used
        parts = []
        missing = rows
        while missing:
            stop = min(used + missing, waiting[0][0].rows)
            parts.append([column.slice(used, stop) for column in waiting[0]])
            missing = missing - (stop - used)
            used = stop
            if used == waiting[0][0].rows:
                waiting.popleft()
                used = 0
        data = [concatenate(column) for column in zip(*parts, strict=True)]
        even = {(c, i): Extent(n, at.row) for c, levels in converter.even.items() for i, (n, at) in levels.items()}
        arrays = layout.settled(layout.measure(data, sent) | even).assemble(data)
        sent += rows
        if last == "pad":
            arrays = layout.pad_rows(arrays, rows, size)
        return {name: aligned(array) for name, array in arrays.items()}

    source = iter(batches)
    with contextlib.closing(source), row_counter(progress) as count:
        for piece in converter.convert(source):
            waiting.append([as_ragged(part) for part in piece])
            count(piece[0].rows)
            # Leading null vectors wait for the first real one, which tells their size.
            if all(level in converter.even[column] for column, level in vectors):
                while converter.rows - sent >= size:
                    yield take(size)
    while (left := converter.rows - sent) >= (size if last == "drop" else 1):
        yield take(min(left, size))
