"""Build the catalogue of items to recommend from. This needs no JAX, so a driver without JAX can do it."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._arrow.categories import value_keys
from tensorspan.bridge._arrow.lists import decoded
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.features import Vocabulary
from tensorspan.bridge.internal import FIRST_ID

from .._artifacts.prepared import is_prepared, open_prepared
from .._artifacts.run import DATA, StoredRun
from .._assembly.inputs import Arrays, Inputs, resolve_features
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.target import ROWS_AT_ONCE
from .._base.console import Console
from .._base.errors import JobError
from .._inference.embeddings import as_id_type, known_values
from .._inference.towers import columns_read, item_names, stored_for_tower
from .._tasks.registry import stored_target, task_of
from .arguments import check_single_ids

MAX_ITEMS = 50_000_000


@dataclass(frozen=True)
class Catalogue:
    """The items to rank: their ids as the user's data has them, and their features in the form of prepared data."""

    values: pa.Array
    stored: Arrays

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(keys_of(self.values).tobytes())
        for key in sorted(self.stored):
            digest.update(np.ascontiguousarray(self.stored[key]).tobytes())
        return digest.hexdigest()


def keys_of(values: pa.Array) -> np.ndarray:
    """Return an int64 key for each value. Values of the same category get equal keys, and a missing value gets 0."""
    return value_keys(decoded(values)).fill_null(0).to_numpy()


def item_column(run: StoredRun) -> str:
    """Return the name of the column that holds an item's id."""
    name = item_names(run)[0]
    feature = run.transform.features.get(name)
    if feature is None:
        return name
    return feature.column or name


def catalogue_of(run: StoredRun, items: pa.Table | None, console: Console) -> Catalogue:
    """Build a catalogue of the distinct `items`, sorted by id. The default is the items of training.

    `items` has the columns that the item tower reads, or only the id if the run stores a table of items. Items that the
    model knows nothing about are left out, with a warning.
    """
    inputs = Inputs(run.transform)
    name = item_column(run)
    columns = columns_read(run, "item")
    if items is None and run.record.data.item_columns:
        items = pa.table({name: _ranked_items(run, event_target(run))[0]})
    elif items is None and columns == [name]:
        items = pa.table({name: learned_items(run)[0]})
    if items is None:
        values, stored = _training_items(run, inputs)
    elif len(items) > MAX_ITEMS:
        raise JobError(f"items has over {MAX_ITEMS:,} rows, which is the limit. Pass each item once, or fewer.")
    else:
        values = decoded(items[name].combine_chunks())
        if name not in inputs.transform._multi_columns:
            check_single_ids("items", name, values.type)
        if run.record.data.item_columns and items.column_names == [name]:
            stored = event_target(run).rows.of_items(run.transform._ids_of(name, values), keys_of(values))
        else:
            arrays = {column: items[column].combine_chunks() for column in columns}
            (stored,) = stored_for_tower(inputs, arrays, columns, RowLocation(0))
    if pa.types.is_nested(values.type):
        raise JobError(f"the item's id is the first of [model] item, and {name!r} is {values.type}. Put the id first.")

    first_rows = _first_row_of_each_item(name, values, stored)
    is_known = _is_known(run, inputs, stored) & values.is_valid().to_numpy(zero_copy_only=False)
    kept = first_rows[is_known[first_rows]]
    if not len(kept):
        raise JobError(f"the model knows none of the {len(first_rows):,} items. Check how {name!r} is spelled.")
    left_out = len(first_rows) - len(kept)
    if left_out:
        console.warn(f"{left_out:,} of {len(first_rows):,} items are left out, as the model knows nothing of them.")
    kept = kept[pc.sort_indices(values.take(kept)).to_numpy()]
    plain = values.cast(pa.string()) if pa.types.is_large_string(values.type) else values
    return Catalogue(plain.take(kept), {key: array[kept] for key, array in stored.items()})


def catalogue_by_id(run: StoredRun) -> Catalogue:
    """Build the catalogue for the metrics of a run on events, in the order of the items' table ids."""
    target = event_target(run)
    values, ids, keys = _ranked_items(run, target)
    return Catalogue(values, target.rows.of_items(ids, keys))


def _ranked_items(run: StoredRun, target: NextItems) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the values, the table ids and the keys of all items that a run on events can rank."""
    name = item_column(run)
    ids, keys = target.ranked_items(len(learned_items(run)[1]))
    texts = run.transform.vocabulary(name)["value"][: len(ids)]
    if len(texts) < len(ids):
        texts = pa.chunked_array([*texts.chunks, target.rows.items.ids().filter(target.rows.is_without_events)])
    return as_id_type(texts, run.record.data.types[name]).combine_chunks(), ids, keys


def event_target(run: StoredRun) -> NextItems:
    target = stored_target(run)
    assert isinstance(target, NextItems)
    return target


def learned_items(run: StoredRun) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return the values and the ids of the items that the model was trained on."""
    values, ids = known_values(run, _id_feature(run))
    first_unlearned = task_of(run.config).first_unlearned_id(run)
    if first_unlearned is None:
        return values, ids
    return values[: first_unlearned - FIRST_ID], ids[: first_unlearned - FIRST_ID]


def _id_feature(run: StoredRun) -> str:
    """Return the name of the single-valued vocabulary feature of the item's id column."""
    name = item_column(run)
    for key, feature in run.transform.features.items():
        if isinstance(feature, Vocabulary) and (feature.column or key) == name and key not in run.transform.multi:
            return key
    raise JobError(f"the run keeps no list of the values of {name!r}, which is not a vocabulary. Pass items.")


def _training_items(run: StoredRun, inputs: Inputs) -> tuple[pa.Array, Arrays]:
    """Return each vocabulary item that occurs in training, with the features of its first training row."""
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


def _first_row_of_each_item(name: str, values: pa.Array, stored: Arrays) -> np.ndarray:
    """Return the index of each item's first row. Raises `JobError` if an item's rows have different features."""
    _, first_rows, items = np.unique(keys_of(values), return_index=True, return_inverse=True)
    for array in stored.values():
        row_axes = tuple(range(1, array.ndim))
        differs = (array != array[first_rows[items]]).any(axis=row_axes)
        if differs.any():
            value = values[int(differs.argmax())].as_py()
            raise JobError(f"items has unlike rows for the {name} {value!r}. Keep one row for each item.")
    return first_rows


def _is_known(run: StoredRun, inputs: Inputs, stored: Arrays) -> np.ndarray:
    """Return, for each item, whether any of its features has a value that is neither missing nor unseen."""
    item_features = resolve_features(inputs.features, item_names(run), "item")
    (all_missing,) = stored_for_tower(inputs, {item_column(run): [None]}, [item_column(run)], RowLocation(0))
    is_known = np.zeros(len(next(iter(stored.values()))), bool)
    first_unlearned = task_of(run.config).first_unlearned_id(run)
    for name in item_features:
        if name in inputs.spans:
            span = list(inputs.spans[name])
            is_known |= (stored["numbers"][:, span] != all_missing["numbers"][:, span]).any(axis=1)
            continue
        if name in inputs.fields:
            ids = stored["ids"][:, inputs.fields.index(name)]
        else:
            ids = stored[f"bag{list(inputs.bags).index(name)}"]
        is_learned = ids >= FIRST_ID + getattr(inputs.features[inputs.owners[name]], "oov_buckets", 0)
        if first_unlearned is not None and name == item_column(run):
            is_learned &= ids < first_unlearned
        is_known |= is_learned if is_learned.ndim == 1 else is_learned.any(axis=1)
    return is_known
