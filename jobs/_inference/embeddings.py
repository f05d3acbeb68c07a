"""Look up a run's learned embeddings, with the values that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.features import Crossed, Identity, Vector, Vocabulary

from .._artifacts.run import StoredRun
from .._assembly.inputs import Inputs, ignored_features
from .._base.errors import JobError

if TYPE_CHECKING:
    from tensorspan.models.internal import Body

ROWS_AT_ONCE = 1 << 14  # Chunks of this size keep a list array's 32-bit offsets valid for any embedding_dim.

Values: TypeAlias = "Sequence[object] | np.ndarray | pa.Array | pa.ChunkedArray"


def embedding_table(run: StoredRun, model: Body, name: str, values: Values | None) -> pa.Table:
    inputs = Inputs(run.transform)
    fields = model.fields
    if fields.embedding is None:
        raise JobError(f"{run.config.model.name} has no embeddings. Its weights are run.model.fields.linear.weight.")
    known = [other for other in inputs.owners if not isinstance(inputs.features[other], Crossed | Vector)]
    if name not in known:
        raise JobError(f"{name!r} is not an embedded feature of one column. {suggestion(name, known)}")
    if name in ignored_features(run.config.model, inputs.features):
        raise JobError(
            f"this run's {run.config.model.name} has learned no embeddings of {name!r}, which is in [model] ignore. "
            "Train with --model deepfm, or name the feature under [features]."
        )
    owner = inputs.owners[name]
    values, ids = _values_and_ids(run, name, owner, values)
    table = fields.embedding if owner in inputs.starts else fields.tables[owner].embedding
    assert table is not None
    vectors = np.asarray(table(ids + inputs.starts.get(owner, 0)))
    parts = [as_lists(vectors[start : start + ROWS_AT_ONCE]) for start in range(0, len(ids), ROWS_AT_ONCE)]
    return pa.table({"value": values, "embedding": pa.chunked_array(parts, pa.list_(pa.float32()))})


def _values_and_ids(run: StoredRun, name: str, owner: str, values: Values | None) -> tuple[pa.Array, np.ndarray]:
    """Return `values` as an Arrow array, and their ids. The default is every value that the feature knows."""
    feature = run.transform.features[owner]
    if values is None:
        if isinstance(feature, Vocabulary):
            return known_values(run, owner)
        if not isinstance(feature, Identity):
            raise JobError(f"feature {name!r} keeps no list of its values. Pass those that you want, as values=[...].")
        values = np.arange(feature.buckets)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values)
    return values, run.transform._ids_of(name, values)


def known_values(run: StoredRun, name: str) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return a vocabulary's values, cast back to their column's type, and their ids."""
    feature = run.transform.features[name]
    vocabulary = run.transform.vocabulary(name)
    type = "int32" if feature.part else run.record.data.types[feature.column or name]
    return as_id_type(vocabulary["value"], type), vocabulary["id"].to_numpy()


def as_lists(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]).cast(pa.list_(pa.float32()))


def as_id_type(texts: pa.ChunkedArray, type: str | None) -> pa.ChunkedArray:
    try:
        return texts.cast(pa.type_for_alias(type)) if type else texts
    # A vocabulary that the user gave, or that other files extended, may have values of other types.
    except pa.ArrowInvalid:
        return texts
