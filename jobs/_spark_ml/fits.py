"""Fit several stages to one DataFrame, and prepare the data once for all stages with the same data settings."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence

from pyspark.sql import DataFrame

from tensorspan.bridge._base.storage import folder_at, json_sha256

from .._config.config import read_config
from .._io.session import spark_for
from .._prepare import prepare
from .._run import Run
from .._tasks.checks import check_config
from .._train import train
from .params import StageParams
from .rows import DATA_SECTIONS, check_stage_thresholds, data_settings, training_rows
from .work import shared_parent, work_folder


class FitIterator(Iterator[tuple[int, Run]]):
    """Trains the stages one by one, and yields each one's index and run.

    Several threads may call `next` at once. They take turns, because one job already uses all cores.
    """

    def __init__(self, stages: Sequence[StageParams], frame: DataFrame) -> None:
        self._stages = stages
        self._frame = frame
        self._data_keys = [json_sha256(data_settings(stage)) for stage in stages]
        # Stages with the same data settings come together, so only one preparation is kept at a time.
        self._pending = deque(sorted(range(len(stages)), key=self._data_keys.__getitem__))
        self._prepared_path: str | None = None
        self._lock = threading.Lock()

    def __next__(self) -> tuple[int, Run]:
        with self._lock:
            if not self._pending:
                raise StopIteration
            index = self._pending.popleft()
            try:
                return index, self._train(self._stages[index])
            finally:
                next_shares_data = self._pending and self._data_keys[self._pending[0]] == self._data_keys[index]
                if self._prepared_path and not next_shares_data:
                    folder_at(self._prepared_path).discard("", folder=True)
                    self._prepared_path = None

    def _train(self, stage: StageParams) -> Run:
        """Train one stage. The data is prepared first, unless the previous stage's can be reused."""
        parent = shared_parent(self._frame.sparkSession, stage._given("workDir"))
        settings = {title: keys for title, keys in stage._training_config().items() if title not in DATA_SECTIONS}
        with spark_for([self._frame], None):
            check_stage_thresholds(stage, self._frame)
        if self._prepared_path is None:
            with spark_for([self._frame], None):
                rows, sections = training_rows(stage, self._frame)
            check_config(read_config(sections, settings))  # so that a bad config fails before the slow ETL
            path = work_folder(parent)
            prepare(rows, path, sections, progress=False)
            self._prepared_path = path
        workers = stage.getOrDefault("numWorkers")
        return train(self._prepared_path, work_folder(parent), settings, workers=workers, progress=False)
