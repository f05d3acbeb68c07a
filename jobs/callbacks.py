"""Callbacks for `jobs.train` and `jobs.fit` that log each epoch's figures. Each needs the extra of its name."""

from __future__ import annotations

import os
import re
import weakref

from ._artifacts.run import flat_scores
from ._base.epochs import Epoch
from ._base.errors import require

__all__ = ["MLflow", "TensorBoard"]


class MLflow:
    """Logs `train_loss`, `valid_auc` and so on, with the epoch as the step, to the run `run_id` or else the active one.

    Names start with `prefix`. MLflow allows few signs in them, so `recall@10` becomes `valid_recall_at_10`.
    """

    def __init__(self, run_id: str | None = None, *, prefix: str = "") -> None:
        require("mlflow")
        self._run_id = run_id
        self._prefix = prefix

    def __call__(self, epoch: Epoch) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # nothing of ours calls home
        import mlflow

        figures = {self._prefix + _allowed(name): value for name, value in _figures(epoch, "_").items()}
        mlflow.log_metrics(figures, step=epoch["epoch"], run_id=self._run_id)


class TensorBoard:
    """Writes the scalars `train/loss`, `valid/auc` and so on to `folder`, with the epoch as the step."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("tensorboard")
        from tensorboard.summary import Writer

        self._writer = Writer(os.fspath(folder))
        weakref.finalize(self, self._writer.close)

    def __call__(self, epoch: Epoch) -> None:
        for name, value in _figures(epoch, "/").items():
            self._writer.add_scalar(name, value, epoch["epoch"])
        self._writer.flush()


def _figures(epoch: Epoch, separator: str) -> dict[str, float]:
    valid = {f"valid{separator}{name}": float(value) for name, value in flat_scores(epoch["valid"]).items()}
    return {f"train{separator}loss": epoch["train_loss"]} | valid


def _allowed(name: str) -> str:
    """Other signs become their codes, so that two labels never share a name."""
    return re.sub(r"[^\w. -]", lambda sign: f"_{ord(sign[0]):x}_", name.replace("@", "_at_"))
