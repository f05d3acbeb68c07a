"""Choose the checkpoint that a warm start begins from: the latest that has not learned this job's held-out rows."""

from __future__ import annotations

from .._artifacts.prepared import Prepared
from .._artifacts.refit import refit_checkpoints
from .._artifacts.run import CHECKPOINTS, StoredRun
from .._base.console import Console
from .registry import stored_target, task_of
from .task import ParentState


def parent_state(parent: StoredRun, prepared: Prepared, console: Console) -> ParentState:
    """Choose the parent's state after its refit, or the one before if the refit learned rows held out here.

    Raises `JobError` if every checkpoint of the parent would leak held-out rows into this job's metrics.
    """
    task = task_of(parent.config)
    task.check_parent(parent, prepared)
    record = parent.record
    target = stored_target(parent)
    if record.refit_steps is not None:
        if not task.overlaps_refit(parent, prepared):
            folder = refit_checkpoints(parent.folder, record.best_steps)
            return ParentState(parent, task.target_after_refit(target), folder, record.refit_steps, is_after_refit=True)
        console.say(f"starting before the refit of {parent.folder.shown}, which learned rows that are held out here")
    return ParentState(parent, target, parent.folder.child(CHECKPOINTS), record.best_steps, is_after_refit=False)
