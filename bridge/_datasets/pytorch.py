"""A dataset's batches as an `IterableDataset` of PyTorch. Only `Dataset.to_torch` imports this module."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from .epoch import Epoch, checked_epoch

MAX_WORKERS = 1024


class _SharedPosition:
    """The place in the training, in memory that the main process shares with its `DataLoader`'s workers."""

    def __init__(self) -> None:
        self.epoch = self._shared(1)
        self.start = self._shared(1)  # the batches to skip, until one pass has reached the epoch's end
        self.has_finished = self._shared(MAX_WORKERS)  # Worker `w` of `n` marks the items `w::n`, so it needs no lock.
        self.start_of_pass = self._shared(1)
        self.workers_of_pass = self._shared(1)

    @staticmethod
    def _shared(size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.int64).share_memory_()

    def move_to(self, epoch: int, start: int) -> None:
        self.epoch.fill_(epoch)
        self.start.fill_(start)
        self.start_of_pass.fill_(start)
        self.has_finished.zero_()
        self.workers_of_pass.zero_()

    def begin_pass(self, workers: int) -> int:
        """Return the number of the first batch."""
        start = 0 if self.has_finished.all() else int(self.start)
        self.start_of_pass.fill_(start)
        self.workers_of_pass.fill_(workers)
        return start


class TorchBatches(IterableDataset):
    """The batches of one rank, as dicts of tensors. docs/pytorch.md shows how to use it.

    Worker `w` of `n` reads every `n`-th batch from the `w`-th on. A `DataLoader` asks its workers in turn, so the
    batches and their order don't depend on the number of workers.
    """

    def __init__(self, epoch: Epoch, start: int, prefetch: int, detects_shard: bool) -> None:
        self._first_epoch = epoch
        self._prefetch = prefetch
        self._detects_shard = detects_shard
        self._position = _SharedPosition()
        self._position.move_to(epoch.order.epoch, start)
        self._next: tuple[int, int] | None = None  # the epoch and the number of this process's next batch
        self._is_worker_resumed = False
        self._detect_shard()

    def __len__(self) -> int:
        return len(self._first_epoch)

    def __getstate__(self) -> dict[str, Any]:
        self._detect_shard()  # A spawned worker is in no process group, so it can't do this itself.
        return self.__dict__

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the next pass, also in persistent workers. The current epoch keeps its place."""
        if operator.index(epoch) != int(self._position.epoch):
            self._position.move_to(epoch, start=0)
            self._next = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._detect_shard()
        worker, workers = _worker_of_loader()
        if workers > MAX_WORKERS:
            raise ValueError(f"to_torch supports up to {MAX_WORKERS} workers, not {workers}. Lower num_workers.")
        start = self._position.begin_pass(workers)
        if self._next is None or not self._is_worker_resumed:
            self._next = int(self._position.epoch), start + worker
        self._is_worker_resumed = False
        return self._batches(*self._next, worker, workers)

    def _batches(self, epoch_number: int, first: int, worker: int, workers: int) -> Iterator[dict[str, Any]]:
        epoch = replace(self._first_epoch, order=replace(self._first_epoch.order, epoch=epoch_number))
        step = max(workers, 1)
        numbers = range(first, len(epoch), step)
        depth = 0 if workers else self._prefetch  # A loader's workers run ahead anyway.
        with contextlib.closing(epoch.batches(numbers, depth)) as batches:
            for number, batch in zip(numbers, batches, strict=True):
                self._next = epoch_number, number + step
                yield {str(key): _as_tensor(array) for key, array in batch.items()}
        if epoch_number == int(self._position.epoch):
            self._position.has_finished[worker::step] = 1
        if not workers:
            self._next = epoch_number + 1, 0

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Return the place of the next batch, as plain values. It is the same on all ranks.

        Args:
            steps: The number of batches that the training loop has taken since it began to iterate. A `DataLoader`
                with workers needs it, because they read ahead.

        Raises:
            ValueError: If `steps` is needed and missing.
        """
        worker, workers = _worker_of_loader()
        epoch, start = int(self._position.epoch), int(self._position.start_of_pass)
        if steps is not None:
            if not 0 <= operator.index(steps) <= max(len(self) - start, 0):
                raise ValueError(f"steps={steps}, and this pass has {len(self) - start} batches. Count from its start.")
            start += steps
        elif not workers and self._position.workers_of_pass:
            raise ValueError(
                "a DataLoader's workers read ahead, so only your loop knows how far it has come. Pass the number of "
                "batches that it has taken, as in state_dict(steps=step + 1), or use torchdata's StatefulDataLoader."
            )
        else:
            epoch, start = self._next or (epoch, start + worker)
        return {"epoch": epoch, "start": start, "workers": workers, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass begin where `state` was taken, on any number of ranks and workers.

        Raises:
            ValueError: If the state belongs to other rows or another shuffle.
        """
        _, workers = _worker_of_loader()
        # A worker's own state, which `StatefulDataLoader` takes, counts only that worker's batches.
        expected = self._identity() | ({"workers": workers} if state.get("workers") else {})
        for name, value in expected.items():
            if state.get(name) != value:
                raise ValueError(
                    f"this state was saved with {name}={state.get(name)!r}, and now it is {value!r}, so rows would be "
                    "lost or repeated. Use the same dataset and arguments, or start an epoch with set_epoch."
                )
        if workers:
            self._next = state["epoch"], state["start"]
            self._is_worker_resumed = True
        else:
            self._position.move_to(state["epoch"], state["start"])
            self._next = None

    def _identity(self) -> dict[str, Any]:
        order = self._first_epoch.order
        options = {name: getattr(order, name) for name in ("batch_size", "seed", "block_size", "blocks")}
        return {"digest": self._first_epoch.view.digest, **options}

    def _detect_shard(self) -> None:
        if self._detects_shard and torch.distributed.is_available() and torch.distributed.is_initialized():
            shard = torch.distributed.get_rank(), torch.distributed.get_world_size()
            view, order, last = self._first_epoch.view, self._first_epoch.order, self._first_epoch.last
            self._first_epoch = checked_epoch(
                view, order.batch_size, order.seed, order.epoch, shard, 0, last, order.block_size, order.blocks
            )


def _worker_of_loader() -> tuple[int, int]:
    """Return this worker's number and the number of workers, which is 0 in the main process."""
    info = get_worker_info()
    return (0, 0) if info is None else (info.id, info.num_workers)


def _as_tensor(array: np.ndarray) -> Any:
    """PyTorch has neither text nor times, so text stays a list, and a time becomes a count of its unit."""
    if array.dtype.hasobject:
        return array.tolist()
    if array.dtype.kind in "mM":
        array = array.view(np.int64)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
