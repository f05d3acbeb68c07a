"""Carry an earlier run's state over to a model whose vocabularies have grown."""

from __future__ import annotations

from typing import Any

import numpy as np
import safetensors.numpy

from tensorspan import models
from tensorspan.models._nn.names import map_named
from tensorspan.models._optim.optimizers import Rate, change_rates

from .._assembly.inputs import Inputs
from .._base.errors import JobError
from .._run import Run
from .._store.output import CHECKPOINTS
from .checkpoints import Checkpoints

MAIN_TABLES = ("fields.embedding.weight", "fields.linear.weight")


def carried_over(earlier: Run, fresh: models.TrainState, inputs: Inputs) -> models.TrainState:
    """Known ids keep their rows and optimizer state, and new ones have `fresh`'s. The schedule starts again."""
    stored = safetensors.numpy.load(
        Checkpoints(earlier._folder.child(CHECKPOINTS), {}, 1).read(earlier._about["best_steps"])
    )
    old, parts = Inputs(earlier.transform), {part.name: part for part in fresh.layout()}
    moved = [inputs.starts[owner] + np.arange(earlier.transform.sizes[owner]) for owner in old.starts]

    def carry(name: str, new: Any) -> Any:
        if name not in stored:
            raise JobError(
                f"{earlier._folder.shown} has no state for {name!r}, so it had another optimizer, other groups or "
                "more frozen layers. Leave [optimizer] as it was, apart from its numbers."
            )
        known, array = stored.pop(name), np.array(new)
        if known.shape == array.shape:
            return known
        array[np.concatenate(moved) if parts[name].parameter in MAIN_TABLES else slice(len(known))] = known
        return array

    state = map_named(carry, fresh)
    return state._replace(optimizer=change_rates(state.optimizer, lambda _: Rate(np.int32(0), np.float32(1))))
