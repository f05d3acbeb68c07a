"""A state's arrays in safetensors files: written a piece at a time, and read only when their rows are asked for."""

from __future__ import annotations

import functools
import hashlib

import jax.numpy as jnp
import numpy as np

from tensorspan import models
from tensorspan.bridge._base.errors import DamagedError
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import Cache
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
            file.flush()  # or an upload's backlog would pile up in memory
    folder.sync(name)
    return digest.hexdigest()


class SavedArrays:
    """A checkpoint's `arrays` by name. The large ones are `LazyArray`.

    Workers that load together can't stop alone. So a damaged part reads as zeros, and is noted in `damage`.
    """

    def __init__(self, folder: Folder, steps: int, cache: Cache) -> None:
        self._folder = folder
        self._steps = steps
        self.damage: str | None = None
        self._read_part = functools.lru_cache(1)(self._part)
        about = read_description(folder, steps)
        self._checksums = files_of(steps, about)
        main, checksum = next(iter(self._checksums.items()))
        views = views_of(checked_bytes(folder, main, checksum, cache))
        self.arrays: dict[str, np.ndarray | LazyArray] = {name: _detached(view) for name, view in views.items()}
        for index, parts in enumerate(about["parts"]):
            read = functools.partial(self._rows, index, parts)
            self.arrays[parts["array"]] = LazyArray(tuple(parts["shape"]), jnp.dtype(parts["dtype"]), read)

    def _rows(self, index: int, parts: Parts, start: int, stop: int) -> np.ndarray:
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


def _detached(view: np.ndarray) -> np.ndarray | LazyArray:
    """JAX may keep NumPy's memory as its own, and this is a file's. Version 1 has large arrays here too."""
    if is_one_block(view):
        return view.copy()
    return LazyArray(view.shape, view.dtype, lambda start, stop: view[start:stop].copy())
