"""Detect a request in which a run on events knows none of the ids, so that every user would get the same list."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._arrow.lists import decoded, unnested
from tensorspan.bridge.internal import FIRST_ID, feature_source

from .._artifacts.histories import learned_ids, user_keys
from .._artifacts.run import StoredRun
from .._assembly.rankings import find_sorted
from .._assembly.targets.next_items import events_of
from .._base.console import Console
from .._base.errors import JobError
from .._io.table import collect_arrow
from .catalogue import event_target, keys_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

FIRST_ROWS = 1000
MANY_IDS = 10  # Fewer ids than this may well all be new, so they get only a warning.


def values_of(frame: DataFrame) -> Iterator[pa.Array]:
    """Yield the values of a DataFrame's only column: first a small sample, which decides most checks, then all."""
    first = collect_arrow(frame.limit(FIRST_ROWS))
    yield from first.column(0).chunks
    if len(first) == FIRST_ROWS:
        yield from (batch.column(0) for batch in feature_source(frame).read([(0,)]))


def check_known_users(run: StoredRun, batches: Iterable[pa.Array]) -> None:
    events = events_of(run.config)
    advice = f"For users who are all new, pass a column {events.history!r} of empty lists."

    def is_known(users: pa.Array) -> np.ndarray:
        keys = keys_of(users)
        has_history = find_sorted(keys, user_keys(run)) >= 0
        if has_history.any() or not run.record.data.user_columns:
            return has_history
        return find_sorted(keys, event_target(run).rows.users.keys) >= 0

    _check_known(run, events.user, batches, is_known, advice)


def check_known_histories(run: StoredRun, batches: Iterable[pa.Array]) -> None:
    events = events_of(run.config)

    def is_known(items: pa.Array) -> np.ndarray:
        ids = run.transform._ids_of(events.item, items)
        return (ids >= FIRST_ID) & (ids < learned_ids(run))

    items = (unnested(decoded(lists))[1] for lists in batches if not pa.types.is_null(lists.type))
    _check_known(run, events.item, items, is_known, f"For items that are all new, leave {events.history!r} empty.")


def _check_known(
    run: StoredRun, column: str, batches: Iterable[pa.Array], is_known: Callable[[pa.Array], np.ndarray], advice: str
) -> None:
    """Raise `JobError` if no id is known, and they are many or are not numbers like the run's. Warn if they are few."""
    unknown: dict[Any, None] = {}
    for batch in batches:
        values = decoded(batch).drop_null()
        if not len(values):
            continue
        if is_known(values).any():
            return
        if len(unknown) < MANY_IDS:
            unknown |= dict.fromkeys(pc.unique(values)[:MANY_IDS].to_pylist())
    if not unknown:
        return
    examples = ", ".join(f"{value!r:.40}" for value in list(unknown)[:3])
    problem = f"the run knows no {column!r} of these rows, such as {examples}"
    are_numbers = run.record.data.types[column] is not None
    if are_numbers and any(isinstance(value, str) and not re.fullmatch(r"-?\d+", value) for value in unknown):
        raise JobError(f"{problem}. Its own are whole numbers, so write them that way.")
    if len(unknown) >= MANY_IDS:
        raise JobError(f"{problem}. Check how they are spelled. {advice}")
    Console(False).warn(f"{problem}, so the lists are those for an empty history.")
