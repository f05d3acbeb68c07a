"""Decide whether a call of `fit` is the same job as the one whose checkpoints it resumes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import types
from collections.abc import Iterator

from tensorspan import bridge, models
from tensorspan.bridge._base.errors import DamagedError
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import PyTree, Traces

from .._artifacts.checkpoint_files import read_description, saved_steps
from .._assembly.inputs import Arrays
from .._base.console import Console
from .._config.identity import Identity, check_same, section_identity
from .fit_validation import Validation
from .hardware import versions
from .job import TrainingJob

HASH_DIGITS = 16
# These mean nothing to `fit`.
TRAIN_ONLY_KEYS = ("unknown_share", "sampled_negatives", "horizon", "logit_l2", "refit", "relative_weights")
PORTABLE = "[train] portable"
VERSIONS = "the versions that traced the code"


def with_identity(
    job: TrainingJob,
    start: PyTree,
    validation: Validation | None,
    folder: Folder,
    is_portable_given: bool,
    console: Console,
) -> TrainingJob:
    """Give the job the identity that its checkpoints store. Raises `JobError` if `folder` holds another job's.

    `start` is the model or the state that training starts from.
    Unless the caller set `portable`, which `is_portable_given` says, a resumed job keeps the stored value.
    """
    stored = _stored_identity(folder)
    if stored is not None and not is_portable_given:
        settings = dataclasses.replace(job.settings, portable=stored[PORTABLE])
        job = dataclasses.replace(job, settings=settings)
    identity = _data_identity(job, start, validation)
    code = _code_identity(job, validation)
    if stored is None:
        return dataclasses.replace(job, identity=identity | code | {VERSIONS: versions()})

    # Other versions may trace the same code to another program, so a difference then proves nothing.
    stored_code = {key: value for key, value in stored.items() if key in code}
    is_comparable = stored_code == code or stored.get(VERSIONS) == versions()
    identity |= code if is_comparable else stored_code
    if VERSIONS in stored:
        identity[VERSIONS] = stored[VERSIONS]
    check_same(stored, identity, folder.shown)
    if not is_comparable:
        console.warn(
            f"other versions of tensorspan or its libraries wrote the checkpoints in {folder.shown}, so fit can't "
            "check that the loss and the optimizer are the same. If you changed them, choose another `out`."
        )
    return dataclasses.replace(job, identity=identity)


def _stored_identity(folder: Folder) -> Identity | None:
    for steps in saved_steps(folder):
        try:
            return dict(read_description(folder, steps)["identity"])
        except DamagedError:  # Resuming reports the damage later, and falls back to an older checkpoint.
            continue
    return None


def _data_identity(job: TrainingJob, start: PyTree, validation: Validation | None) -> Identity:
    """Identify the job's settings, datasets and initial weights."""
    identity = section_identity("train", job.settings)
    for key in TRAIN_ONLY_KEYS:
        del identity[f"[train] {key}"]
    identity |= {
        "the dataset's digest": job.dataset.digest,
        "the validation set's digest": validation.rows.digest if validation else None,
        "the hash of the first weights": models.weights_sha256(start),
    }
    if job.monitor.best == "highest":
        identity["mode"] = "max"
    return identity


def _code_identity(job: TrainingJob, validation: Validation | None) -> Identity:
    """Hash the traced programs of the loss and the optimizer, and whatever picks the best epoch."""
    traces = Traces(job.model, job.loss, job.optimizer, job.frozen, job.shared)

    def first_lane(dataset: bridge.Dataset) -> Arrays:
        batches = dataset.batches(job.batch_size // job.settings.lanes, last="pad", prefetch=0)
        return next(batches)

    monitored = []
    if validation:
        rows = first_lane(validation.rows)
        if metric := validation.metrics.get(job.monitor.metric):
            monitored = [traces.outputs_sha256(rows, validation.forward), validation.label, *_described(metric)]
        else:
            monitored = [traces.validation_loss_sha256(rows)]
    hashes = {
        "the hash of the loss, with the model's code, frozen and shared,": traces.loss_sha256(first_lane(job.dataset)),
        "the hash of the optimizer and its rate": traces.optimizer_sha256(),
        "the hash of what picks the best epoch": hashlib.sha256(repr(monitored).encode()).hexdigest(),
    }
    return {name: digest[:HASH_DIGITS] for name, digest in hashes.items()}


def _described(value: object) -> Iterator[str]:
    """Describe a metric by its bytecode and the plain values that are bound to it, since JAX can't trace it."""
    parts: list[object] = []
    if value is None or isinstance(value, bool | int | float | str | bytes):
        yield repr(value)
    elif isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, *sorted(value.keywords.items())]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, types.FunctionType):
        parts = [value.__code__, value.__defaults__, *sorted((value.__kwdefaults__ or {}).items())]
        parts += [_bound_value(cell.cell_contents) for cell in value.__closure__ or ()]
    else:
        yield type(value).__qualname__
    for part in parts:
        yield from _described(part)


def _bound_value(value: object) -> object:
    """Reduce a function in a closure to its code, because its own closure may lead back to the outer function."""
    return value.__code__ if isinstance(value, types.FunctionType) else value
