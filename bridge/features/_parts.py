"""Split a transform's state by columns, and join the states of transforms that read different columns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

from ._kinds.base import columns_of
from ._stored import State

T = TypeVar("T")


def of_columns(state: State, columns: Collection[str]) -> State:
    names = {name for name in state.features if set(columns_of(state.features, [name])) <= set(columns)}
    return State(
        features=_only(state.features, names),
        multi=state.multi & names,
        fitted=_only(state.fitted, names),
        zones=_only(state.zones, columns),
        types=_only(state.types, columns),
        text_rule=state.text_rule,
        weight_ranges=_only(state.weight_ranges, names),
    )


def joined(first: State, second: State) -> State:
    assert first.text_rule == second.text_rule and first.features.keys().isdisjoint(second.features)
    return State(
        features={**first.features, **second.features},
        multi=first.multi | second.multi,
        fitted={**first.fitted, **second.fitted},
        zones={**first.zones, **second.zones},
        types={**first.types, **second.types},
        text_rule=first.text_rule,
        weight_ranges={**first.weight_ranges, **second.weight_ranges},
    )


def _only(mapping: Mapping[str, T], keys: Collection[str]) -> dict[str, T]:
    return {key: value for key, value in mapping.items() if key in keys}
