"""`fit`: the job's training loop, for a model of one's own."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorspan import bridge
from tensorspan.bridge._base.storage import folder_at

from ._base.console import Console
from ._base.errors import JobError, require
from ._config.config import build, decisive
from ._config.settings import Train
from ._store.output import check_unused

if TYPE_CHECKING:
    from tensorspan import models


class Fitted(NamedTuple):
    """The model and the `TrainState` of the best epoch, and an entry for each epoch."""

    model: Any
    state: models.TrainState
    history: list[dict[str, Any]]


def fit(
    model: Any,
    loss: Any,
    dataset: bridge.Dataset,
    optimizer: Any,
    *,
    valid: bridge.Dataset | None = None,
    frozen: Sequence[str] = (),
    shared: Mapping[str, str] | None = None,
    state: models.TrainState | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Fitted:
    """Train an Equinox `model` on `dataset` with an optax `optimizer`. `settings` are the config's `[train]` keys.

    `loss(model, batch, key)` gives one loss per row, `(n,)`. On `valid`, whose mean loss picks the best epoch,
    `key` is None. `frozen` and `shared` are as for `models.Trainer`, and `state` is one to start from. Checkpoints go
    to the new folder `out`, from which `resume` goes on. Raises `JobError`.
    """
    require("train")
    from tensorspan import models
    from tensorspan.models._nn.batch_norm import is_averages
    from tensorspan.models._nn.names import nodes_of

    from ._training.checkpoints import OURS, Checkpoints
    from ._training.loop import Loop, batch_size_for, for_each_row
    from ._training.team import Team
    from ._training.training import LANE_ROWS, trainer_for

    train: Train = build(Train, settings, "train")
    for key in sorted(settings.keys() & {"monitor", "worker_timeout", "restarts"}):
        raise JobError(f"fit takes no {key}: it monitors the loss on `valid`, and starts no workers.")
    if resume and out is None:
        raise JobError("resume needs `out`.")
    for rows in filter(lambda rows: rows is not None, (dataset, valid)):
        if not isinstance(rows, bridge.Dataset) or not len(rows):
            raise JobError(f"fit needs datasets with rows, from bridge.materialize or bridge.open, and got {rows!r}.")
    models.configure(allocator=False)
    trainer = trainer_for(model, loss, optimizer, train, frozen=frozen, shared=shared)
    team, console = Team(), Console(progress)
    if team.size > 1 and out is None:
        raise JobError("under jax.distributed, fit needs an `out` that all processes share.")

    def validate(params: Any) -> dict[str, Any]:
        assert valid is not None
        losses = for_each_row(lambda batch: {"loss": trainer.losses(params, batch)}, valid, team, console)
        return {"loss": float(losses["loss"].mean(dtype="float64"))}

    identity = decisive({"train": train}) | {
        "the dataset's digest": dataset.digest,
        "the validation set's digest": valid.digest if valid else None,
        "the hash of the first weights": models.weights_sha256(model if state is None else state),
    }
    with contextlib.nullcontext(out) if out is not None else tempfile.TemporaryDirectory() as path:
        folder = folder_at(path)
        if not resume or not all(OURS.fullmatch(entry.base_name) for entry in folder.list()):
            check_unused(folder)
        checkpoints = Checkpoints(folder, identity, train.keep_checkpoints)
        size = batch_size_for(len(dataset), train, LANE_ROWS if nodes_of(model, is_averages) else 1)
        loop = Loop(
            trainer, dataset, size, dict, validate if valid else None, "loss", train, checkpoints, team, console
        )
        best, done = loop.run(lambda: trainer.init(model) if state is None else trainer.place(state.clone()))
    return Fitted(trainer.model(best), trainer.collect(best), done.history)
