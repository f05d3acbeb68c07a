"""A stored dataset or a view of one, open for reading."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from .._base.extras import import_extra
from .._base.html import table
from .._convert.layout import Arrays, Outlier, check_count
from .epoch import checked_epoch
from .views.mapped import MapFunction, Mapped
from .views.selection import Selection, checked_rows, filtered
from .views.stored import Stored
from .views.view import Request, View
from .views.windows import Windows

if TYPE_CHECKING:
    from .pytorch import TorchBatches


class Dataset:
    """Rows that `materialize` stored, or a view of such rows, open for random access and for batches.

    Get one from `materialize`, `open` or `mix`, or from another one's `filter`, `select`, `windows` or `map`. It can be
    pickled for other processes. Each file is checked against its checksum when it is first read, and a damaged one
    raises `DatasetError`.

    Args:
        view: The rows. Those calls supply it.

    Examples:
        >>> dataset = bridge.materialize(pa.table({"x": [5, 6, 7]}), "three")
        >>> len(dataset), dataset[[2, 0]]["x"].tolist()
        (3, [7, 5])
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return self._view.size

    def __repr__(self) -> str:
        return f"Dataset({self._view.shown!r}, rows={len(self)}, digest={self.digest[:12]!r})"

    def _repr_html_(self) -> str:
        size = f"{len(self):,} rows, {sum(self.files.values()) / 1e6:,.2f} MB in {len(self.files):,} file(s)"
        return table(f"Dataset {self._view.shown}: {size}", ["key", "dtype", "shape"], self._summary())

    def _summary(self) -> list[list[str]]:
        return [
            [key, "str" if dtype.hasobject else str(dtype), str(shape)] for key, (dtype, shape) in self.schema.items()
        ]

    @property
    def schema(self) -> dict[str, tuple[np.dtype, tuple[int | None, ...]]]:
        """Each key's dtype and shape. The first size is None for a key whose first axis isn't the rows."""
        ragged = self._ragged_keys()
        return {
            key: (array.dtype, (None if key in ragged else len(self), *array.shape[1:]))
            for key, array in self._view.no_rows().items()
        }

    def _ragged_keys(self) -> set[str]:
        return {output.name for output in self._view.ragged_outputs}

    @property
    def digest(self) -> str:
        """A hash that is equal for datasets with the same keys and rows in the same order, however partitioned.

        The digest of several datasets opened as one depends on their own digests and on their order. That of a
        view depends on its datasets' digests and on what it picks or, for `map`, on the function's results for 64 rows.
        """
        return self._view.digest

    @property
    def files(self) -> dict[str, int]:
        """Each data file's size in bytes, by its path inside the folder. Several datasets' paths include folders."""
        members = [member for stored in self._stored() for member in stored.members]
        if len(members) > 1:
            return {folder.show(file.path): file.bytes for folder, manifest, _ in members for file in manifest.files}
        return {file.path: file.bytes for file in members[0].manifest.files}

    def _stored(self) -> list[Stored]:
        return [view for view in dict.fromkeys(self._view.walk()) if isinstance(view, Stored)]

    def verify(self) -> None:
        """Read every file and check it against its checksum.

        Raises:
            DatasetError: At the first file that is missing or damaged.

        Examples:
            >>> bridge.materialize(pa.table({"x": [5, 6, 7]}), "intact").verify()
        """
        for stored in self._stored():
            stored.verify()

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
        arrays = self._view.read(Request.of(checked_rows(indices, len(self))))
        if isinstance(indices, slice) or np.ndim(indices):
            return arrays
        ragged = self._ragged_keys()
        return {key: array if key in ragged else array[0] for key, array in arrays.items()}

    def __getitems__(self, indices: Sequence[int]) -> list[Arrays]:
        """Read several rows together, and return a dict for each. PyTorch's `DataLoader` calls this."""
        if self._ragged_keys():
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
            prefetch: The number of batches that a thread reads ahead. With 0, no thread reads ahead.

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
        batches = checked_epoch(self._view, batch_size, seed, epoch, shard, start, last, block_size, blocks)
        return batches.batches(range(start, len(batches)), prefetch)

    def to_torch(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        shard: tuple[int, int] | None = None,
        start: int = 0,
        last: Literal["keep", "drop", "pad"] = "keep",
        block_size: int | None = None,
        blocks: int = 4,
        prefetch: int = 2,
    ) -> TorchBatches:
        """Return the batches as an `IterableDataset` of PyTorch, for `DataLoader(..., batch_size=None)`.

        The batches are those of `batches`, on any number of the loader's workers. Text stays a list of strings, and a
        time becomes an int64 count of its unit.

        Args:
            batch_size: The number of rows in a global batch, over all ranks.
            seed: The seed of the shuffle, or None for the stored order.
            epoch: The first epoch's number. `set_epoch` chooses another.
            shard: `(rank, world)`. By default it is that of `torch.distributed`, if that has been initialized.
            start: The number of batches that the first pass skips.
            last: Whether to `"keep"`, `"drop"` or `"pad"` a short last batch, as for `batches`.
            block_size: The number of rows in a block, to shuffle in blocks as `batches` does.
            blocks: The number of blocks that are shuffled together.
            prefetch: The number of batches that a thread reads ahead, if the loader has no workers.

        Returns:
            An iterable of dicts of tensors, with the methods `set_epoch`, `state_dict` and `load_state_dict`.

        Raises:
            ValueError: If an argument is out of range.
            ImportError: If PyTorch is not installed.

        Examples:
            >>> next(iter(dataset.to_torch(2)))  # doctest: +SKIP
            {'x': tensor([5, 6])}
        """
        first = checked_epoch(self._view, batch_size, seed, epoch, shard or (0, 1), start, last, block_size, blocks)
        import_extra("torch", "torch")
        from .pytorch import TorchBatches

        return TorchBatches(first, start, prefetch, detects_shard=shard is None)

    def select(self, indices: slice | ArrayLike) -> Dataset:
        """Return a view of the rows at `indices`, in that order. It takes 4 bytes of memory for each of them.

        Args:
            indices: A slice, a sequence of integers, or a boolean mask of all rows.

        Returns:
            A dataset with the rows that `dataset[indices]` gives. So a mix is no longer drawn anew.

        Raises:
            IndexError: If a row doesn't exist.
            TypeError: If `indices` is of another kind.

        Examples:
            >>> dataset.select([2, 0])[:]["x"].tolist()
            [7, 5]
        """
        return Dataset(Selection(self._view, checked_rows(indices, len(self))))

    def filter(self, function: Callable[[Arrays], ArrayLike], keys: str | Sequence[str] | None = None) -> Dataset:
        """Return a view of the rows for which `function` is true. It takes 4 bytes of memory for each of them.

        On a mix, each of its datasets is filtered, and the weights stay.

        Args:
            function: Takes a batch, and returns a boolean array `(n,)`. It sees each row once, during this call.
            keys: The keys that its batches have. By default they have all, so images would be decoded.

        Returns:
            A dataset of those rows, in their order.

        Raises:
            KeyError: If a key doesn't exist.
            ValueError: If the function returns anything else.

        Examples:
            >>> dataset.filter(lambda batch: batch["x"] != 6)[:]["x"].tolist()
            [5, 7]
        """
        listed = None if keys is None else self._view.checked_keys(keys)
        return Dataset(self._view.derive(functools.partial(filtered, function, listed)))

    def windows(self, length: int, *, by: str | Sequence[str] | None = None, stride: int = 1) -> Dataset:
        """Return a view of sliding windows over consecutive rows. Sort a DataFrame before you materialize it.

        On a mix, each of its datasets gets windows, and the weights stay.

        Args:
            length: The number of rows in a window.
            by: One or several keys that name a row's group, such as a sensor's id. No window has rows of two groups,
                and a group with fewer than `length` rows has no window.
            stride: The number of rows from one window's start to the next one's.

        Returns:
            A dataset with a row for each window, whose arrays have the shape `(n, length, ...)`.

        Raises:
            KeyError: If a key doesn't exist.
            ValueError: If a group's rows are not together, there is no window at all, or a key is ragged.

        Examples:
            >>> dataset.windows(2)[:]["x"].tolist()
            [[5, 6], [6, 7]]
        """
        check_count("length", length)
        check_count("stride", stride)
        keys = [] if by is None else self._view.checked_keys(by)
        return Dataset(self._view.derive(functools.partial(Windows, int(length), keys, int(stride))))

    def map(self, function: MapFunction, *, lanes: int = 8) -> Dataset:
        """Return a view whose rows `function` makes from these, in threads, each time that they are read.

        Args:
            function: Called as `function(batch, rng)`, with real rows only. It returns a dict of arrays with an entry
                for each row, always in the same dtypes and shapes. `rng` is a NumPy `Generator` that follows the seed,
                the epoch and the rows. The function is tried on the first row during this call.
            lanes: The function gets each global batch in this many parts, so that its results are the same on any
                number of ranks. It is a power of two. Ranks that share a lane each compute all of it.

        Returns:
            A dataset with as many rows, and with the function's keys.

        Raises:
            ValueError: If `lanes` is no power of two, or the function returns anything else.

        Examples:
            >>> dataset.map(lambda batch, rng: {"twice": 2 * batch["x"]})[:]["twice"].tolist()
            [10, 12, 14]
        """
        check_count("lanes", lanes)
        if lanes & (lanes - 1):
            raise ValueError(f"lanes must be a power of two, not {lanes}.")
        return Dataset(Mapped(function, int(lanes), self._view))

    def _outlier(self) -> Outlier | None:
        return self._stored()[0].outlier()
