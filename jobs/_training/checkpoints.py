"""Write checkpoints, delete those that are no longer needed, and resume from the newest undamaged one."""

from __future__ import annotations

import dataclasses
import functools
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorspan import models
from tensorspan.bridge import DatasetError
from tensorspan.bridge._base.cache import cache_at
from tensorspan.bridge._base.errors import DamagedError
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import LazyArray, block_rows, is_one_block, named_arrays, with_arrays

from .._artifacts.checkpoint_files import (
    FORMAT,
    VERSION,
    Parts,
    files_of,
    name_of,
    part_name,
    read_description,
    saved_steps,
)
from .._artifacts.large_files import check_file
from .._base.console import Console
from .._base.errors import JobError
from .._config.identity import check_same
from .._config.settings import Train
from .array_files import SavedArrays, write_arrays
from .process_group import ProcessGroup

T = TypeVar("T")

CHECKPOINT_FILE_PATTERN = re.compile(r"(step-\d{12})\.(json|(part-\d+-\d+\.)?safetensors)|[0-9a-f]{32}\.tmp")
RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 60


@dataclass
class Progress:
    """The state of training, apart from its arrays. Random keys and the row order follow from this and the seed."""

    steps: int = 0
    batch: int = 0  # steps taken in the current epoch
    loss_sum: float = 0.0  # the sum of the losses of those steps
    seconds: float = 0.0
    starved: float = 0.0  # an upper bound on the seconds that the devices waited for input
    untimed: int = 0  # steps that `seconds` leaves out, because they compiled
    history: list[dict[str, Any]] = field(default_factory=list)  # an entry for each finished epoch
    best_epoch: int = 0
    best_steps: int = 0
    best_score: float | None = None  # negated if a higher value is better
    stripes: int = 1  # the `stripes` of the `EpochOrder` in which rows are read

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.history)


class Checkpoints:
    """A folder of checkpoints. It keeps the newest ones, and the best epoch's checkpoint that each refers to.

    `identity` describes the job that they belong to. Every worker must make the same calls, except for `keep_only`.
    Each worker writes and reads its share of the part files of large arrays.
    """

    def __init__(self, folder: Folder, identity: Mapping[str, object], settings: Train, console: Console) -> None:
        self.folder = folder
        self._identity = dict(identity)
        self._settings = settings
        self._console = console
        self._group = ProcessGroup()
        self._best_steps_by_checkpoint: dict[int, int] = {}

    def save(self, trainer: models.Trainer, state: models.TrainState, progress: Progress) -> None:
        """Write a checkpoint and prune old ones. The JSON file is written last, and marks it as complete."""
        name = name_of(progress.steps)
        is_first = self._group.rank == 0
        if is_first:
            self._with_retries(lambda: self.folder.make(""))
            # If this exists, it is a damaged checkpoint that training has reached again.
            self.folder.discard(f"{name}.json")
        self._group.wait()
        parts = self._write_parts(trainer, state, progress.steps)
        arrays = named_arrays(trainer._deferred(state))
        small = {key: array for key, array in arrays.items() if is_one_block(array)}
        # Every worker reads these, because reading a sharded table is a collective operation.
        small |= {key: array[:] for key, array in small.items() if isinstance(array, LazyArray)}
        if is_first:
            checksum = self._with_retries(lambda: write_arrays(self.folder, f"{name}.safetensors", small))
            contents = {"identity": self._identity, "progress": dataclasses.asdict(progress), "arrays_sha256": checksum}
            description = {"format": FORMAT, "version": VERSION, **contents, "parts": parts}
            self._with_retries(lambda: self.folder.write_json(f"{name}.json", description))
            self._best_steps_by_checkpoint[progress.steps] = progress.best_steps
            self._with_retries(lambda: self._prune(progress.steps))
        self._group.wait()

    def keep_only(self, kept: set[int]) -> None:
        """Delete all checkpoints except those of the step counts in `kept`."""
        names = {name_of(steps) for steps in kept}
        # Sorting deletes each JSON file before its arrays.
        for entry in sorted(entry.base_name for entry in self.folder.list()):
            match = CHECKPOINT_FILE_PATTERN.fullmatch(entry)
            if match and match[1] not in names:
                self.folder.discard(entry)

    def open(self, steps: int) -> SavedArrays:
        return SavedArrays(self.folder, steps, cache_at(self._settings.cache, self._settings.cache_size))

    def place_loaded(self, trainer: models.Trainer, state: models.TrainState, saved: SavedArrays) -> models.TrainState:
        """Put a state that reads from `saved` on the devices. If a part is damaged, raise on every worker."""
        state = trainer.place(state)
        self._raise_on_all(saved.damage)
        return state

    def load(self, trainer: models.Trainer, steps: int) -> models.TrainState:
        saved = self.open(steps)
        try:
            state = with_arrays(trainer.shapes, saved.arrays)
        except ValueError as error:
            raise JobError(f"{self.folder.shown} is of another model or optimizer: {error}") from None
        return self.place_loaded(trainer, state, saved)

    def resume(self, trainer: models.Trainer) -> tuple[models.TrainState, Progress] | None:
        """Load the newest undamaged checkpoint, or return None if there is none."""
        found = saved_steps(self.folder)
        if any(other != found for other in self._group.each(found)):
            raise JobError(f"the workers see different files in {self.folder.shown}. Try --resume again.")
        for steps in found:
            try:
                description = read_description(self.folder, steps)
                check_same(description["identity"], self._identity, self.folder.shown)
                progress = Progress(**description["progress"])
                if progress.best_steps not in (0, steps):
                    self._verify(progress.best_steps)
                return self.load(trainer, steps), progress
            # Other errors, such as an outage or a newer format, must not skip a checkpoint.
            except DamagedError as error:
                self._console.warn(f"{error.problem}. Falling back to before step {steps:,}.")
        return None

    def _write_parts(self, trainer: models.Trainer, state: models.TrainState, steps: int) -> list[Parts]:
        """Write this worker's blocks of the large arrays, and describe the parts that all workers wrote."""
        large = {name: array for name, array in named_arrays(trainer.shapes).items() if not is_one_block(array)}
        indices = {name: index for index, name in enumerate(large)}
        written: list[tuple[str, int, str]] = []
        for name, number, rows in trainer._own_blocks(state):
            write = functools.partial(write_arrays, self.folder, part_name(steps, indices[name], number), {name: rows})
            written.append((name, number, self._with_retries(write)))
        all_written = sorted(entry for entries in self._group.each(written) for entry in entries)
        return [
            Parts(
                array=name,
                dtype=array.dtype.name,
                shape=list(array.shape),
                rows=block_rows(array),
                sha256=[checksum for owner, _, checksum in all_written if owner == name],
            )
            for name, array in large.items()
        ]

    def _with_retries(self, write: Callable[[], T]) -> T:
        """Call `write`, and retry a `DatasetError` up to `restarts` times, with exponential backoff."""
        for attempt in range(self._settings.restarts):
            try:
                return write()
            except DatasetError as error:
                self._console.warn(f"{error} Trying again.")
                time.sleep(min(RETRY_SECONDS * 4**attempt, MAX_RETRY_SECONDS))
        return write()

    def _prune(self, latest: int) -> None:
        newest = [steps for steps in saved_steps(self.folder) if steps <= latest][: self._settings.keep_checkpoints]
        self.keep_only({*newest, *map(self._best_steps, newest)})

    def _verify(self, steps: int) -> None:
        """Verify a checkpoint's checksums. The workers share out its files."""
        files = list(files_of(steps, read_description(self.folder, steps)).items())
        damage = None
        try:
            for name, checksum in files[self._group.rank :: self._group.size]:
                check_file(self.folder, name, checksum)
        except DamagedError as error:
            damage = error.problem
        self._raise_on_all(damage)

    def _raise_on_all(self, damage: str | None) -> None:
        """Raise `DamagedError` on every worker if any of them has found damage."""
        for problem in filter(None, self._group.each(damage)):
            raise DamagedError.of(problem, "Restore it, or write it again.")

    def _best_steps(self, steps: int) -> int:
        """Return the best epoch's step count that a checkpoint records, or its own `steps` if it is unreadable."""
        if steps not in self._best_steps_by_checkpoint:
            try:
                self._best_steps_by_checkpoint[steps] = read_description(self.folder, steps)["progress"]["best_steps"]
            except DatasetError:
                return steps
        return self._best_steps_by_checkpoint[steps]
