"""The part that tasks on a table share. Each row is one example, and whole rows are held out."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder

from .._artifacts.background import BACKGROUND, background_file
from .._artifacts.counted_rows import COUNTED_ROWS, read_counted_rows
from .._artifacts.prepared import Prepared
from .._artifacts.records import PreparedRecord
from .._artifacts.refit import REFITTED_ROWS
from .._artifacts.run import StoredRun
from .._assembly.inputs import Inputs
from .._assembly.targets.target import Target
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import ConfigTables
from .._io.table import DataSource
from .downsampled import DownsampledRows
from .refitted_rows import RefittedRows, read_refitted_rows, refitted_rows_file
from .task import ParentState, Task

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from tensorspan import models

    from .._training.evaluator import Evaluator

SAMPLE_ROWS = 4096
MAX_CHANCE_MATCHES = 0.01  # the share of held-out rows that may equal rows of an earlier refit by chance


class TabularTask(Task):
    """A task on a table. A subclass needs only `applies_to` and `target_class`."""

    def check_config(self) -> None:
        is_sasrec = self.config.model.name == "sasrec"
        if is_sasrec or self.config.split.last is not None:
            raise JobError(
                f"{'sasrec' if is_sasrec else '[split] last'} needs a log. Name its columns with --events, or "
                'under [data], as in events = { user = "user_id", item = "item_id", time = "at" }.'
            )
        super().check_config()

    def prepare(
        self,
        spark: SparkSession,
        source: DataSource,
        folder: Folder,
        scratch: str,
        parent: StoredRun | None,
        console: Console,
    ) -> None:
        from .._etl.etl import run_etl

        run_etl(spark, source, folder, scratch, self.config, self.target_class, parent, console)

    def tables_with_etl_choices(self, record: PreparedRecord) -> ConfigTables:
        tables = self.config.tables
        if self.config.split.time and self.config.split.valid is None:
            tables["split"] = record.config["split"]
        return tables

    def evaluator(self, trainer: models.Trainer, target: Target, prepared: Prepared, console: Console) -> Evaluator:
        from .._training.evaluator import Evaluator
        from .._training.process_group import ProcessGroup

        return Evaluator(trainer, target, prepared, ProcessGroup(), console)

    def refit_data(self, prepared: Prepared, target: Target) -> tuple[bridge.Dataset, Target]:
        settings = self.config.train
        paths = [prepared.folder.path(name) for name in prepared.sets]
        rows = bridge.open(paths, filesystem=prepared.folder.fs, cache=settings.cache, cache_size=settings.cache_size)
        share = self.config.split.negatives
        if share < 1:
            rows = bridge.Dataset(DownsampledRows(rows, len(prepared.sets["train"]), share))
        return rows, target

    def check_parent(self, parent: StoredRun, prepared: Prepared) -> None:
        """Reject held-out rows that the refit of one of the parent's ancestors has learned."""
        for rows in _refits_of_ancestors(parent):
            share = rows.share_of_held_out(prepared, SAMPLE_ROWS)
            if share > MAX_CHANCE_MATCHES:
                raise JobError(
                    f"a run that {parent.folder.shown} descends from has learned {share:.0%} of the rows that are held "
                    "out here, in its refit. Give only rows that are new, or train without --init-from."
                )

    def overlaps_refit(self, parent: StoredRun, prepared: Prepared) -> bool:
        return read_refitted_rows(parent)[-1].share_of_held_out(prepared) > 0

    def own_files(self, prepared: Prepared, parent: ParentState | None) -> dict[str, bytes]:
        """Return the background, and the hashes of the rows that label means have counted or a refit has learned."""
        refits = []
        if parent:
            refits = read_refitted_rows(parent.run) if parent.is_after_refit else _refits_of_ancestors(parent.run)
        if self.config.train.refit:
            refits.append(RefittedRows.of(prepared))
        files = {BACKGROUND: background_file(prepared.sets["valid"], Inputs(prepared.transform).spec())}
        if prepared.record.counted_rows_sha256:
            files[COUNTED_ROWS] = read_counted_rows(prepared.folder, prepared.record).tobytes()
        if refits:
            files[REFITTED_ROWS] = refitted_rows_file(refits)
        return files


def _refits_of_ancestors(run: StoredRun) -> list[RefittedRows]:
    refits = read_refitted_rows(run)
    has_own_refit = run.record.refit_steps is not None
    return refits[:-1] if has_own_refit else refits
