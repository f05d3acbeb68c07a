"""Describe the raw columns that a transform reads, and make up rows of them, for exports to other formats."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._kinds.base import EXACT_INTEGERS, Encoder, Input
from ._kinds.label_mean import LabelMean
from ._kinds.numeric import Moments
from ._kinds.vector import VectorStatistics
from ._stored import State

# "digits" are integers, some of which a double can't hold.
RawKind = Literal["text", "digits", "boolean", "integer", "float", "time", "vector", "sparse vector"]

INTEGER = r"^(0|-?[1-9]\d*)$"
EXAMPLE_VALUES = 1000  # Examples draw on this many values of a vocabulary.
MAX_EXAMPLE_LENGTH = 5
FIRST_EXAMPLE_TIME = datetime.datetime(2020, 1, 1)
EXAMPLE_SECONDS = 10 * 365 * 86400


@dataclass(frozen=True)
class RawColumn:
    """What a column holds. `size` is a vector's, and `inputs` are the forms in which features read the column."""

    kind: RawKind
    is_list: bool
    size: int | None
    inputs: tuple[Input, ...]


def raw_columns(state: State, encoder: Encoder) -> dict[str, RawColumn]:
    inputs: dict[str, list[Input]] = {}
    for input in encoder.inputs():
        inputs.setdefault(input.column, []).append(input)
    states = _states_by_column(state, encoder)
    return {name: _raw_column(own, state.types.get(name), states.get(name, [])) for name, own in inputs.items()}


def _states_by_column(state: State, encoder: Encoder) -> dict[str, list[Any]]:
    """Return the fitted states of the features that read each column itself, and not a part of its times."""
    states: dict[str, list[Any]] = {}
    for name, feature in encoder.features.items():
        input = encoder.inputs_of(name)[0]
        if not input.part and not isinstance(feature, LabelMean):
            states.setdefault(input.column, []).append(state.fitted.get(encoder.owner(name)))
    return states


def _raw_column(inputs: list[Input], type: str | None, states: list[Any]) -> RawColumn:
    """Describe what a column must hold, from the `inputs` that read it and their features' fitted `states`."""
    for fitted in states:
        if isinstance(fitted, VectorStatistics):
            return RawColumn("sparse vector" if fitted.moments is None else "vector", False, fitted.size, tuple(inputs))
    kind: RawKind
    if any(input.part for input in inputs):
        kind = "time"
    elif type == "text" or (type is None and all(input.form == "key" or input.delimiter for input in inputs)):
        kind = "text"
    elif type == "boolean":
        kind = "boolean"
    elif any(_has_inexact_integers(fitted, type) for fitted in states if isinstance(fitted, pa.Table)):
        kind = "digits"
    else:
        kind = "integer" if type == "integer" else "float"
    is_list = any(input.multi and not (input.delimiter and kind == "text") for input in inputs)
    return RawColumn(kind, is_list, None, tuple(inputs))


def _has_inexact_integers(vocabulary: pa.Table, type: str | None) -> bool:
    """Return whether a double might stand for another integer than the vocabulary's."""
    texts = vocabulary["value"].filter(pc.match_substring_regex(vocabulary["value"], INTEGER))
    large = [int(text) for text in texts.filter(pc.greater(pc.binary_length(texts), 15)).to_pylist()]
    return any(abs(value) >= EXACT_INTEGERS and (type == "integer" or float(value) != value) for value in large)


def example_records(state: State, encoder: Encoder, count: int, odd_share: float) -> list[dict[str, Any]]:
    """Make up records from the known values and ranges. A share of the cells are missing, unseen or extreme."""
    rng = np.random.default_rng(0)
    columns = raw_columns(state, encoder)
    states = _states_by_column(state, encoder)
    weighted = {input.column for input in encoder.inputs() if input.form == "weight"}
    # All lists of a record are equally long, because some may be the weights of others.
    lengths = rng.integers(0 if odd_share else 1, MAX_EXAMPLE_LENGTH, count, endpoint=True)
    records: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in columns.items():
        has_zone = name in state.zones and state.zones[name].has_zone
        usual = list(_usual_values(column, states.get(name, []), has_zone, rng)) or _any_values(
            column, name in weighted
        )
        delimiter = None if column.is_list else next(filter(None, (input.delimiter for input in column.inputs)), None)
        odd = [] if name in weighted or delimiter else _odd_values(column)
        for record, length in zip(records, lengths, strict=True):
            pools = [odd if odd and rng.random() < odd_share else usual for _ in range(length + 1)]
            first, *items = (pool[rng.integers(len(pool))] for pool in pools)
            if delimiter:
                record[name] = delimiter.join(items)
            else:
                record[name] = items if column.is_list else first
    return records


def _usual_values(column: RawColumn, states: list[Any], has_zone: bool, rng: np.random.Generator) -> Iterator[Any]:
    if column.kind == "time":
        first = FIRST_EXAMPLE_TIME.replace(tzinfo=datetime.timezone.utc if has_zone else None)
        times = (
            first + datetime.timedelta(seconds=int(seconds)) for seconds in rng.integers(EXAMPLE_SECONDS, size=100)
        )
        is_category = any(not input.part for input in column.inputs)  # Only a date can be one.
        yield from (time.date() if is_category else time for time in times)
    elif column.kind == "boolean":
        yield from (False, True)
    else:
        for fitted in states:
            yield from _fitted_values(column.kind, fitted, rng)


def _fitted_values(kind: RawKind, fitted: Any, rng: np.random.Generator) -> Iterator[Any]:
    if isinstance(fitted, VectorStatistics):
        yield from (_example_vector(fitted, rng) for _ in range(4))
    elif isinstance(fitted, pa.Table):
        texts = [value.decode(errors="replace") for value in fitted["value"][:EXAMPLE_VALUES].to_pylist()]
        for text in texts:
            try:
                yield {"text": str, "float": float}.get(kind, int)(text)
            except ValueError:  # A shared or given vocabulary may have values of another type.
                continue
    elif fitted is not None and kind != "digits":
        low, high = (
            (fitted.low, fitted.high)
            if isinstance(fitted, Moments)
            else (min(fitted, default=0), max(fitted, default=0))
        )
        shares = np.linspace(0, 1, 20)
        numbers = (1 - shares) * low + shares * high
        yield from map(int if kind == "integer" else float, numbers.clip(-1e15, 1e15))


def _example_vector(fitted: VectorStatistics, rng: np.random.Generator) -> list[float]:
    if fitted.moments is None:
        vector = np.zeros(fitted.size)
        vector[rng.integers(fitted.size, size=MAX_EXAMPLE_LENGTH)] = 1
    else:
        _, _, low, high = fitted.moments
        shares = rng.random(fitted.size)
        vector = (1 - shares) * low + shares * high
    return list(vector.tolist())


def _any_values(column: RawColumn, is_weight: bool) -> list[Any]:
    """Return values for a column of which the transform remembers nothing."""
    if column.kind == "text":
        return ["1", "2"] if is_weight else ["a", "b"]
    return [0.5, 2.0] if column.kind == "float" else [1, 2]


def _odd_values(column: RawColumn) -> list[Any]:
    by_kind: dict[RawKind, list[Any]] = {
        "text": ["never seen", " cafe\u0301\u00a0", "\u65e5\u672c"],
        "digits": [987_654_321_012],
        "integer": [987_654_321_012, -987_654],
        "float": [987_654_321_012.5, -0.123_456],
    }
    return [None, *by_kind.get(column.kind, [])]
