"""Choose the checkpoint that a warm start begins from: the latest that has not learned this job's held-out rows."""

from __future__ import annotations

from typing import NamedTuple

from tensorspan.bridge._base.storage import Folder

from .._artifacts.histories import digest_of_sets
from .._artifacts.prepared import Prepared
from .._artifacts.refit import refit_checkpoints
from .._artifacts.run import CHECKPOINTS, StoredRun
from .._assembly.targets.next_items import NextItems
from .._assembly.targets.target import Target
from .._base.console import Console
from .._base.errors import JobError
from .refitted_rows import RefittedRows, read_refitted_rows
from .registry import stored_target

SAMPLE_ROWS = 4096
MOST_COINCIDENCES = 0.01  # the share of held-out rows that may match an earlier refit's rows by chance


class ParentState(NamedTuple):
    """A checkpoint of the parent run. For tabular data, `refitted` has the rows of every refit that led to it."""

    run: StoredRun
    target: Target
    checkpoints: Folder
    steps: int
    refitted: list[RefittedRows]


def parent_state(parent: StoredRun, prepared: Prepared, console: Console) -> ParentState:
    """Choose the parent's state after its refit, or the one before if the refit learned rows held out here.

    Raises `JobError` if every checkpoint of the parent would leak held-out rows into this job's metrics.
    """
    record = parent.record
    target = stored_target(parent)
    refitted = read_refitted_rows(parent)
    inherited = refitted if record.refit_steps is None else refitted[:-1]
    _check_unlearned(inherited, parent, prepared)
    before_refit = ParentState(parent, target, parent.folder.child(CHECKPOINTS), record.best_steps, inherited)
    if parent.config.data.events:
        _check_histories_are_joined(parent, prepared)
    if record.refit_steps is None:
        return before_refit

    if parent.config.data.events:
        is_tested_again = prepared.record.retests_parent or _has_same_data(parent, prepared)
    else:
        is_tested_again = refitted[-1].share_of_held_out(prepared) > 0
    if is_tested_again:
        console.say(f"starting before the refit of {parent.folder.shown}, which learned rows that are held out here")
        return before_refit
    if isinstance(target, NextItems):
        target = target.with_all_items()
    checkpoints = refit_checkpoints(parent.folder, record.best_steps)
    return ParentState(parent, target, checkpoints, record.refit_steps, refitted)


def _has_same_data(parent: StoredRun, prepared: Prepared) -> bool:
    return digest_of_sets(prepared.record) == digest_of_sets(parent.record.data)


def _check_histories_are_joined(parent: StoredRun, prepared: Prepared) -> None:
    """Reject prepared events that were not joined to the parent's histories."""
    record = prepared.record
    if record.parent_histories == digest_of_sets(parent.record.data) or _has_same_data(parent, prepared):
        return
    if record.trained_ids is None and parent.record.refit_steps is None:  # Such data could not be prepared otherwise.
        return
    raise JobError(
        f"the prepared events don't continue those of {parent.folder.shown}. Prepare the data with --init-from too."
    )


def _check_unlearned(inherited: list[RefittedRows], parent: StoredRun, prepared: Prepared) -> None:
    """Reject held-out rows that the refit of one of the parent's ancestors has learned."""
    for rows in inherited:
        share = rows.share_of_held_out(prepared, SAMPLE_ROWS)
        if share > MOST_COINCIDENCES:
            raise JobError(
                f"a run that {parent.folder.shown} descends from has learned {share:.0%} of the rows that are held out "
                "here, in its refit. Give only rows that are new, or train without --init-from."
            )
