"""Set up the training loop for a user's own model. The whole `FitJob` is sent to the workers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import optax

from tensorspan import bridge, models
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import Batch, Loss, Model, PyTree, has_batch_norm

from .._artifacts.checkpoint_files import read_description, saved_steps
from .._assembly.inputs import Arrays
from .._assembly.targets.target import Monitor, Scores
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.identity import Identity
from .._config.settings import Train
from .._tasks.training import trainer_for
from .checkpoints import Checkpoints, Progress
from .loop import Loop, batch_size_for
from .process_group import ProcessGroup
from .sharded_map import for_each_row

STRIPES = 1  # A user's rows may be sorted, so with more stripes a lane would see only rows of one kind.


@dataclass(frozen=True)
class Validation:
    """The validation set of `fit`. Each metric gets the key `label` and the outputs of `forward`, for all `rows`."""

    rows: bridge.Dataset
    metrics: Mapping[str, Callable[[Any, Any], float]]
    label: str
    forward: Callable[[Any, Batch], Any] | None

    def scores(self, trainer: models.Trainer, team: ProcessGroup, console: Console, params: PyTree) -> Scores:
        structure = None

        def observe(batch: Arrays) -> Arrays:
            nonlocal structure
            observed = {"loss": trainer.losses(params, batch)}
            if self.metrics:
                outputs, structure = jax.tree.flatten(trainer.predict(params, batch, self.forward))
                observed |= {"label": batch[self.label], **{str(i): array for i, array in enumerate(outputs)}}
            return observed

        rows = for_each_row(observe, self.rows, STRIPES, team, console)
        scores = {"loss": float(rows.pop("loss").mean(dtype="float64"))}
        if structure is None or not math.isfinite(scores["loss"]):
            return scores
        labels = rows.pop("label")
        outputs = jax.tree.unflatten(structure, rows.values())
        return scores | {name: _number(name, metric(labels, outputs)) for name, metric in self.metrics.items()}


@dataclass(frozen=True)
class FitJob:
    """The checked arguments of one call of `fit`."""

    model: Model
    loss: Loss
    dataset: bridge.Dataset
    optimizer: optax.GradientTransformation
    validation: Validation | None
    monitor: Monitor
    frozen: Sequence[str]
    shared: Mapping[str, str] | None
    first_state: models.TrainState | None
    settings: Train
    # This is empty if the checkpoints are temporary, since nothing can resume them.
    identity: Identity = dataclasses.field(default_factory=dict)

    @property
    def batch_size(self) -> int:
        return batch_size_for(len(self.dataset), self.settings, rows_interact=has_batch_norm(self.model))

    def trainer(self, settings: Train) -> models.Trainer:
        return trainer_for(self.model, self.loss, self.optimizer, settings, self.frozen, self.shared)

    def train(
        self, folder: Folder, console: Console, stops: StopRule | None
    ) -> tuple[models.Trainer, models.TrainState, Progress]:
        """Train, from the folder's last checkpoint if it has one. The returned state is the best epoch's."""
        trainer = self.trainer(self.settings)
        team = ProcessGroup()
        validation = self.validation
        loop = Loop(
            trainer=trainer,
            dataset=self.dataset,
            batch_size=self.batch_size,
            stripes=STRIPES,
            to_batch=lambda batch, _: batch,
            validate=functools.partial(validation.scores, trainer, team, console) if validation else None,
            monitor=self.monitor,
            settings=self.settings,
            checkpoints=Checkpoints(folder, self.identity, self.settings, console),
            team=team,
            console=console,
            stops=stops,
        )
        first = self.first_state
        return trainer, *loop.run(lambda: trainer.init(self.model) if first is None else trainer.place(first.clone()))

    def trained(self, folder: Folder, console: Console) -> tuple[models.Trainer, models.TrainState, Progress]:
        """Load the result of `train` from the workers' checkpoints, on the CPU: the driver may lack their devices."""
        trainer = self.trainer(dataclasses.replace(self.settings, device="cpu"))
        progress = Progress(**read_description(folder, max(saved_steps(folder)))["progress"])
        checkpoints = Checkpoints(folder, self.identity, self.settings, console)
        return trainer, checkpoints.load(trainer, progress.best_steps), progress


def _number(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise JobError(f"the metric {name!r} gave {value!r:.100} on the validation rows. It must give one finite number.")
