"""The feature that treats a combination of values as one category."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..._base.errors import FeatureError
from ..._base.hashing import mix
from .base import MISSING_KEY, Encoder, Feature, Input, keys_of
from .categorical import Categorical, ids_of
from .keys import bucket_ids
from .options import as_tuple, require, require_count


@dataclass(frozen=True, kw_only=True)
class Crossed(Categorical):
    """Hashes a combination of single values to an int32 id `(n,)`, from 3 up.

    Args:
        columns: Two or more names. Each means the `Bucketized` or `Identity` feature of that name if there is one, and
            otherwise the column.
        buckets: The number of hash buckets.
        column: Not supported in a cross.
        part: Not supported in a cross.
        delimiter: Not supported in a cross.
        length: Not supported in a cross.
        sequence: Whether a row's values are a sequence, of which `length` keeps the last and not the first.
        known_only: Whether to drop missing and unseen values from a row's values, before `length` applies.
        weights: A column with a weight for each value, which is returned as `<name>_weights`.
        indicator: Whether to give float32 counts `(n, size)` instead of ids.
        combiner: How a model pools a row's values: `mean`, `sum`, `sqrtn`, `attention`, or a recurrent layer
            (`rnn`, `lstm`, `gru`, `birnn`, `bilstm` or `bigru`).
        candidate: The categorical feature that `attention` compares the values with.
        dim: The width of an embedding table of the feature's own.
        shared: Another feature of the same kind, whose ids and embedding table this one uses.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> frame = spark.sql("SELECT 'oslo' AS city, 7 AS hour")
        >>> transform = features.fit(frame, {"both": features.Crossed(columns=["city", "hour"], buckets=1000)})
        >>> ids = transform.apply({"city": ["oslo", "oslo", "oslo"], "hour": [7, 7, 8]})["both"]
        >>> (ids == ids[0]).tolist()
        [True, True, False]
    """

    columns: Sequence[str]
    buckets: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("buckets", self.buckets)
        object.__setattr__(self, "columns", as_tuple("columns", self.columns))
        named = len(self.columns) > 1 and all(isinstance(name, str) for name in self.columns)
        require(named, "columns", self.columns, "two or more names")
        for name in ("column", "part", "delimiter", "length"):
            require(getattr(self, name) is None, name, getattr(self, name), "left out of a cross")

    def _source_columns(self, name: str, features: Mapping[str, Feature], indirect: bool) -> list[str]:
        columns = []
        for other in self.columns:
            if not _gives_ids(features, other):
                columns.append(other)
            elif indirect:  # Otherwise the other feature lists its column itself.
                columns.append(features[other].column or other)
        return [*columns, *filter(None, [self.weights])]

    def _is_multi(self, name: str, is_list: Callable[[str], bool]) -> bool:
        return False

    def _value_inputs(self, name: str, encoder: Encoder) -> list[Input]:
        inputs = []
        for other in self.columns:
            by_id = _gives_ids(encoder.features, other)
            inputs.append(encoder.inputs_of(other)[0] if by_id else Input(other, "key"))
        if any(input.multi for input in inputs):
            raise FeatureError(f"feature {name!r} crosses a multi-valued feature. Cross single values only.")
        return inputs

    def _is_elementwise(self, name: str, encoder: Encoder) -> bool:
        return False

    def _own_ids(self, fitted: None) -> int:
        return self.buckets

    def _row_ids(self, name: str, encoder: Encoder, arrays: list[pa.Array]) -> np.ndarray:
        mixed = np.zeros(len(arrays[0]), np.uint64)
        for other, array in zip(self.columns, arrays, strict=False):  # `arrays` may end with the weights.
            by_id = _gives_ids(encoder.features, other)
            keys = ids_of(other, encoder, array).astype(np.uint64) if by_id else keys_of(array)
            mixed = mix((mixed + MISSING_KEY) ^ keys)
        return bucket_ids(mixed, self.buckets)


def _gives_ids(features: Mapping[str, Feature], name: str) -> bool:
    feature = features.get(name)
    return isinstance(feature, Categorical) and feature._crossed_by_id
