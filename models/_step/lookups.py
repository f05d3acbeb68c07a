"""The host's share of a step: which rows of which table a batch reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from .._nn.embedding import check_ids
from .._nn.types import Array
from .devices import Devices
from .touched import Touched, find_touched

T = TypeVar("T")
Ids = Mapping[str, Array]  # by the name of the batch's entry


class Lookup(NamedTuple):
    """How a declared table is read. Tables with equal ones, such as a linear part and its vectors, share the work."""

    names: tuple[str, ...]
    rows: int
    padding: int | None
    sparse: bool
    sharded: bool


class TablePlan(NamedTuple):
    """A sharded table is cut down to its `borrowed` rows, which its `ids` then index."""

    ids: Ids
    touched: Touched
    borrowed: Array | None = None


class Plan(NamedTuple):
    """The fields of `TablePlan`, each with an entry for every table."""

    ids: list[Ids]
    touched: list[Touched]
    borrowed: list[Array | None]


class Lookups:
    """Ids are kept for each distinct `Lookup`. An id that reads zeros and trains nothing is the table's `rows`."""

    def __init__(self, lookups: Sequence[Lookup], devices: Devices) -> None:
        self._devices = devices
        self._distinct = list(dict.fromkeys(lookups))
        self._index_of_table = [self._distinct.index(lookup) for lookup in lookups]
        self.sharded = any(lookup.sharded for lookup in lookups)

    def ids(self, batch: Mapping[str, np.ndarray]) -> list[Ids]:
        """Raises `IndexError` for an id outside its table."""
        return [{name: _ids(batch, name, lookup) for name in lookup.names} for lookup in self._distinct]

    def by_table(self, distinct: Sequence[T]) -> list[T]:
        """From an entry for each distinct lookup, to one for each table."""
        return [distinct[index] for index in self._index_of_table]

    def plan(self, whole_batch: Sequence[Ids], on_devices: Sequence[Ids]) -> Plan:
        """From the ids of all processes' rows, and this process's own on its devices."""
        tables = self.by_table(list(map(self._table_plan, self._distinct, whole_batch, on_devices)))
        return Plan(
            ids=[table.ids for table in tables],
            touched=[table.touched for table in tables],
            borrowed=[table.borrowed for table in tables],
        )

    def _table_plan(self, lookup: Lookup, whole_batch: Ids, on_devices: Ids) -> TablePlan:
        devices = self._devices
        ids = {name: np.asarray(whole_batch[name]) for name in lookup.names}
        flat_ids = np.concatenate([array.ravel() for array in ids.values()])
        touched = find_touched(flat_ids, lookup.rows, lookup.sparse)
        if not lookup.sharded:
            return TablePlan(on_devices, devices.put_whole(touched))

        # The step sees a small table of only the touched rows, so an id becomes its slot in that.
        assert touched.rows is not None
        own_slots = {}
        start = 0
        for name, array in ids.items():
            slots = np.asarray(touched.slots[start : start + array.size])
            own_slots[name] = devices.own_rows(slots.reshape(array.shape))
            start += array.size
        in_small_table = touched._replace(rows=np.arange(len(touched.rows), dtype=np.int32))
        return TablePlan(devices.put_split(own_slots), *devices.put_whole((in_small_table, touched.rows)))


def _ids(batch: Mapping[str, np.ndarray], name: str, lookup: Lookup) -> np.ndarray:
    if name not in batch:
        raise ValueError(f"an Embedding declares the input {name!r}, and the batch has only {sorted(batch)}.")
    check_ids(batch[name], lookup.rows, f"batch[{name!r}]")
    ids = batch[name].astype(np.int32)
    ids[~batch["_valid"]] = lookup.rows
    if lookup.padding is not None:
        ids[ids == lookup.padding] = lookup.rows
    return ids


def checked_batch(batch: Mapping[str, np.ndarray], lanes: int) -> dict[str, np.ndarray]:
    """The batch with `_valid`, if it has numbers that JAX can hold, and rows that `lanes` divides."""
    size = len(next(iter(batch.values())))
    for name, array in batch.items():
        is_text_or_time = array.dtype.kind in "OUSTmM"
        if len(array) != size or is_text_or_time:
            raise ValueError(
                f"batch[{name!r}] is {array.dtype} {array.shape}, and a step needs numbers, with the same first "
                f"axis in all entries ({size}). Pad it, or leave it out."
            )
        _check_narrowing(name, array)
    if size % lanes:
        raise ValueError(
            f"a batch of {size} rows can't be cut into {lanes} lanes. "
            f"Use a batch size that is a multiple of {lanes}, with last='pad'."
        )
    return {"_valid": np.ones(size, bool), **batch}


def _check_narrowing(name: str, array: np.ndarray) -> None:
    """Without x64, JAX would cut 64-bit integers short in silence."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind not in "iu" or narrow == array.dtype:
        return
    changed = array.astype(narrow) != array
    if changed.any():
        where = np.argwhere(changed)[0].tolist()
        raise IndexError(f"batch[{name!r}] holds {array[*where]} at {where}, which JAX's {narrow} can't hold.")
