"""A run's learned vectors, under the values that they stand for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.features import Crossed, Identity, Vocabulary

from .._assembly.inputs import Inputs
from .._base.errors import JobError

if TYPE_CHECKING:
    from .._run import Run

ROWS_AT_ONCE = 1 << 14  # so that a list's 32-bit offsets hold any embedding_dim


def embedding_table(run: Run, name: str, values: Any) -> pa.Table:
    transform, inputs = run.transform, Inputs(run.transform)
    known = [name for name in inputs.owners if not isinstance(transform.features[name], Crossed)]
    if run._config.model.name == "lr":
        raise JobError("lr has no embeddings. Its weights are run.model.fields.linear.weight.")
    if name not in known:
        raise JobError(f"{name!r} is no embedded feature of one column. {suggestion(name, known)}")
    owner = inputs.owners[name]
    feature = transform.features[owner]
    if values is None and isinstance(feature, Vocabulary):
        vocabulary = transform.vocabulary(name)
        type = "int32" if feature.part else run._about["data"]["types"][feature.column or owner]
        ids, values = vocabulary["id"].to_numpy(), _typed(vocabulary["value"], type)
    elif values is None and not isinstance(feature, Identity):
        raise JobError(f"feature {name!r} keeps no list of its values. Pass those that you want, as values=[...].")
    else:
        values = np.arange(feature.buckets) if values is None else values  # type: ignore[attr-defined]
        values = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
        ids = transform._ids_of(name, values)
    fields = run.model.fields
    table = fields.embedding if owner in inputs.starts else fields.tables[owner].embedding
    vectors = np.asarray(table(ids + inputs.starts.get(owner, 0)))
    parts = [as_lists(vectors[start : start + ROWS_AT_ONCE]) for start in range(0, len(ids), ROWS_AT_ONCE)]
    return pa.table({"value": values, "embedding": pa.chunked_array(parts, pa.list_(pa.float32()))})


def as_lists(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]).cast(pa.list_(pa.float32()))


def _typed(texts: pa.ChunkedArray, type: str | None) -> pa.ChunkedArray:
    try:
        return texts.cast(pa.type_for_alias(type)) if type else texts
    except pa.ArrowInvalid:  # a vocabulary that was given, or extended from other files, has other values too
        return texts
