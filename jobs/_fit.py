"""`fit`: the job's training loop, for a model of one's own."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorspan import bridge
from tensorspan.bridge._storage import folder_at

from ._config import Train, build, decisive
from ._console import Console
from ._errors import JobError, require
from ._output import check_unused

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
    state: models.TrainState | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Fitted:
    """Train an Equinox `model` on `dataset` with an optax `optimizer`. `settings` are the config's `[train]` keys.

    `loss(model, batch, key)` gives one loss per row, `(n,)`. On `valid`, whose mean loss picks the best epoch,
    `key` is None. `frozen` has patterns of parameter names, and `state` is one to start from. Checkpoints go to
    the new folder `out`, from which `resume` goes on. Raises `JobError`.
    """
    require("train")
    import equinox as eqx

    from tensorspan import models

    from ._checkpoints import OURS, Checkpoints
    from ._loop import Loop, for_each_row

    train: Train = build(Train, settings, "train")
    if "monitor" in settings or (resume and out is None):
        raise JobError(
            "fit monitors the loss on `valid`, and has no other monitor."
            if "monitor" in settings
            else "resume needs `out`."
        )
    for rows in filter(lambda rows: rows is not None, (dataset, valid)):
        if not isinstance(rows, bridge.Dataset) or not len(rows):
            raise JobError(f"fit needs datasets with rows, from bridge.materialize or bridge.open, and got {rows!r}.")
    models.configure(allocator=False)
    trainer = models.Trainer(
        model,
        loss,
        optimizer,
        lanes=train.lanes,
        seed=train.seed,
        embedding_updates=train.embedding_updates,
        frozen=frozen,
    )

    def validate(params: Any) -> dict[str, Any]:
        assert valid is not None
        return {"loss": float(for_each_row(lambda batch: trainer.losses(params, batch), valid).mean(dtype="float64"))}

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
        loop = Loop(
            trainer,
            dataset,
            dict,
            validate if valid else None,
            lambda m: m["loss"],
            train,
            checkpoints,
            Console(progress),
        )
        like = eqx.filter_eval_shape(trainer.start, model)
        best, done = loop.run(like, lambda: trainer.init(model) if state is None else trainer.place(state.clone()))
    return Fitted(trainer.model(best), best, done.history)
