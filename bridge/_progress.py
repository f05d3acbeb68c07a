"""A count of rows, for callers who ask for one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def row_counter(show: bool) -> Iterator[Callable[[int], object]]:
    """Yields a function that adds rows. The total is unknown, since counting would run the query twice."""
    if not show:
        yield lambda rows: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="converted", unit=" rows", unit_scale=True) as bar:
        yield bar.update
