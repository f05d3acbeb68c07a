"""Write checkpoints, keep the needed ones, and resume from the newest that is whole."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorspan import models
from tensorspan.bridge import DatasetError
from tensorspan.bridge._base.errors import DamagedError
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import PyTree

from .._base.console import Console
from .._base.errors import JobError
from .._config.identity import check_same
from .._store.checkpoint_files import FORMAT, VERSION, name_of, read_arrays, read_description, saved_steps

OURS = re.compile(r"(step-\d{12})\.(json|safetensors)|[0-9a-f]{32}\.tmp")


@dataclass
class Progress:
    """All of a run that isn't an array. Random keys and the order of rows follow from the seed and these."""

    steps: int = 0
    batch: int = 0  # steps taken in the current epoch
    loss_sum: float = 0.0  # of those steps
    seconds: float = 0.0
    starved: float = 0.0  # of those, at most this long the devices waited for input
    untimed: int = 0  # steps that aren't in those seconds
    history: list[dict[str, Any]] = field(default_factory=list)  # an entry for each finished epoch
    best_epoch: int = 0
    best_steps: int = 0
    best_score: float | None = None  # negated if more is better

    @property
    def epochs(self) -> int:
        """Those that are finished."""
        return len(self.history)


def write_arrays(folder: Folder, name: str, tree: PyTree) -> str:
    """Write a safetensors file, and return its SHA-256."""
    digest = hashlib.sha256()
    with folder.create(name) as file:
        for chunk in models.to_chunks(tree):
            digest.update(chunk)
            file.write(chunk)
    folder.sync(name)
    return digest.hexdigest()


class Checkpoints:
    """The `keep` newest are kept, with the best epoch's that each refers to. `identity` says what they belong to."""

    def __init__(self, folder: Folder, identity: Mapping[str, object], keep: int) -> None:
        self.folder = folder
        self._identity = dict(identity)
        self._keep = keep
        self._best_of: dict[int, int] = {}

    def save(self, state: models.TrainState, progress: Progress) -> None:
        name = name_of(progress.steps)
        self.folder.make("")
        self.folder.discard(f"{name}.json")  # a damaged one, that this run has now caught up with
        checksum = write_arrays(self.folder, f"{name}.safetensors", state)
        about = {"identity": self._identity, "progress": dataclasses.asdict(progress), "arrays_sha256": checksum}
        self.folder.write_json(f"{name}.json", {"format": FORMAT, "version": VERSION} | about)
        self._best_of[progress.steps] = progress.best_steps
        newest = [steps for steps in saved_steps(self.folder) if steps <= progress.steps][: self._keep]
        self.keep_only({*newest, *map(self._best, newest)})

    def keep_only(self, kept: set[int]) -> None:
        names = {name_of(steps) for steps in kept}
        for entry in sorted(entry.base_name for entry in self.folder.list()):  # each JSON goes before its arrays
            if (match := OURS.fullmatch(entry)) and match[1] not in names:
                self.folder.discard(entry)

    def read(self, steps: int) -> bytes:
        return read_arrays(self.folder, steps)

    def resume(self, like: models.TrainState, console: Console) -> tuple[models.TrainState, Progress] | None:
        """The newest checkpoint that is whole, if any is."""
        for steps in saved_steps(self.folder):
            try:
                about = read_description(self.folder, steps)
                check_same(about["identity"], self._identity, self.folder.shown)
                progress = Progress(**about["progress"])
                if progress.best_steps not in (0, steps):
                    self.read(progress.best_steps)
                return models.from_bytes(like, self.read(steps)), progress
            except DamagedError as error:  # an outage or a newer format is no reason to pass a checkpoint over
                console.warn(f"{error.problem}. Falling back to before step {steps:,}.")
            except JobError:
                raise
            except ValueError as error:
                raise JobError(f"{self.folder.shown} is of another model or optimizer: {error}") from None
        return None

    def _best(self, steps: int) -> int:
        if steps not in self._best_of:
            try:
                self._best_of[steps] = read_description(self.folder, steps)["progress"]["best_steps"]
            except DatasetError:
                return steps
        return self._best_of[steps]
