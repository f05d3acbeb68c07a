"""Extend a transform's vocabularies with new values, and check that one transform extends another."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ._inputs import check_fields
from ._kinds.base import Encoder
from ._kinds.vocabulary import Vocabulary
from ._statistics import Chunks, compute_statistics
from ._stored import State, without_values
from ._vocabulary import CountedVocabulary


def extend_vocabularies(state: State, encoder: Encoder, chunks: Chunks) -> State:
    """Append the new values in `chunks` to each counted vocabulary, unless an indicator's width depends on it."""
    indicators = [name for name, feature in state.features.items() if getattr(feature, "indicator", False)]
    fixed = set(map(encoder.owner, indicators))
    statistics = {}
    for owner, inputs in encoder.inputs_by_owner().items():
        feature = state.features[owner]
        if isinstance(feature, Vocabulary) and feature.counted and owner in state.fitted and owner not in fixed:
            statistics[owner] = CountedVocabulary(inputs, feature.min_count, feature.max_size)
    counted_inputs = [input for statistic in statistics.values() for input in statistic.inputs]
    check_fields(counted_inputs, chunks.fields([input.column for input in counted_inputs]))

    fitted = dict(state.fitted)
    for owner, table in compute_statistics(chunks, encoder, statistics).items():
        is_new = encoder.fitted[owner].find(table["key"].to_numpy().view(np.uint64)) < 0
        fitted[owner] = pa.concat_tables([fitted[owner], table.filter(pa.array(is_new))]).combine_chunks()
    return state._replace(fitted=fitted)


def first_changed_feature(later: State, earlier: State) -> str | None:
    """Name the first feature that neither equals nor extends its counterpart in `earlier`, or return None."""
    names = sorted(later.features.keys() | earlier.features.keys())
    return next((name for name in names if not _equals_or_extends(name, later, earlier)), None)


def _equals_or_extends(name: str, later: State, earlier: State) -> bool:
    if name not in later.features or name not in earlier.features:
        return False
    feature = later.features[name]
    if without_values(feature) != without_values(earlier.features[name]):
        return False
    if (name in later.multi) != (name in earlier.multi):
        return False
    if name not in earlier.fitted:
        return True
    old = earlier.fitted[name]
    new = later.fitted[name]
    if not isinstance(old, pa.Table):
        return feature._to_json(old) == feature._to_json(new)
    may_grow = not getattr(feature, "indicator", False)
    return bool(old.equals(new[: len(old)] if may_grow else new))
