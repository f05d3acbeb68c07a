"""The table of tasks, which chooses the task of a config or of a finished run."""

from __future__ import annotations

from .._artifacts.run import StoredRun
from .._assembly.inputs import Inputs
from .._assembly.targets.target import Target
from .._config.config import Config
from .events import EventTask
from .labels import LabelTask
from .retrieval import RetrievalTask
from .task import Task

# A job has the first task that applies to its config. The last one applies to all.
TASK_CLASSES: list[type[Task]] = [
    EventTask,
    RetrievalTask,
    LabelTask,
]


def task_of(config: Config) -> Task:
    return next(task_class(config) for task_class in TASK_CLASSES if task_class.applies_to(config))


def stored_target(run: StoredRun) -> Target:
    """Rebuild the target of a finished run."""
    target = task_of(run.config).target_class(run.config, Inputs(run.transform), run.record.data)
    target.restore(run.record.link)
    target.open_sets(run.dataset)
    return target
