"""Define a task, which is a kind of job: how its data is split, and how it is trained, evaluated and continued.

`prepare` runs without JAX, and `train` on prepared data without Spark. A task therefore imports each of them only in
the methods that need it.
"""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder

from .._artifacts.prepared import Prepared
from .._artifacts.records import PreparedRecord
from .._artifacts.run import StoredRun
from .._assembly.targets.target import Target
from .._base.console import Console
from .._config.config import Config, ConfigTables
from .._config.identity import Identity, section_identity
from .._io.table import DataSource

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from tensorspan import models

    from .._training.evaluator import Evaluator

REFIT_EPOCHS_SHARE = 0.25  # A refit takes this share of the epochs that the best weights took.


class ParentState(NamedTuple):
    """The checkpoint of an earlier run that a warm start begins from, and the target that it was trained with."""

    run: StoredRun
    target: Target
    checkpoints: Folder
    steps: int
    is_after_refit: bool


@dataclass(frozen=True)
class Task(abc.ABC):
    """The base class of tasks. `registry.py` lists them, and no other code asks what kind a job is."""

    config: Config

    # What one row of a user's data is. It is a key of the tables that `evaluate` and `recommend` choose their code by.
    row_kind: ClassVar[str] = "example"

    @classmethod
    @abc.abstractmethod
    def applies_to(cls, config: Config) -> bool:
        """Return whether the config describes this kind of job."""

    @property
    @abc.abstractmethod
    def target_class(self) -> type[Target]:
        """The class that builds the batches, and has the loss and the metrics."""

    def check_config(self) -> None:
        """Raise `JobError` if the config has settings that don't suit this task."""
        self.target_class.check_config(self.config)

    # The data.

    @abc.abstractmethod
    def prepare(
        self,
        spark: SparkSession,
        source: DataSource,
        folder: Folder,
        scratch: str,
        parent: StoredRun | None,
        console: Console,
    ) -> None:
        """Split the rows of `source`, fit or extend the features, and write the prepared data to `folder`."""

    @abc.abstractmethod
    def tables_with_etl_choices(self, record: PreparedRecord) -> ConfigTables:
        """Return the config's tables, with the values that the ETL chose where the config left them open."""

    def default_horizon(self, prepared: Prepared) -> float | None:
        """Return the default of `horizon`, if the task has one."""
        return None

    # The metrics.

    @abc.abstractmethod
    def evaluator(self, trainer: models.Trainer, target: Target, prepared: Prepared, console: Console) -> Evaluator:
        """Return the object that computes the metrics on the held-out sets."""

    def first_unlearned_id(self, run: StoredRun) -> int | None:
        """Return the id from which a finished run's items were only held out, or None if it has learned them all."""
        return None

    # The refit, which trains on the held-out rows too, after the metrics have been computed.

    def can_refit(self, prepared: Prepared) -> bool:
        return True

    @abc.abstractmethod
    def refit_data(self, prepared: Prepared, target: Target) -> tuple[bridge.Dataset, Target]:
        """Return the training rows together with the held-out ones, and the target to train on them with."""

    def refit_epochs(self, prepared: Prepared, best_epoch: int, steps_per_epoch: int) -> int:
        return math.ceil(best_epoch * REFIT_EPOCHS_SHARE)

    def target_after_refit(self, target: Target) -> Target:
        """Return the target that describes the weights of a refit."""
        return target

    # Warm starts.

    def warm_start_rate(self, prepared: Prepared) -> float:
        """Return the factor by which a warm start on this data multiplies the learning rate."""
        return 1.0

    def fixed_data_settings(self) -> Identity:
        """Return the settings of [data] that a warm start can't change."""
        data = self.config.data
        settings = section_identity("data", data)
        settings["[data] labels"] = {name: label.task for name, label in data.labels.items()}
        return {key: settings[key] for key in ("[data] label", "[data] labels", "[data] events", "[data] task")}

    @abc.abstractmethod
    def check_parent(self, parent: StoredRun, prepared: Prepared) -> None:
        """Raise `JobError` if no checkpoint of `parent` can be the start of a job on this data."""

    @abc.abstractmethod
    def overlaps_refit(self, parent: StoredRun, prepared: Prepared) -> bool:
        """Return whether the refit of `parent` has learned rows that this data holds out."""

    def own_files(self, prepared: Prepared, parent: ParentState | None) -> dict[str, bytes]:
        """Return, by name, the files that only this task's runs store, as for `check_parent` and `overlaps_refit`."""
        return {}
