"""The task of predicting each user's next items from a log of events. Each user's last events are held out."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder

from .._artifacts.histories import digest_of_sets, learned_ids
from .._artifacts.prepared import Prepared
from .._artifacts.records import PreparedRecord
from .._artifacts.refit import REFIT
from .._artifacts.run import StoredRun
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.target import Target
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config, ConfigTables
from .._config.identity import Identity
from .._io.table import DataSource
from .task import Task

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from tensorspan import models

    from .._training.evaluator import Evaluator

MIN_REFIT_STEPS = 64  # A new item's vector starts from nothing, and an epoch of a small log has only a few steps.
REPLAY_RATE = 0.1  # At the full rate, a warm start on a sample of the log forgets the rest.
SAMPLED_USERS = 4096
HORIZON_SHARE = 0.25  # of the number of items that a user is validated on
MAX_DEFAULT_HORIZON = 3


class EventTask(Task):
    target_class = NextItems
    row_kind = "event"

    @classmethod
    def applies_to(cls, config: Config) -> bool:
        return config.data.events is not None

    def prepare(
        self,
        spark: SparkSession,
        source: DataSource,
        folder: Folder,
        scratch: str,
        parent: StoredRun | None,
        console: Console,
    ) -> None:
        from .._etl.events import prepare_events

        prepare_events(spark, source, folder, scratch, self.config, parent, console)

    def tables_with_etl_choices(self, record: PreparedRecord) -> ConfigTables:
        tables = self.config.tables
        events = tables["data"]["events"]
        if events["repeats"] is None:
            events["repeats"] = record.repeats
        return tables

    def default_horizon(self, prepared: Prepared) -> float | None:
        """Look further ahead where the metrics ask for many of a user's next items, and not for one."""
        if self.config.model.name != "sasrec":
            return None
        if self.config.split.last == 1:
            return 1
        offsets = prepared.sets["valid"][:SAMPLED_USERS]["wanted_offsets"]
        further_items = float(np.diff(offsets).mean()) - 1
        return min(1 + round(further_items * HORIZON_SHARE), MAX_DEFAULT_HORIZON)

    def evaluator(self, trainer: models.Trainer, target: Target, prepared: Prepared, console: Console) -> Evaluator:
        from .._training.event_evaluator import EventEvaluator
        from .._training.process_group import ProcessGroup

        assert isinstance(target, NextItems)
        return EventEvaluator(trainer, target, prepared, ProcessGroup(), console)

    def first_unlearned_id(self, run: StoredRun) -> int:
        return learned_ids(run)

    def can_refit(self, prepared: Prepared) -> bool:
        return REFIT in prepared.sets

    def refit_data(self, prepared: Prepared, target: Target) -> tuple[bridge.Dataset, Target]:
        rows = prepared.sets[REFIT]
        target = self.target_after_refit(target)
        target.start(rows, lambda: np.zeros(0), None)
        return rows, target

    def refit_epochs(self, prepared: Prepared, best_epoch: int, steps_per_epoch: int) -> int:
        usual_epochs = super().refit_epochs(prepared, best_epoch, steps_per_epoch)
        if prepared.record.replay_share is not None:  # Many epochs on a sample would unlearn the rest of the log.
            return usual_epochs
        min_epochs = math.ceil(MIN_REFIT_STEPS / steps_per_epoch)
        return min(max(usual_epochs, min_epochs), self.config.train.epochs)

    def target_after_refit(self, target: Target) -> Target:
        assert isinstance(target, NextItems)
        return target.with_all_items()

    def warm_start_rate(self, prepared: Prepared) -> float:
        return 1.0 if prepared.record.replay_share is None else REPLAY_RATE

    def fixed_data_settings(self) -> Identity:
        settings = super().fixed_data_settings()
        del settings["[data] events"]["repeats"]
        return settings

    def check_parent(self, parent: StoredRun, prepared: Prepared) -> None:
        """Reject prepared events that were not joined to the parent's histories."""
        record = prepared.record
        if record.parent_histories == digest_of_sets(parent.record.data) or _has_same_data(parent, prepared):
            return
        # Data without `trained_ids` has no record of a parent, and a parent without a refit leaks nothing into it.
        if record.trained_ids is None and parent.record.refit_steps is None:
            return
        raise JobError(
            f"the prepared events don't continue those of {parent.folder.shown}. Prepare the data with --init-from too."
        )

    def overlaps_refit(self, parent: StoredRun, prepared: Prepared) -> bool:
        return prepared.record.retests_parent or _has_same_data(parent, prepared)


def _has_same_data(parent: StoredRun, prepared: Prepared) -> bool:
    return digest_of_sets(prepared.record) == digest_of_sets(parent.record.data)
