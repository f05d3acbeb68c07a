"""Hash the held-out table rows that a refit has learned, so that no later run is evaluated on them."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorspan.bridge._base.hashing import mix
from tensorspan.bridge.internal import FIRST_ID

from .._artifacts.prepared import Prepared
from .._artifacts.refit import REFITTED_ROWS
from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays, Inputs
from .._assembly.targets.target import ROWS_AT_ONCE

HELD_OUT = ("valid", "test")


class RefittedRows(NamedTuple):
    """The rows of one refit. `keys` has their sorted hashes, and `sizes` each embedded feature's number of ids."""

    keys: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, prepared: Prepared) -> RefittedRows:
        sizes = np.array([prepared.transform.sizes[name] for name in Inputs(prepared.transform).owners], np.int64)
        return cls(np.unique(np.concatenate(list(_held_out_keys(prepared, sizes)))), sizes)

    def share_of_held_out(self, prepared: Prepared, max_rows: int | None = None) -> float:
        """Return the share of a later job's held-out rows, or of each set's first `max_rows`, that are among these."""
        matches = 0
        total = 0
        for keys in _held_out_keys(prepared, self.sizes, max_rows):
            positions = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            matches += int((self.keys[positions] == keys).sum())
            total += len(keys)
        return matches / total


def read_refitted_rows(run: StoredRun) -> list[RefittedRows]:
    """Read the refitted rows of the run's ancestors, oldest first, and then those of the run itself."""
    checksum = (run.record.files_sha256 or {}).get(REFITTED_ROWS)
    if checksum is None:
        return []
    with np.load(io.BytesIO(run.folder.read_checked(REFITTED_ROWS, checksum))) as file:
        arrays = [file[f"arr_{index}"] for index in range(len(file.files))]
    return [RefittedRows(keys, sizes) for keys, sizes in zip(arrays[::2], arrays[1::2], strict=True)]


def refitted_rows_file(refits: Sequence[RefittedRows]) -> bytes:
    file = io.BytesIO()
    np.savez(file, *(array for rows in refits for array in rows))
    return file.getvalue()


def _held_out_keys(prepared: Prepared, sizes: np.ndarray, max_rows: int | None = None) -> Iterator[np.ndarray]:
    inputs = Inputs(prepared.transform)
    for dataset in (prepared.sets[name] for name in HELD_OUT if name in prepared.sets):
        count = min(len(dataset), max_rows or len(dataset))
        for start in range(0, count, ROWS_AT_ONCE):
            yield _row_keys(dataset[start : min(start + ROWS_AT_ONCE, count)], inputs, sizes)


def _row_keys(stored: Arrays, inputs: Inputs, sizes: np.ndarray) -> np.ndarray:
    """Hash each row's features. Ids beyond `sizes` count as unseen, so a row's key stays when vocabularies grow."""
    parts = []
    if inputs.numbers:
        numbers = stored["numbers"].view(np.uint32).copy()
        for name in inputs.transform._label_means:  # They change with each warm start.
            numbers[:, inputs.spans[name]] = 0
        parts.append(numbers)
    for (name, owner), size in zip(inputs.owners.items(), sizes, strict=True):
        ids = inputs.stored_ids(stored, name)
        first_known_id = FIRST_ID + getattr(inputs.features[owner], "oov_buckets", 0)
        parts.append(np.where((first_known_id <= ids) & (ids < size), ids, 0).reshape(len(ids), -1))
    keys = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        salts = np.arange(part.shape[1], dtype=np.uint64) << np.uint64(32)
        # Zeros are skipped, so that the amount of padding doesn't change the key.
        cells = mix(part.astype(np.uint64) + salts) * (part != 0)
        keys = mix(keys + cells.sum(axis=1, dtype=np.uint64))
    return keys
