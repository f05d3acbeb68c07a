"""Where prepared data and a run keep what belongs to the refit."""

from __future__ import annotations

from tensorspan.bridge._base.storage import Folder

from .run import CHECKPOINTS

REFIT = "refit"  # the set with training rows of all events
REFITTED_ROWS = "refitted-rows.npz"  # in a run on a table


def refit_checkpoints(run: Folder, best_steps: int) -> Folder:
    """Return the folder for the checkpoints of a refit that begins after `best_steps`."""
    return run.child(CHECKPOINTS).child(f"{REFIT}-{best_steps}")
