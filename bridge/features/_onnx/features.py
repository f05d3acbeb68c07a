"""Add a transform's features to an ONNX graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import FeatureError
from ..._base.onnx_graph import Graph, Value
from .._column_types import ColumnRule
from .._kinds.base import Encoder
from .._kinds.bucketized import Bucketized
from .._kinds.categorical import FIRST_ID, MISSING, UNSEEN, Categorical, size_of
from .._kinds.crossed import Crossed
from .._kinds.hashed import Hashed
from .._kinds.identity import Identity
from .._kinds.label_mean import ID_BITS, LabelMean, LabelSums
from .._kinds.numeric import Moments, Numeric
from .._kinds.piecewise import Piecewise
from .._kinds.vector import Vector
from .._kinds.vocabulary import Vocabulary
from .._plan import stackable
from .._raw_columns import raw_columns
from .._stored import State
from . import lists, numbers
from .columns import Columns
from .search import boundaries_reached
from .vocabularies import vocabulary_ids


def add_features(
    graph: Graph, state: State, encoder: Encoder, rules: Mapping[str, ColumnRule]
) -> tuple[dict[str, Value], dict[str, dict[str, Any]]]:
    """Return the features' outputs, each `(n, width)`, and the schema of the graph's inputs.

    The outputs are those of `Transform.apply`, without the lengths. Lists of no fixed length have more padding.
    """
    _check_expressible(encoder)
    columns = Columns(graph, raw_columns(state, encoder), rules, state.zones)
    builder = _Builder(state, encoder, columns)
    outputs: dict[str, Value] = {}
    stacks = []
    elementwise = []
    label_means = {}
    for name, feature in encoder.features.items():
        if isinstance(feature, LabelMean):
            label_means[name] = feature
        elif isinstance(feature, Vector):
            outputs |= builder.vector(name, feature)
        elif not feature._is_elementwise(name, encoder):
            assert isinstance(feature, Categorical)
            outputs |= builder.bag(name, feature)
        elif isinstance(feature, Vocabulary):  # Each is one node.
            stacks.append([name])
        else:
            elementwise.append(name)
    for names in [*stacks, *stackable(encoder, elementwise)]:
        values = graph.concatenate([columns.read(encoder.inputs_of(name)[0]).values for name in names], axis=1)
        outputs.update(zip(names, builder.mapped(names, values).split(len(names), axis=1), strict=True))
    for name, label_mean in label_means.items():
        outputs[name] = _label_mean(label_mean, state.fitted[name], [outputs[other] for other in label_mean.columns])
    return outputs, columns.schema


def _label_mean(feature: LabelMean, sums: LabelSums, ids: Sequence[Value]) -> Value:
    """Look up a label mean by the ids `(n, 1)` of its features."""
    codes = ids[0] if len(ids) == 1 else ids[0] * (1 << ID_BITS) + ids[1]
    count = len(sums.codes)
    rows = codes.squeeze(1).look_up(sums.codes, np.arange(count), default=count)
    return rows.take_from(feature._table(sums))


def _check_expressible(encoder: Encoder) -> None:
    problems = []
    for name, feature in encoder.features.items():
        if isinstance(feature, Hashed):
            problems.append(f'{name!r} is hashed: use kind = "vocabulary", with max_size to bound it')
        elif isinstance(feature, Crossed):
            problems.append(f"{name!r} is crossed by a hash: join its columns into one, and use a vocabulary of that")
        elif isinstance(feature, Vocabulary) and feature.oov_buckets:
            problems.append(f"{name!r} hashes unseen values: leave oov_buckets out")
    if problems:
        raise FeatureError(
            f"ONNX has no xxHash, so it can't express every feature of this run. {'; '.join(problems)}. "
            'Train again that way, or export with the format "jax" or "mlflow", which take any feature.'
        )


class _Builder:
    def __init__(self, state: State, encoder: Encoder, columns: Columns) -> None:
        self._state = state
        self._encoder = encoder
        self._columns = columns

    def mapped(self, names: Sequence[str], values: Value) -> Value:
        """Do what `Feature._mapped` does. There is a name for each column of `values`, or one for all."""
        owners = [self._encoder.owner(name) for name in names]
        feature = self._encoder.features[owners[0]]
        states: list[Any] = [self._state.fitted.get(owner) for owner in owners]
        if isinstance(feature, Numeric):
            return numbers.scaled(values, feature, feature._stacked(states))
        if isinstance(feature, Piecewise):
            return numbers.positions(values, states)
        if isinstance(feature, Vocabulary):
            return vocabulary_ids(names[0], values, states[0], self._encoder, self._columns)
        if isinstance(feature, Bucketized):
            ids = boundaries_reached(states, values).astype(np.int64) + FIRST_ID
        else:
            assert isinstance(feature, Identity)
            is_known = (values >= 0) & (values < feature.buckets) & values.equals(values.floor())
            ids = (values + FIRST_ID).keep(is_known, UNSEEN).astype(np.int64)
        return ids.replace(values.is_nan(), MISSING)

    def bag(self, name: str, feature: Categorical) -> dict[str, Value]:
        """Add a categorical feature with several values, weights or an indicator."""
        (values, is_kept), *given_weights = map(self._columns.read, self._encoder.inputs_of(name))
        graph = values.graph
        ids = self.mapped([name], values)
        width = ids.shape(1)
        weights = graph.full(ids.shape(), 1, np.float32)
        for given, is_real in given_weights:
            weights = given.astype(np.float32).replace(given.is_nan(), 1)
            if is_kept is not None and is_real is not None:
                # Empty items of delimited text don't count, so the two lists line up only without them.
                width = width.elementwise("Max", weights.shape(1))
                weights = lists.compacted(weights, is_real, width)
                ids = lists.compacted(ids, is_kept, width)
                is_kept = ids > 0
        if is_kept is not None:
            if feature.known_only:
                is_kept &= ids >= FIRST_ID
            if feature.length:
                is_kept = lists.truncated(is_kept, feature.length, feature.sequence)
                width = graph.constant([feature.length])
            ids = lists.compacted(ids, is_kept, width)
            weights = lists.compacted(weights, is_kept, width)
        if feature.indicator:
            return {name: lists.counts(ids, weights, size_of(name, self._encoder))}
        return {name: ids, f"{name}_weights": weights} if feature.weights else {name: ids}

    def vector(self, name: str, feature: Vector) -> dict[str, Value]:
        (input,) = self._encoder.inputs_of(name)
        values, _ = self._columns.read(input)
        moments = self._state.fitted[name].moments
        if moments is not None:
            return {name: numbers.scaled(values, Numeric(scale=feature.scale), Moments(*moments))}
        is_kept = abs(values) > 0  # The padding is NaN.
        ids = self._columns.sparse_indices[input.column] + FIRST_ID
        weights = values if feature.scale == "raw" else numbers.signed_log(values)
        return {name: ids.keep(is_kept, 0), f"{name}_weights": weights.keep(is_kept, 0).astype(np.float32)}
