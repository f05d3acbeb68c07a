"""Lay out a transform's features as the arrays of a model's batch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np

from tensorspan.bridge import Tensor
from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.features import Piecewise, Transform, Vector
from tensorspan.bridge.internal import Categorical, Feature, columns_of

from .._base.errors import JobError
from .._config.settings import Model
from .architectures import architecture_of, uses_setting

Arrays = dict[str, np.ndarray]


def resolve_features(features: Mapping[str, Feature], names: Sequence[str], key: str) -> list[str]:
    """Return the features that `names` select. Each name is a feature, or a column that features read.

    `key` is the key of [model] that lists the names, for the `JobError` about an unknown one.
    """
    columns = {name: getattr(f, "columns", [f.column or name]) for name, f in features.items()}
    known = [*features, *columns_of(features)]
    for name in names:
        if name not in known:
            raise JobError(f"[model] {key} has {name!r}, which is not a feature. {suggestion(name, known)}")
    return [name for name in features if name in names or set(columns[name]) <= set(names)]


def ignored_features(model: Model, features: Mapping[str, Feature]) -> list[str]:
    """Return the features that the model doesn't read. A name in `ignore` is a feature if there is one, or a column."""
    if not uses_setting(model, "ignore"):
        return []
    columns = [name for name in model.ignore if name not in features]
    return [*(name for name in model.ignore if name in features), *resolve_features(features, columns, "ignore")]


def check_suited(model: Model, features: Mapping[str, Feature]) -> None:
    """Reject a model that needs features that are not there. The features need not be fitted yet."""
    for key in ("user", "item"):
        if uses_setting(model, key):
            resolve_features(features, getattr(model, key), key)
    if features.keys() <= set(ignored_features(model, features)):
        raise JobError("[model] ignore names every feature, so there is nothing to learn from. Name fewer.")
    histories = [f for f in _embedded(features).values() if f.sequence or f.combiner == "attention"]
    if architecture_of(model).needs_history and not histories:
        raise JobError(
            f"{model.name} needs a history. Name one under [features], such as "
            'history = { kind = "vocabulary", shared = "item_id", sequence = true, length = 50 }.'
        )


def _embedded(features: Mapping[str, Feature]) -> dict[str, Categorical]:
    return {name: f for name, f in features.items() if isinstance(f, Categorical) and not f.indicator}


class Inputs:
    """The mapping from a transform's features to the keys of a dataset and of a model's batch.

    Floats are the columns of `numbers`, and categories are the columns of `ids`. A category that is multi-valued, or
    has weights or its own `dim`, is instead a bag, with the key `bag<i>`. A dataset stores each feature's own ids, and
    `batch` shifts them into the feature's range of the model's main embedding table.

    Attributes:
        owners: For each embedded feature, the feature whose ids it uses: itself, or the one that it shares.
        fields: The features in `ids`, in the order of its columns.
        spans: The columns of `numbers` that each numeric feature takes.
        vectors: The numeric features that are dense vectors. The model treats them as fields too.
        pieces: The number of pieces of each piecewise feature. The model treats these as fields too.
        starts: The first row of each owner in the main table, which has `rows` rows.
    """

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self.features = transform.features

        # The features with ids. One id in each row makes a field, and anything else a bag.
        embedded = _embedded(transform._embedded)
        self.owners = {name: feature.shared or name for name, feature in embedded.items()}
        self._dims = {name: getattr(self.features[owner], "dim", None) for name, owner in self.owners.items()}
        self.bags = {
            name: feature
            for name, feature in embedded.items()
            if name in transform.multi or feature.weights or self._dims[name]
        }
        self.histories = [name for name in self.bags if name in transform.multi and embedded[name].sequence]
        self.fields = [name for name in embedded if name not in self.bags]

        # All other features lie side by side in the matrix of numbers.
        self.numbers = [name for name in self.features if name not in embedded]
        spec = transform.spec
        widths = [math.prod(filter(None, spec[name].shape or ())) for name in self.numbers]
        edges = list(itertools.accumulate(widths, initial=0))
        self.spans = {name: range(*ends) for name, ends in zip(self.numbers, itertools.pairwise(edges), strict=True)}
        self.width = edges[-1]
        self.vectors = [name for name in self.numbers if isinstance(self.features[name], Vector)]
        self.pieces = {name: f.pieces for name, f in self.features.items() if isinstance(f, Piecewise)}

        # Each owner of ids gets a range of the main table, unless it has a width, and so a table, of its own.
        in_main_table = list(dict.fromkeys(owner for name, owner in self.owners.items() if not self._dims[name]))
        *starts, rows = itertools.accumulate((transform.sizes[owner] for owner in in_main_table), initial=0)
        self.starts = dict(zip(in_main_table, starts, strict=True))
        self.rows = max(rows, 1)
        if self.rows >= 2**31:
            raise JobError(f"the features have {self.rows:,} ids, and the limit is 2,147,483,647. Use fewer buckets.")
        self._ranges = self._usual_ranges()
        self._field_starts = np.array([self.starts[self.owners[name]] for name in self.fields], np.int32)

    def _usual_ranges(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return, by batch key, the bounds to which raw numbers and weights are clipped to keep outliers out."""
        by_output = self.transform._usual_ranges()
        ranges = {key: by_output[name] for key, name in self._bag_keys.items() if name in by_output}
        if not by_output.keys().isdisjoint(self.numbers):
            low = np.full(self.width, -np.inf, np.float32)
            high = np.full(self.width, np.inf, np.float32)
            for name in by_output.keys() & self.spans.keys():
                low[self.spans[name]], high[self.spans[name]] = by_output[name]
            ranges["numbers"] = low, high
        return ranges

    def table_of(self, bag: str) -> tuple[str, int, int] | None:
        """Return the name, rows and width of a bag's own embedding table, or None if it uses the main table."""
        dim = self._dims[bag]
        return (self.owners[bag], self.transform.sizes[bag], dim) if dim else None

    def places(self, features: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the indices of `features` among the model's fields, and their columns of `numbers`."""
        every_field = [*self.fields, *self.bags, *self.vectors, *self.pieces]
        fields = [index for index, name in enumerate(every_field) if name in features]
        return fields, [index for name, span in self.spans.items() if name in features for index in span]

    def candidate_of(self, bag: str) -> str:
        """Return the feature that a history attends to: the one it names, or a single-valued one sharing its ids."""
        sharing_ids = [name for name, owner in self.owners.items() if owner == self.owners[bag] and name != bag]
        candidates = [name for name in sharing_ids if name not in self.transform.multi]
        if named_candidate := self.bags[bag].candidate:
            candidates = [named_candidate]
        if len(candidates) != 1 or candidates[0] not in self.owners:
            raise JobError(
                f"feature {bag!r} is pooled by attention, and needs one embedded feature to attend to. "
                'Name it, as in candidate = "item_id".'
            )
        return candidates[0]

    def spec(self) -> dict[str, Tensor]:
        """Return the spec that converts the transform's output DataFrame to a dataset's keys."""
        spec = {key: Tensor(names) for key, names in (("ids", self.fields), ("numbers", self.numbers)) if names}
        for key, name in self._bag_keys.items():
            spec[key] = dataclasses.replace(self.transform.spec[name], columns=name)
        return spec

    def pack(self, features: Mapping[str, np.ndarray], xp: ModuleType = np) -> Arrays:
        """Pack the transform's output arrays into a dataset's keys. `xp` is `numpy` or `jax.numpy`."""
        packed = {key: features[name] for key, name in self._bag_keys.items()}
        for key, names in (("ids", self.fields), ("numbers", self.numbers)):
            columns = [features[name] for name in names]
            if xp is np and columns and len(columns[0]) == 1:  # For one row, this is several times as fast.
                packed[key] = np.concatenate(columns, axis=None)[None]
            elif columns:
                packed[key] = xp.column_stack(columns)
        return packed

    def batch(self, stored: Mapping[str, np.ndarray], xp: ModuleType = np) -> Arrays:
        """Convert a dataset's rows to a model's batch: shift the ids into the table, and clip raw numbers."""
        rows = next(iter(stored.values())).shape[0]
        batch = {"_valid": stored["_valid"]} if "_valid" in stored else {}
        batch["ids"] = stored["ids"] + self._field_starts if self.fields else xp.zeros((rows, 0), np.int32)
        batch["numbers"] = stored["numbers"] if self.numbers else xp.zeros((rows, 0), np.float32)
        for key, name in self._bag_keys.items():
            values = stored[key] if stored[key].ndim == 2 else stored[key][:, None]
            start = self.starts.get(self.owners[name], 0) if key.startswith("bag") else 0
            if start:  # The padding stays 0.
                values = xp.where(values > 0, values + np.int32(start), values)
            batch[key] = values
        return batch | {key: xp.clip(batch[key], low, high) for key, (low, high) in self._ranges.items()}

    def mixed(self, stored: Arrays, other: Arrays, features: Sequence[str]) -> Arrays:
        """Return the dataset rows `stored`, with the values of `features` taken from equally many `other` rows."""
        mixed = stored | {key: other[key] for key, name in self._bag_keys.items() if self._feature_of(name) in features}
        fields, numbers = self.places(features)
        for key, columns in (("ids", [field for field in fields if field < len(self.fields)]), ("numbers", numbers)):
            if columns:
                mixed[key] = stored[key].copy()
                mixed[key][:, columns] = other[key][:, columns]
        return mixed

    def stored_ids(self, stored: Arrays, name: str) -> np.ndarray:
        """Return an embedded feature's own ids in some dataset rows."""
        if name in self.bags:
            return stored[f"bag{list(self.bags).index(name)}"]
        return stored["ids"][:, self.fields.index(name)]

    def features_by_cell(self) -> dict[str, list[str]]:
        """Name, for each key of a dataset, the feature in each of its columns. A bag has one name for all of them."""
        numbers = [name for name, span in self.spans.items() for _ in span]
        names = {"ids": self.fields, "numbers": numbers}
        names |= {key: [self._feature_of(output)] for key, output in self._bag_keys.items()}
        return {key: own for key, own in names.items() if own}

    @functools.cached_property
    def variable_widths(self) -> dict[str, str]:
        """Name the width of each output of the transform that is a list of no fixed length. Weights share theirs."""
        spec = self.transform.spec
        widths: dict[str, str] = {}
        for index, name in enumerate(sorted(self.transform.multi)):
            if spec[name].shape == (None,):
                widths |= {output: f"width{index}" for output in (name, f"{name}_weights") if output in spec}
        return widths

    @functools.cached_property
    def variable_keys(self) -> dict[str, str]:
        """The same names of widths, by the keys of a batch."""
        widths = self.variable_widths
        return {key: widths[output] for key, output in self._bag_keys.items() if output in widths}

    @functools.cached_property
    def outputs(self) -> dict[str, list[str]]:
        """The outputs of the transform that each key of a dataset holds, side by side."""
        outputs = {key: [output] for key, output in self._bag_keys.items()}
        return outputs | {key: names for key, names in (("ids", self.fields), ("numbers", self.numbers)) if names}

    def _feature_of(self, output: str) -> str:
        return output if output in self.features else output.removesuffix("_weights")

    @functools.cached_property
    def _bag_keys(self) -> dict[str, str]:
        """Map the batch keys `bag<i>` and `weights<i>` to the names of the transform's outputs."""
        keys = {}
        for index, (name, feature) in enumerate(self.bags.items()):
            keys[f"bag{index}"] = name
            if feature.weights:
                keys[f"weights{index}"] = f"{name}_weights"
        return keys
