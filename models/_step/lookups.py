"""The first part of a step, on the host: check a batch, and list the rows that it reads from each table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from .._nn.embedding import check_ids, declared_tables
from .._nn.types import Model


class Lookup(NamedTuple):
    """Describes how a declared table is read.

    Tables with equal descriptions, such as a model's embeddings and its linear weights, share the work of a lookup.
    """

    inputs: tuple[str, ...]  # the batch entries that hold the ids
    rows: int
    padding_id: int | None
    sparse: bool  # whether a step updates only the rows that it looks up
    sharded: bool  # whether the rows are split between the devices


def rows_read(batch: Mapping[str, np.ndarray], lookup: Lookup, lanes: int) -> np.ndarray:
    """List the rows that a batch looks up, as uint32, ordered by lane and then by entry of the batch.

    Padding ids and the ids of invalid rows become `lookup.rows`, which reads zeros and trains nothing. If there are no
    lookups, each lane gets one of those. Raises `IndexError` for an id outside the table.
    """
    by_lane = [_ids(batch, name, lookup).reshape(lanes, -1) for name in lookup.inputs]
    joined = by_lane[0] if len(by_lane) == 1 else np.concatenate(by_lane, axis=1)
    return joined.ravel() if joined.size else np.full(lanes, lookup.rows, np.uint32)


def check_batch_ids(model: Model, batch: Mapping[str, np.ndarray]) -> None:
    """Raise `IndexError` for an id outside a declared table. JAX would silently read another row."""
    for table in declared_tables(model):
        lookup = Lookup(table.inputs, len(table.weight), table.padding_id, sparse=False, sharded=False)
        rows_read(batch, lookup, lanes=1)


def _ids(batch: Mapping[str, np.ndarray], name: str, lookup: Lookup) -> np.ndarray:
    if name not in batch:
        raise ValueError(f"an Embedding declares the input {name!r}, and the batch has only {sorted(batch)}.")
    check_ids(batch[name], lookup.rows, f"batch[{name!r}]")
    ids = batch[name].astype(np.uint32)
    ids[~batch["_valid"]] = lookup.rows
    if lookup.padding_id is not None:
        ids[ids == lookup.padding_id] = lookup.rows
    return ids


def checked_batch(batch: Mapping[str, np.ndarray], lanes: int) -> dict[str, np.ndarray]:
    """Check that JAX can hold a batch's values and that `lanes` divides its rows, and add `_valid` if it is missing."""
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
    """Raise `IndexError` for a 64-bit integer that JAX, without x64, would silently truncate."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind not in "iu" or narrow == array.dtype:
        return
    changed = array.astype(narrow) != array
    if changed.any():
        where = np.argwhere(changed)[0].tolist()
        raise IndexError(f"batch[{name!r}] holds {array[tuple(where)]} at {where}, which JAX's {narrow} can't hold.")
