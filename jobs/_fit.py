"""The training loop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tensorspan import bridge, models

from ._config import Train
from ._console import Console
from ._errors import JobError

Batch = dict[str, np.ndarray]

# Past this many rows, an epoch holds only a few blocks at a time, so the data may be larger than the disk.
BLOCKS_FROM_ROWS, BLOCK_ROWS, BLOCKS = 1 << 24, 1 << 20, 8
EVALUATION_ROWS = 4096


@dataclass(frozen=True)
class Fitted:
    model: Any
    history: list[dict[str, Any]]
    best_epoch: int
    steps: int
    examples_per_second: float


def default_batch_size(rows: int, lanes: int) -> int:
    """A power of two that gives an epoch at least 128 steps, from 32 to 4,096."""
    return max(lanes, min(max(1 << max(rows // 128, 1).bit_length() - 1, 32), 4096))


def shuffle_options(rows: int) -> dict[str, int]:
    return {"block_size": BLOCK_ROWS, "blocks": BLOCKS} if rows > BLOCKS_FROM_ROWS else {}


def outputs(
    trainer: models.Trainer, params: Any, dataset: bridge.Dataset, to_batch: Callable[[Batch], Batch]
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and the model's output for every row."""
    labels, results = [], []
    for stored in dataset.batches(EVALUATION_ROWS, last="pad"):
        batch = to_batch(stored)
        labels.append(batch["label"][stored["_valid"]])
        results.append(np.asarray(trainer.predict(params, batch))[stored["_valid"]])
    return np.concatenate(labels), np.concatenate(results)


def run_epochs(
    trainer: models.Trainer,
    model: Any,
    dataset: bridge.Dataset,
    to_batch: Callable[[Batch], Batch],
    validate: Callable[[Any], Mapping[str, float]],
    settings: Train,
    console: Console,
) -> Fitted:
    size = settings.batch_size or default_batch_size(len(dataset), settings.lanes)
    per_epoch, state = -(-len(dataset) // size), trainer.init(model)
    history: list[dict[str, Any]] = []
    best, best_epoch, best_score, seconds = None, 0, math.inf, 0.0
    for epoch in range(1, settings.epochs + 1):
        title, losses = f"epoch {epoch}/{settings.epochs}", []
        batches = dataset.batches(size, seed=settings.seed, epoch=epoch - 1, last="pad", prefetch=0, **shuffle_options(len(dataset)))
        ahead = bridge.prefetch(trainer.prepare(to_batch(batch)) for batch in batches)
        with contextlib.closing(ahead), console.steps(title, 0, per_epoch) as show:

            def record(loss: Any, losses: list[float] = losses, epoch: int = epoch) -> None:
                losses.append(float(loss))
                if not math.isfinite(losses[-1]):
                    raise diverged(f"at step {len(losses)} of epoch {epoch}")
                show(losses[-1])

            start, previous = time.perf_counter(), None
            for inputs in ahead:
                if epoch == 1 and previous is None:
                    trainer.compile(state, inputs)
                    start = time.perf_counter()
                state, loss = trainer.step(state, inputs)
                if previous is not None:  # waiting for the step before keeps the device busy with this one
                    record(previous)
                previous = loss
            record(previous)
            seconds += time.perf_counter() - start
        metrics = validate(state.params)
        if not math.isfinite(metrics["logloss"]):
            raise diverged(f"on the validation rows after epoch {epoch}")
        history.append({"epoch": epoch, "train_loss": math.fsum(losses) / len(losses), "valid": metrics})
        score = -metrics["auc"] if settings.monitor == "auc" else metrics["logloss"]
        if score < best_score:
            best = None  # never two copies at once
            best, best_epoch, best_score = jax.tree.map(np.array, state.params), epoch, score
        console.say(
            f"{title}  train loss {history[-1]['train_loss']:.4f}  valid logloss {metrics['logloss']:.4f}  "
            f"valid auc {metrics['auc']:.4f}{'  best' * (best_epoch == epoch)}"
        )
        if settings.patience and epoch - best_epoch >= settings.patience:
            console.say(f"stopping early, with the weights of epoch {best_epoch}")
            break
    return Fitted(best, history, best_epoch, len(history) * per_epoch, len(history) * len(dataset) / seconds)


def diverged(when: str) -> JobError:
    return JobError(
        f"the loss turned NaN or infinite {when}. Lower [optimizer] learning_rate, and scale any raw numeric "
        "feature with large values."
    )
