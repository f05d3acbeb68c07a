"""A combination of values as one category."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..._base.errors import FeatureError
from .base import Encoder, Feature, Input
from .categorical import Categorical, ids_of
from .keys import MISSING_KEY, bucket_ids, keys_of, mix
from .options import as_tuple, require, require_count


@dataclass(frozen=True, kw_only=True)
class Crossed(Categorical):
    """Combinations of single values, hashed into `buckets`.

    Each of `columns` is a column or, if one has that name, a bucketized or identity feature.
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

    def _source_columns(self, name: str, features: Mapping[str, Feature], alone: bool) -> list[str]:
        columns = []
        for other in self.columns:
            if not _gives_ids(features, other):
                columns.append(other)
            elif alone:  # otherwise that feature has its own turn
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

    def _own_ids(self, fitted: None) -> int:
        return self.buckets

    def _row_ids(self, name: str, encoder: Encoder, arrays: list[pa.Array]) -> np.ndarray:
        mixed = np.zeros(len(arrays[0]), np.uint64)
        for other, array in zip(self.columns, arrays, strict=False):  # the weights may follow
            by_id = _gives_ids(encoder.features, other)
            keys = ids_of(other, encoder, array).astype(np.uint64) if by_id else keys_of(array)
            mixed = mix(mixed + MISSING_KEY ^ keys)
        return bucket_ids(mixed, self.buckets)


def _gives_ids(features: Mapping[str, Feature], name: str) -> bool:
    feature = features.get(name)
    return isinstance(feature, Categorical) and feature._crossed_by_id
