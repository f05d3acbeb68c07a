"""A stored dataset, open for reading."""

from __future__ import annotations

import operator
from collections.abc import Generator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .._base.cache import Cache, cache_at
from .._base.html import table
from .._base.prefetch import prefetch as run_ahead
from .._base.storage import Folder
from .._convert.layout import Arrays, Outlier, check_batching
from .concatenation import Member, single_member
from .manifest import Manifest
from .order import BatchRows, EpochOrder
from .reader import Reader


class Dataset:
    """Rows that `materialize` stored, open for random access and for batches.

    Get one from `materialize` or `open`, which supply the arguments. It can be pickled for other processes. Each file
    is checked against its checksum when it is first read, and a damaged one raises `DatasetError`.

    Args:
        folder: The dataset's folder, or the first folder of several datasets.
        manifest: The description of its columns and files.
        cache: The local cache for remote files, or None for the default one.
        members: The datasets that it concatenates, if there are several.

    Examples:
        >>> dataset = bridge.materialize(pa.table({"x": [5, 6, 7]}), "three")
        >>> len(dataset), dataset[[2, 0]]["x"].tolist()
        (3, [7, 5])
    """

    def __init__(
        self, folder: Folder, manifest: Manifest, cache: Cache | None = None, members: Sequence[Member] = ()
    ) -> None:
        self._folder = folder
        self._members = members or [single_member(folder, manifest)]
        self._shown = folder.shown + (f" and {len(members) - 1} more" if len(members) > 1 else "")
        self._manifest = manifest
        self._cache = cache or cache_at(None, None)
        self._reader = Reader(self._members, manifest, self._cache)
        self._layout = manifest.layout

    def __reduce__(self) -> tuple[object, ...]:
        return Dataset, (self._folder, self._manifest, self._cache, self._members)

    def __len__(self) -> int:
        return int(self._reader.starts[-1])

    def __repr__(self) -> str:
        return f"Dataset({self._shown!r}, rows={len(self)}, digest={self.digest[:12]!r})"

    def _repr_html_(self) -> str:
        size = f"{len(self):,} rows, {sum(self.files.values()) / 1e6:,.2f} MB in {len(self.files):,} file(s)"
        return table(f"Dataset {self._shown}: {size}", ["key", "dtype", "shape"], self._summary())

    def _summary(self) -> list[list[str]]:
        return [
            [key, "str" if dtype.hasobject else str(dtype), str(shape)] for key, (dtype, shape) in self.schema.items()
        ]

    @property
    def schema(self) -> dict[str, tuple[np.dtype, tuple[int | None, ...]]]:
        """Each key's dtype and shape. The first size is None for a key whose first axis isn't the rows."""
        arrays = self._layout.assemble(self._layout.no_rows())
        first = {output.name: len(self) if output.by_row else None for output in self._layout.outputs}
        return {name: (array.dtype, (first[name], *array.shape[1:])) for name, array in arrays.items()}

    @property
    def digest(self) -> str:
        """A hash that is equal for datasets with the same keys and rows in the same order, however partitioned.

        The digest of several datasets opened as one depends on their own digests and on their order.
        """
        return self._manifest.digest

    @property
    def files(self) -> dict[str, int]:
        """Each data file's size in bytes, by its path inside the folder. Several datasets' paths include folders."""
        if len(self._members) > 1:
            return {
                folder.show(file.path): file.bytes for folder, manifest, _ in self._members for file in manifest.files
            }
        return {file.path: file.bytes for file in self._manifest.files}

    def verify(self) -> None:
        """Read every file and check it against its checksum.

        Raises:
            DatasetError: At the first file that is missing or damaged.

        Examples:
            >>> bridge.materialize(pa.table({"x": [5, 6, 7]}), "intact").verify()
        """
        for number in range(len(self._manifest.files)):
            self._reader.load(number, fresh=True)

    def __getitem__(self, indices: slice | ArrayLike) -> Arrays:
        """Read rows by position.

        Args:
            indices: An integer, a slice, a sequence of integers, or a boolean mask of all rows.

        Returns:
            A dict of arrays `(k, ...)` for the `k` selected rows. A single integer drops the first axis.

        Raises:
            IndexError: If a row doesn't exist.
            TypeError: If `indices` is of another kind.
            DatasetError: If a file is missing or damaged.
        """
        if isinstance(indices, slice):
            return self._read(np.arange(*indices.indices(len(self))))
        rows = np.asarray(indices)
        if rows.dtype == bool and rows.shape == (len(self),):
            return self._read(np.flatnonzero(rows))
        if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError(
                f"a dataset's rows are picked by an integer, a slice, integers or a mask of all rows, not {indices!r}. "
                "For one key, write dataset[:][key]."
            )
        outside = (rows >= len(self)) | (rows < -len(self))
        if outside.any():
            raise IndexError(f"there is no row {rows[outside].flat[0]} in a dataset of {len(self)} rows.")
        flat = rows.astype(np.int64).reshape(-1)
        arrays = self._read(np.where(flat < 0, flat + len(self), flat))
        if rows.ndim:
            return arrays
        return {o.name: arrays[o.name][0] if o.by_row else arrays[o.name] for o in self._layout.outputs}

    def __getitems__(self, indices: Sequence[int]) -> list[Arrays]:
        """Read several rows together, and return a dict for each. PyTorch's `DataLoader` calls this."""
        if not all(output.by_row for output in self._layout.outputs):
            return [self[index] for index in indices]
        arrays = self[indices]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        shard: tuple[int, int] = (0, 1),
        start: int = 0,
        last: Literal["keep", "drop", "pad"] = "keep",
        block_size: int | None = None,
        blocks: int = 4,
        prefetch: int = 2,
    ) -> Generator[Arrays, None, None]:
        """Iterate over one epoch in batches.

        A global shuffle's order depends only on `seed`, `epoch` and the number of rows.

        Args:
            batch_size: The number of rows in a global batch, over all ranks.
            seed: The seed of the shuffle, or None for the stored order.
            epoch: The epoch's number. Each epoch has its own shuffle.
            shard: `(rank, world)`, which takes that slice of each global batch. `world` must divide `batch_size`.
            start: The number of batches to skip, without reading them.
            last: Whether to `"keep"`, `"drop"` or `"pad"` a short last batch. With `"pad"`, or `"keep"` on several
                ranks, it is padded with zeros, and every batch has the boolean mask `_valid`.
            block_size: If given, only `blocks` runs of this many rows are in use at a time, instead of a global
                shuffle. This is for data that is larger than the local disk.
            blocks: The number of such runs that are shuffled together.
            prefetch: The number of batches that a thread reads ahead.

        Returns:
            A generator of dicts of arrays `(batch_size / world, ...)`.

        Raises:
            ValueError: If an argument is out of range.
            DatasetError: While iterating, if a file is missing or damaged.

        Examples:
            >>> dataset = bridge.materialize(pa.table({"x": [5, 6, 7]}), "epoch")
            >>> [batch["x"].tolist() for batch in dataset.batches(2, last="pad")]
            [[5, 6], [7, 0]]
        """
        check_batching(batch_size, last)
        rank, world = map(operator.index, shard)
        if not 0 <= rank < world or batch_size % world:
            raise ValueError(
                f"shard=(rank, world) needs 0 <= rank < world, and a world that divides batch_size, the global "
                f"batch; got shard={shard} and batch_size={batch_size}."
            )
        if operator.index(start) < 0 or blocks < 1 or (block_size is not None and block_size < 1):
            raise ValueError(
                f"start={start} must be at least 0, and block_size={block_size} and blocks={blocks} at least 1."
            )
        seed = None if seed is None else operator.index(seed)
        order = EpochOrder(len(self), batch_size, seed, operator.index(epoch), (rank, world), block_size, blocks)
        stop = len(self) // batch_size if last == "drop" else -(-len(self) // batch_size)
        picks = order.batches(start, stop)
        if last == "pad" or (last == "keep" and world > 1):
            return run_ahead((self._padded(picked, order.local) for picked in picks), prefetch)
        return run_ahead((self._read(picked.rows) for picked in picks), prefetch)

    def _padded(self, picked: BatchRows, size: int) -> Arrays:
        """Read a batch's rows and pad them to `size` rows. Several threads may call this at once."""
        arrays = self._layout.pad_rows(self._read(picked.rows), len(picked.rows), size)
        if picked.is_filled is None:
            return arrays
        # Move the real rows to the slots that are marked as filled, and the padding to the others.
        sources = np.argsort(np.argsort(~picked.is_filled, kind="stable"))
        return {key: array[sources] for key, array in arrays.items()}

    def _outlier(self) -> Outlier | None:
        return self._layout.outlier(sum(self.files.values()) / max(len(self), 1))

    def _read(self, rows: np.ndarray) -> Arrays:
        return self._layout.assemble(self._reader.read(rows))
