"""Train a user's own Equinox model with the training loop of `train`."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tensorspan import bridge
from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge._base.storage import Folder, folder_at

from ._artifacts.output import MAILBOXES, check_unused
from ._assembly.targets.target import Monitor
from ._base.console import Console
from ._base.epochs import Callback, stop_rule
from ._base.errors import JobError, require
from ._config.config import as_json
from ._config.sections import read_section
from ._config.settings import Train
from ._fitted import Fitted

if TYPE_CHECKING:
    import optax

    from tensorspan import models
    from tensorspan.models.internal import Batch, Loss, PyTree

LOSS = "loss"


def fit(
    model: PyTree,
    loss: Loss,
    dataset: bridge.Dataset,
    optimizer: optax.GradientTransformation,
    *,
    valid: bridge.Dataset | None = None,
    frozen: Sequence[str] = (),
    shared: Mapping[str, str] | None = None,
    state: models.TrainState | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | None = None,
    workers: int = 1,
    master: str | None = None,
    metrics: Mapping[str, Callable[[Any, Any], float]] | None = None,
    label: str = "label",
    forward: Callable[[Any, Batch], Any] | None = None,
    mode: Literal["min", "max"] | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: object,
) -> Fitted:
    """Train an Equinox model on a dataset, with validation, early stopping and checkpoints.

    Args:
        model: The model with its initial weights: an Equinox module, or any pytree of arrays.
        loss: A function `loss(model, batch, key)` that returns one loss for each row, with shape `(n,)`. On validation
            rows, `key` is None.
        dataset: The training rows, from `bridge.materialize` or `bridge.open`, or any view or mix of such datasets.
        optimizer: An optax optimizer, such as one from `models.optimizer`.
        valid: The validation rows. By default their mean loss picks the best epoch. Without them, the last epoch is the
            best.
        frozen: Patterns for the names of parameters that are not trained, as for `models.Trainer`.
        shared: A map from parameters' names to the names of those that stand in for them, as for `models.Trainer`.
        state: A training state to start from, instead of the weights of `model`.
        out: A new or empty folder for checkpoints. By default they go to a temporary folder.
        resume: Whether to continue from the last checkpoint in `out`. That is refused if the data, the settings, the
            model, the loss or the optimizer has changed.
        progress: Whether to print progress. By default only a notebook does.
        workers: The number of Spark tasks that train together. With 1, training runs in this process.
        master: The master URL for the workers, if a Spark session has to be started.
        metrics: Functions `function(labels, outputs)` by name. Each is called with all rows of `valid`, and returns one
            finite number. To pick the best epoch by one, pass for example `monitor="auc", mode="max"`.
        label: The key of `valid` that holds the labels for `metrics`.
        forward: A function `forward(model, batch)` that computes the outputs for `metrics`. The default is
            `model(batch)`.
        mode: "max" if a higher value of the monitored metric is better, and "min" if a lower one is.
        callbacks: Functions that are called after every epoch, as for `train`.
        **settings: Keys of the config's `[train]` section, such as `epochs`, `batch_size` and `monitor`.

    Returns:
        The model and the training state of the best epoch, with the history of all epochs.

    Raises:
        JobError: If an argument or a setting is invalid, `out` is in use or holds another job's checkpoints, or the
            loss becomes NaN or infinite.

    Examples:
        >>> x = np.linspace(-1, 1, 512, dtype="float32")
        >>> dataset = bridge.materialize(pa.table({"x": x, "y": 3 * x}), "line")
        >>> def loss(model, batch, key):
        ...     return (model["slope"] * batch["x"] - batch["y"]) ** 2
        >>> fitted = jobs.fit({"slope": jax.numpy.zeros(())}, loss, dataset, models.optimizer("sgd", 0.5), epochs=2)
        >>> round(float(fitted.model["slope"]), 3)
        3.0
    """
    require("train")
    from tensorspan.models.internal import has_batch_norm

    from ._distributed.runner import runner_for
    from ._training.fit_identity import with_identity
    from ._training.fit_validation import Validation
    from ._training.hardware import check_workers, set_up
    from ._training.job import TrainingJob, batch_size_for
    from ._training.loop import load_trained, train_model
    from ._training.process_group import ProcessGroup

    train = _settings(settings)
    should_stop = stop_rule(callbacks)
    check_workers(train.lanes, workers)
    if resume and out is None:
        raise JobError("resume needs `out`.")
    for rows in [dataset] if valid is None else [dataset, valid]:
        if not isinstance(rows, bridge.Dataset) or not len(rows):
            raise JobError(f"fit needs datasets with rows, from bridge.materialize or bridge.open, and got {rows!r}.")
    metrics = _checked_metrics(metrics, valid, label)
    monitor = _monitor(train.monitor or LOSS, mode, metrics)
    set_up(train, allocator=False)
    if ProcessGroup().size > 1 and (out is None or workers > 1):
        raise JobError("under jax.distributed, fit needs an `out` that all processes share, and starts no workers.")

    batch_size = batch_size_for(len(dataset), train, rows_interact=has_batch_norm(model))
    validation = Validation(valid, metrics, label, forward, batch_size) if valid else None
    job = TrainingJob(
        model=model,
        loss=loss,
        optimizer=optimizer,
        dataset=dataset,
        batch_size=batch_size,
        settings=train,
        monitor=monitor,
        initial_state=functools.partial(_initial_state, model, state),
        validate=validation.scores if validation else None,
        frozen=frozen,
        shared=shared,
    )
    console = Console(progress)
    with _checkpoint_folder(out, resume) as folder, contextlib.ExitStack() as stack:
        stack.callback(console.clear)
        if out is not None:  # Nothing can resume temporary checkpoints, so they need no identity.
            start = model if state is None else state
            job = with_identity(job, start, validation, folder, "portable" in settings, console)
        if workers > 1:
            job.build_trainer(on_cpu=True)  # This reports invalid arguments before Spark starts.
        with runner_for(job.settings, workers, master) as runner:
            if out is None and not runner.is_local:
                raise JobError("workers on a cluster write their checkpoints to `out`. Name a folder that all share.")
            runner.check(folder, reads_remotely=False, console=console)  # Each dataset has a cache of its own.
            trained = runner.run(functools.partial(train_model, job, folder), folder, console, should_stop)
        trainer, best, training_progress = trained or load_trained(job, folder, console)
    return Fitted(trainer.model(best), trainer.collect(best), training_progress.history)


def _initial_state(model: PyTree, state: models.TrainState | None, trainer: models.Trainer) -> models.TrainState:
    return trainer.init(model) if state is None else trainer.place(state.clone())


def _settings(given: Mapping[str, object]) -> Train:
    """Parse the keyword arguments of `fit` as a [train] section, and reject the keys that only `train` takes."""
    train = read_section(Train, as_json(given), "train")
    if "unknown_share" in given:
        raise JobError("fit takes no unknown_share: it doesn't know your ids. Hide some in your loss, by its key.")
    for key in sorted(given.keys() & {"refit", "relative_weights"}):
        raise JobError(f"fit takes no {key}, which is for jobs.train. Leave it out.")
    for key in sorted(given.keys() & {"cache", "cache_size"}):
        raise JobError(f"fit takes no {key}. Pass it to bridge.open.")
    return train


def _checked_metrics(metrics: object, valid: bridge.Dataset | None, label: str) -> dict[str, Any]:
    if not metrics:
        return {}
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in metrics.items()
    ):
        raise JobError(f'metrics must be functions by name, as in {{"auc": models.auc}}, not {metrics!r}.')
    if LOSS in metrics:
        raise JobError(f"metrics has {LOSS!r}, which fit measures itself. Give it another name.")
    if valid is None:
        raise JobError("metrics are measured on validation rows. Pass them as `valid`.")
    if label not in valid.schema:
        raise JobError(f"metrics need labels, and `valid` has the keys {list(valid.schema)}. Name one with label=.")
    return dict(metrics)


def _monitor(name: str, mode: str | None, metrics: Mapping[str, object]) -> Monitor:
    if name != LOSS and name not in metrics:
        raise JobError(f"monitor = {name!r} is not among `metrics`. {suggestion(name, [LOSS, *metrics])}")
    allowed_modes = (None, "min") if name == LOSS else ("min", "max")
    if mode not in allowed_modes:
        raise JobError(f"fit monitors {name!r} with mode={mode!r}. Pass 'max' if more is better, and else 'min'.")
    return Monitor(name, "highest" if mode == "max" else "lowest")


@contextlib.contextmanager
def _checkpoint_folder(out: str | os.PathLike[str] | None, resume: bool) -> Iterator[Folder]:
    """Yield `out`, or a temporary folder. It must be empty, unless it holds only checkpoints to resume from."""
    with contextlib.nullcontext(out) if out is not None else tempfile.TemporaryDirectory() as path:
        folder = folder_at(path)
        if not (resume and _holds_only_checkpoints(folder)):
            check_unused(folder)
        yield folder


def _holds_only_checkpoints(folder: Folder) -> bool:
    from ._training.checkpoints import CHECKPOINT_FILE_PATTERN

    names = [entry.base_name for entry in folder.list()]
    return all(name == MAILBOXES or CHECKPOINT_FILE_PATTERN.fullmatch(name) for name in names)
