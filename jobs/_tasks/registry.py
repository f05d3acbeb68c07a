"""Choose the target class for a config, and rebuild the target of a finished run."""

from __future__ import annotations

from .._artifacts.run import StoredRun
from .._assembly.architectures import architecture_of
from .._assembly.inputs import Inputs
from .._assembly.targets.multi_task import MultiTask
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.retrieval import Retrieval
from .._assembly.targets.target import Target
from .._assembly.targets.tasks import task_named
from .._config.config import Config

OF_MODELS: dict[str, type[Target]] = {"retrieval": Retrieval}


def target_of(config: Config) -> type[Target]:
    task_target = task_named(config.data.task)
    if config.data.events:
        return NextItems
    if name := architecture_of(config.model).target:
        return OF_MODELS[name]
    return MultiTask if config.data.labels else task_target


def stored_target(run: StoredRun) -> Target:
    target = target_of(run.config)(run.config, Inputs(run.transform), run.record.data)
    target.restore(run.record.link)
    return target
