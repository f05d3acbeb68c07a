"""Name the files of the refit, which trains on the held-out rows too, after the metrics have been computed."""

from __future__ import annotations

from tensorspan.bridge._base.storage import Folder

from .run import CHECKPOINTS

REFIT = "refit"  # the training dataset that includes the held-out events
REFITTED_ROWS = "refitted-rows.npz"  # in a run on a table


def refit_checkpoints(run: Folder, best_steps: int) -> Folder:
    """Return the folder for the checkpoints of a refit that begins after `best_steps`."""
    return run.child(CHECKPOINTS).child(f"{REFIT}-{best_steps}")
