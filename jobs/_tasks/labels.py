"""The task of predicting the labels of a table's rows."""

from __future__ import annotations

from .._assembly.targets.multi_task import MultiTask
from .._assembly.targets.target import Target
from .._assembly.targets.tasks import task_named
from .._config.config import Config
from .tabular import TabularTask


class LabelTask(TabularTask):
    @classmethod
    def applies_to(cls, config: Config) -> bool:
        return True

    @property
    def target_class(self) -> type[Target]:
        return MultiTask if self.config.data.labels else task_named(self.config.data.task)
