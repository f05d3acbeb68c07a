"""Carry an earlier run's state over to a model whose vocabularies have grown."""

from __future__ import annotations

import jax
import numpy as np
import safetensors.numpy

from tensorspan import models
from tensorspan.models.internal import Rate, change_rates, map_named

from .._assembly.inputs import Inputs
from .._base.errors import JobError
from .._store.run import CHECKPOINTS, StoredRun
from .checkpoints import Checkpoints

MAIN_TABLES = ("fields.embedding.weight", "fields.linear.weight")


def carried_over(earlier: StoredRun, fresh: models.TrainState, inputs: Inputs) -> models.TrainState:
    """Known ids keep their rows and optimizer state, and new ones have `fresh`'s. The schedule starts again."""
    checkpoints = Checkpoints(earlier.folder.child(CHECKPOINTS), {}, keep=1)
    stored = safetensors.numpy.load(checkpoints.read(earlier.record.best_steps))
    parameter_of = {part.name: part.parameter for part in fresh.layout()}
    # Each feature's range of the main tables has grown, and so has moved those after it.
    old_owners = Inputs(earlier.transform).starts
    new_places = [inputs.starts[owner] + np.arange(earlier.transform.sizes[owner]) for owner in old_owners]

    def carry(name: str, new: jax.Array) -> np.ndarray:
        if name not in stored:
            raise JobError(
                f"{earlier.folder.shown} has no state for {name!r}, so it had another optimizer, other groups or "
                "more frozen layers. Leave [optimizer] as it was, apart from its numbers."
            )
        known = stored.pop(name)
        if known.shape == new.shape:
            return known
        grown = np.array(new)
        if parameter_of[name] in MAIN_TABLES:
            grown[np.concatenate(new_places)] = known
        else:
            grown[: len(known)] = known
        return grown

    state = map_named(carry, fresh)
    return state._replace(optimizer=change_rates(state.optimizer, lambda _: Rate(np.int32(0), np.float32(1))))
