"""Write a state's arrays to safetensors files in chunks, and read large arrays back lazily, by rows."""

from __future__ import annotations

import functools
import hashlib

import jax.numpy as jnp
import numpy as np

from tensorspan import models
from tensorspan.bridge._base.cache import Cache
from tensorspan.bridge._base.errors import DamagedError
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import LazyArray, PyTree, is_one_block, views_of

from .._artifacts.checkpoint_files import Parts, files_of, part_name, read_description
from .._artifacts.large_files import checked_bytes


def write_arrays(folder: Folder, name: str, tree: PyTree) -> str:
    """Write a safetensors file, and return its SHA-256."""
    digest = hashlib.sha256()
    with folder.create(name) as file:
        for chunk in models.to_chunks(tree):
            digest.update(chunk)
            file.write(chunk)
            file.flush()  # Otherwise an upload's backlog would pile up in memory.
    folder.sync(name)
    return digest.hexdigest()


class SavedArrays:
    """A checkpoint's `arrays` by name. Large arrays are `LazyArray`, and are read when their rows are needed.

    Workers load together, so one can't raise an error alone. A damaged part therefore reads as zeros, and the problem
    is recorded in `damage` for the caller to raise on all workers.
    """

    def __init__(self, folder: Folder, steps: int, cache: Cache) -> None:
        self._folder = folder
        self._steps = steps
        self.damage: str | None = None
        self._read_part = functools.lru_cache(1)(self._part)
        description = read_description(folder, steps)
        self._checksums = files_of(steps, description)
        main, checksum = next(iter(self._checksums.items()))
        views = views_of(checked_bytes(folder, main, checksum, cache))
        self.arrays: dict[str, np.ndarray | LazyArray] = {name: _copied(view) for name, view in views.items()}
        for index, parts in enumerate(description["parts"]):
            read = functools.partial(self._rows, index, parts)
            self.arrays[parts["array"]] = LazyArray(tuple(parts["shape"]), jnp.dtype(parts["dtype"]), read)

    def _rows(self, index: int, parts: Parts, start: int, stop: int) -> np.ndarray:
        """Read the rows from `start` to `stop` of a large array, from the part files that hold them."""
        size = parts["rows"]
        pieces = []
        for number in range(start // size, -(-stop // size)):
            try:
                rows = self._read_part(part_name(self._steps, index, number))
            except DamagedError as error:
                self.damage = error.problem
                return np.zeros((stop - start, *parts["shape"][1:]), jnp.dtype(parts["dtype"]))
            pieces.append(rows[max(start - number * size, 0) : stop - number * size])
        return np.concatenate(pieces)

    def _part(self, name: str) -> np.ndarray:
        (rows,) = views_of(np.frombuffer(self._folder.read_checked(name, self._checksums[name]), np.uint8)).values()
        return rows


def _copied(view: np.ndarray) -> np.ndarray | LazyArray:
    """Copy an array out of its mapped file, because JAX may keep a NumPy array's memory as its own.

    A large array is copied lazily.
    """
    if is_one_block(view):
        return view.copy()
    return LazyArray(view.shape, view.dtype, lambda start, stop: view[start:stop].copy())
