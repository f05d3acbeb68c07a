"""The items to choose from. Making a catalogue needs no JAX, so a driver without it can."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.features import Crossed, Vocabulary
from tensorspan.bridge.internal import FIRST_ID, decoded, value_keys

from .._artifacts.histories import learned_ids
from .._artifacts.prepared import is_prepared, open_prepared
from .._artifacts.run import DATA, StoredRun
from .._assembly.inputs import Arrays, Inputs, resolve_features
from .._assembly.targets.retrieval import item_names
from .._assembly.targets.target import ROWS_AT_ONCE
from .._base.console import Console
from .._base.errors import JobError
from .._inference.embeddings import known_values
from .._inference.towers import columns_read, stored_for_tower
from .arguments import check_single_ids

MOST_ITEMS = 50_000_000


@dataclass(frozen=True)
class Catalogue:
    """The items' ids in rising order, and their rows as prepared data has them."""

    values: pa.Array
    stored: Arrays

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(keys_of(self.values).tobytes())
        for key in sorted(self.stored):
            digest.update(np.ascontiguousarray(self.stored[key]).tobytes())
        return digest.hexdigest()


def keys_of(values: pa.Array) -> np.ndarray:
    """int64, equal for values that are one category, and 0 for a missing one."""
    return value_keys(decoded(values)).fill_null(0).to_numpy()


def find_sorted(keys: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Return each key's place among the `rising` ones, or -1."""
    places = np.searchsorted(rising, keys).clip(max=len(rising) - 1)
    return np.where(rising[places] == keys, places, -1)


def item_column(run: StoredRun) -> str:
    name = item_names(run.config)[0]
    feature = run.transform.features.get(name)
    return name if feature is None else feature.column or name


def user_column(run: StoredRun, candidates: list[str]) -> str:
    """Of the user's columns among the `candidates`, the one with the most ids."""
    if run.config.data.events:
        return run.config.data.events.user
    transform = run.transform
    sizes: dict[str, int] = {}
    for name, feature in transform.features.items():
        if name in transform.sizes and name not in transform.multi and not isinstance(feature, Crossed):
            sizes[feature.column or name] = max(transform.sizes[name], sizes.get(feature.column or name, 0))
    of_user = [name for name in columns_read(run, "user") if name in sizes]
    if not set(of_user) & set(candidates):
        raise JobError(
            f"exclude needs the user's id, as one of the columns {of_user} that users has, and {item_column(run)!r}."
        )
    return max((name for name in of_user if name in candidates), key=sizes.__getitem__)


def catalogue_of(run: StoredRun, items: pa.Table | None, console: Console) -> Catalogue:
    """`items` has the columns of the item's tower. By default they are those of training."""
    inputs = Inputs(run.transform)
    name = item_column(run)
    columns = columns_read(run, "item")
    if items is None and columns == [name]:
        items = pa.table({name: learned_items(run)[0]})
    if items is None:
        values, stored = _training_items(run, inputs)
    elif len(items) > MOST_ITEMS:
        raise JobError(f"items has over {MOST_ITEMS:,} rows, which is the limit. Pass each item once, or fewer.")
    else:
        values = decoded(items[name].combine_chunks())
        if name not in inputs.transform._multi_columns:
            check_single_ids("items", name, values.type)
        arrays = {column: items[column].combine_chunks() for column in columns}
        (stored,) = stored_for_tower(inputs, arrays, columns, RowLocation(0))
    if pa.types.is_nested(values.type):
        raise JobError(f"the item's id is the first of [model] item, and {name!r} is {values.type}. Put the id first.")

    firsts = _distinct(name, values, stored)
    is_known = _is_known(run, inputs, stored) & values.is_valid().to_numpy(zero_copy_only=False)
    kept = firsts[is_known[firsts]]
    if not len(kept):
        raise JobError(f"the model knows none of the {len(firsts):,} items. Check how {name!r} is spelled.")
    if len(kept) < len(firsts):
        console.warn(
            f"{len(firsts) - len(kept):,} of {len(firsts):,} items are left out, as the model knows nothing of them."
        )
    kept = kept[pc.sort_indices(values.take(kept)).to_numpy()]
    plain = values.cast(pa.string()) if pa.types.is_large_string(values.type) else values
    return Catalogue(plain.take(kept), {key: array[kept] for key, array in stored.items()})


def catalogue_by_id(run: StoredRun) -> Catalogue:
    """A run on events ranks its items in the order of their ids, for its metrics."""
    values, ids = learned_items(run)
    histories = np.zeros((len(ids), 1), np.int32)
    return Catalogue(values.combine_chunks(), {"ids": ids[:, None], "bag0": histories})


def learned_items(run: StoredRun) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return the values and the ids of the items that the model was trained on."""
    values, ids = known_values(run, _id_feature(run))
    count = learned_ids(run) - FIRST_ID if run.config.data.events else len(ids)
    return values[:count], ids[:count]


def _id_feature(run: StoredRun) -> str:
    name = item_column(run)
    for key, feature in run.transform.features.items():
        if isinstance(feature, Vocabulary) and (feature.column or key) == name and key not in run.transform.multi:
            return key
    raise JobError(f"the run keeps no list of the values of {name!r}, which is no vocabulary. Pass items.")


def _training_items(run: StoredRun, inputs: Inputs) -> tuple[pa.Array, Arrays]:
    """Each item with an id of its own, as its first training row describes it."""
    feature = _id_feature(run)
    if not is_prepared(run.folder.child(DATA)) or feature not in inputs.fields:
        raise JobError(f"{run.folder.shown} doesn't hold its items' columns, {columns_read(run, 'item')}. Pass items.")
    train = open_prepared(run.folder.child(DATA)).sets["train"]
    first_rows = np.full(run.transform.sizes[feature], len(train))
    for start in range(0, len(train), ROWS_AT_ONCE):
        ids = train[start : start + ROWS_AT_ONCE]["ids"][:, inputs.fields.index(feature)]
        np.minimum.at(first_rows, ids, start + np.arange(len(ids)))
    values, ids = known_values(run, feature)
    is_present = first_rows[ids] < len(train)
    rows = train[first_rows[ids[is_present]]]
    return values.combine_chunks().filter(is_present), {key: rows[key] for key in inputs.spec()}


def _distinct(name: str, values: pa.Array, stored: Arrays) -> np.ndarray:
    """The first row of each item."""
    _, firsts, items = np.unique(keys_of(values), return_index=True, return_inverse=True)
    for array in stored.values():
        differs = (array != array[firsts[items]]).reshape(len(array), -1).any(axis=1) if len(array) else np.zeros(0)
        if differs.any():
            value = values[int(differs.argmax())].as_py()
            raise JobError(f"items has unlike rows for the {name} {value!r}. Keep one row for each item.")
    return firsts


def _is_known(run: StoredRun, inputs: Inputs, stored: Arrays) -> np.ndarray:
    """Whether any of an item's features holds more than a missing or an unseen value."""
    of_item = resolve_features(inputs.features, item_names(run.config), "item")
    (nothing,) = stored_for_tower(inputs, {item_column(run): [None]}, [item_column(run)], RowLocation(0))
    is_known = np.zeros(len(next(iter(stored.values()))), bool)
    for name in of_item:
        if name in inputs.spans:
            span = list(inputs.spans[name])
            is_known |= (stored["numbers"][:, span] != nothing["numbers"][:, span]).any(axis=1)
            continue
        is_field = name in inputs.fields
        ids = stored["ids"][:, inputs.fields.index(name)] if is_field else stored[f"bag{list(inputs.bags).index(name)}"]
        is_own = ids >= FIRST_ID + getattr(inputs.features[inputs.owners[name]], "oov_buckets", 0)
        if run.config.data.events:
            is_own &= ids < learned_ids(run)
        is_known |= is_own if is_own.ndim == 1 else is_own.any(axis=1)
    return is_known
