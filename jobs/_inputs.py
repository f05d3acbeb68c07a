"""How a transform's features become a model's batch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorspan.bridge import Tensor
from tensorspan.bridge.features import Transform

from ._errors import JobError

Arrays = dict[str, np.ndarray]


class Inputs:
    """Plain categories are the columns of `ids`, floats those of `numbers`, and every other feature is a bag.

    Datasets hold each feature's own ids. `batch` moves them to the feature's range of the model's table.
    """

    def __init__(self, transform: Transform) -> None:
        self._transform, features = transform, transform.features
        embedded: dict[str, Any] = {
            name: features[name] for name in transform.sizes if not getattr(features[name], "indicator", False)
        }
        self._owners = {name: feature.shared or name for name, feature in embedded.items()}
        self._dims = {name: getattr(features[owner], "dim", None) for name, owner in self._owners.items()}
        self.bags = {n: f for n, f in embedded.items() if n in transform.multi or f.weights or self._dims[n]}
        self.fields = [name for name in embedded if name not in self.bags]
        self.numbers = [name for name in features if name not in embedded]
        self.width = sum(transform.sizes.get(name, 1) for name in self.numbers)

        in_main = list(dict.fromkeys(owner for name, owner in self._owners.items() if not self._dims[name]))
        starts = list(itertools.accumulate((transform.sizes[owner] for owner in in_main), initial=0))
        self.rows, self.starts = max(starts[-1], 1), dict(zip(in_main, starts, strict=False))
        if self.rows >= 2**31:
            raise JobError(f"the features have {self.rows:,} ids, and the limit is 2,147,483,647. Use fewer buckets.")
        self._field_starts = np.array([self.starts[self._owners[name]] for name in self.fields], np.int32)

    def table_of(self, bag: str) -> tuple[str, int, int] | None:
        dim = self._dims[bag]
        return (self._owners[bag], self._transform.sizes[bag], dim) if dim else None

    def spec(self) -> dict[str, Tensor]:
        """From the transform's DataFrame to a dataset's keys."""
        spec = {key: Tensor(names) for key, names in (("ids", self.fields), ("numbers", self.numbers)) if names}
        for key, name in self._bag_keys().items():
            spec[key] = dataclasses.replace(self._transform.spec[name], columns=name)
        return spec

    def pack(self, features: Mapping[str, np.ndarray]) -> Arrays:
        """From the transform's arrays to a dataset's keys."""
        packed = {key: features[name] for key, name in self._bag_keys().items()}
        for key, names in (("ids", self.fields), ("numbers", self.numbers)):
            if names:
                packed[key] = np.column_stack([features[name] for name in names])
        return packed

    def batch(self, stored: Mapping[str, np.ndarray]) -> Arrays:
        """From a dataset's keys to the model's."""
        rows = len(next(iter(stored.values())))
        batch = {key: stored[key] for key in ("label", "_valid") if key in stored}
        batch["ids"] = stored["ids"] + self._field_starts if self.fields else np.zeros((rows, 0), np.int32)
        batch["numbers"] = stored["numbers"] if self.numbers else np.zeros((rows, 0), np.float32)
        for key, name in self._bag_keys().items():
            values = stored[key] if stored[key].ndim == 2 else stored[key][:, None]
            start = self.starts.get(self._owners.get(name, ""), 0) if key.startswith("bag") else 0
            batch[key] = np.where(values > 0, values + np.int32(start), values) if start else values
        return batch

    def _bag_keys(self) -> dict[str, str]:
        keys = {}
        for index, (name, feature) in enumerate(self.bags.items()):
            keys[f"bag{index}"] = name
            if feature.weights:
                keys[f"weights{index}"] = f"{name}_weights"
        return keys
