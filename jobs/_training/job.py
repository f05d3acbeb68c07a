"""Describe one training: what `fit` makes of its arguments, and `train` of a config."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import optax

from tensorspan import bridge, models
from tensorspan.models.internal import Loss, PyTree

from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Scores
from .._assembly.targets.target import Monitor
from .._base.console import Console
from .._base.errors import JobError
from .._config.identity import Identity
from .._config.settings import Train
from .hardware import devices_of

InitialState = Callable[[models.Trainer], models.TrainState]

# The default batch gives a lane at least this many rows, if they serve as batch-norm statistics or as negatives.
LANE_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """All that the training loop needs.

    Attributes:
        model: The model, or only its shapes. Its weights are not read.
        monitor: The metric of `validate` that picks the best epoch.
        initial_state: Makes the first state. It is not called if there is a checkpoint to resume from.
        validate: Computes the validation metrics of some weights. Without it, the last epoch is the best.
        identity: What a checkpoint stores of the job, so that no other job resumes from it.
        stripes: The `stripes` of the `EpochOrder`. With one for each lane, a worker reads only its own part of
            `dataset`. That needs rows in random order: if they were sorted, a lane would see only rows of one kind.
        to_batch: Makes the loss's batch from stored rows and the step's number. By default the rows are the batch.
        model_name: If it is set, the loop prints it first, with the model's size and the hardware.
        epoch_name: What printed lines call an epoch.
    """

    model: PyTree
    loss: Loss
    optimizer: optax.GradientTransformation
    dataset: bridge.Dataset
    batch_size: int
    settings: Train
    monitor: Monitor
    initial_state: InitialState
    validate: Callable[[models.Trainer, PyTree, Console], Scores] | None = None
    frozen: Sequence[str] = ()
    shared: Mapping[str, str] | None = None
    identity: Identity = dataclasses.field(default_factory=dict)
    stripes: int = 1
    to_batch: Callable[[Arrays, int], Arrays] | None = None
    model_name: str | None = None
    epoch_name: str = "epoch"

    def build_trainer(self, on_cpu: bool = False) -> models.Trainer:
        settings = self.settings
        can_shard = settings.embedding_updates != "dense" and not settings.embedding_l2
        try:
            return models.Trainer(
                self.model,
                self.loss,
                self.optimizer,
                lanes=settings.lanes,
                seed=settings.seed,
                embedding_updates=settings.embedding_updates,
                embedding_l2=settings.embedding_l2,
                precision=settings.precision,
                shard_tables=can_shard if settings.shard_tables is None else settings.shard_tables,
                frozen=self.frozen,
                shared=self.shared,
                devices=devices_of("cpu" if on_cpu else settings.device),
            )
        except ValueError as error:
            raise JobError(str(error)) from None


def batch_size_for(rows: int, settings: Train, rows_interact: bool, max_size: int = 4096, steps: int = 128) -> int:
    """Return the configured batch size, or a power of two from 32 to `max_size` that gives an epoch `steps` steps.

    The default is raised if needed, to give each lane one row, or `LANE_ROWS` rows if `rows_interact`.
    """
    if settings.batch_size:
        return settings.batch_size
    power_of_two = 1 << (max(rows // steps, 1).bit_length() - 1)
    usual_size = min(max(power_of_two, 32), max_size)
    min_size = settings.lanes * (LANE_ROWS if rows_interact else 1)
    return max(usual_size, min_size)
