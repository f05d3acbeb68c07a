"""The host's share of a step: which rows of which table a batch reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._nn.embedding import check_ids
from .devices import Devices
from .touched import Touched, find_touched

Ids = dict[str, Any]


class Lookup(NamedTuple):
    """How a declared table is read. Tables with equal ones, such as a linear part and its vectors, share the work."""

    names: tuple[str, ...]
    rows: int
    padding: int | None
    sparse: bool
    sharded: bool


class Plan(NamedTuple):
    """An entry for each table. A sharded one is cut down to its `borrowed` rows, which its `ids` then index."""

    ids: list[Ids]
    touched: list[Touched]
    borrowed: list[Any]


class Lookups:
    """Ids are kept for each distinct `Lookup`, by name. One that reads zeros and trains nothing is `rows`."""

    def __init__(self, lookups: Sequence[Lookup], devices: Devices) -> None:
        self._distinct, self._devices = list(dict.fromkeys(lookups)), devices
        self._of_table = [self._distinct.index(lookup) for lookup in lookups]
        self.sharded = any(lookup.sharded for lookup in lookups)

    def ids(self, batch: Mapping[str, np.ndarray]) -> list[Ids]:
        """Raises `IndexError` for an id outside its table."""
        return [{name: _ids(batch, name, lookup) for name in lookup.names} for lookup in self._distinct]

    def by_table(self, distinct: Sequence[Any]) -> list[Any]:
        return [distinct[index] for index in self._of_table]

    def plan(self, everyones: Sequence[Ids], placed: Sequence[Ids]) -> Plan:
        """From the ids of the whole batch, and this process's on its devices."""
        devices, plans = self._devices, []
        for lookup, given, own in zip(self._distinct, everyones, placed, strict=True):
            ids = [np.asarray(given[name]) for name in lookup.names]
            touched = find_touched(np.concatenate([x.ravel() for x in ids]), lookup.rows, lookup.sparse)
            if not lookup.sharded:
                plans.append((own, devices.put_whole(touched), None))
                continue
            slots = np.split(touched.slots, np.cumsum([x.size for x in ids]))
            own = {n: devices.own_rows(s.reshape(x.shape)) for n, s, x in zip(lookup.names, slots, ids, strict=False)}
            small = touched._replace(rows=np.arange(len(touched.rows), dtype=np.int32))
            plans.append((devices.put_split(own), *devices.put_whole((small, touched.rows))))
        return Plan(*([plan[part] for plan in self.by_table(plans)] for part in range(3)))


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
        if len(array) != size or array.dtype.kind in "OUSTmM":
            raise ValueError(
                f"batch[{name!r}] is {array.dtype} {array.shape}, and a step needs numbers, with the same first "
                f"axis in all entries ({size}). Pad it, or leave it out."
            )
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and narrow != array.dtype and (wrong := array.astype(narrow) != array).any():
            where = np.argwhere(wrong)[0].tolist()
            raise IndexError(f"batch[{name!r}] holds {array[*where]} at {where}, which JAX's {narrow} can't hold.")
    if size % lanes:
        raise ValueError(
            f"a batch of {size} rows can't be cut into {lanes} lanes. "
            f"Use a batch size that is a multiple of {lanes}, with last='pad'."
        )
    return {"_valid": np.ones(size, bool), **batch}
