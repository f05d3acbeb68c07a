"""Callbacks for `jobs.train` and `jobs.fit` that log each epoch's metrics. Each needs the extra of its name."""

from __future__ import annotations

import os
import re
import weakref

from ._artifacts.run import flat_scores
from ._base.epochs import Epoch
from ._base.errors import require

__all__ = ["MLflow", "TensorBoard"]


class MLflow:
    """Log `train_loss`, `valid_auc` and the other metrics to MLflow, with the epoch as the step.

    MLflow allows few special characters in a name, so `recall@10` is logged as `valid_recall_at_10`.

    Args:
        run_id: The MLflow run to log to. The default is the active run.
        prefix: Text to put before each metric's name.

    Raises:
        JobError: If MLflow is not installed.

    Examples:
        >>> from tensorspan.jobs.callbacks import MLflow
        >>> callback = MLflow(prefix="deepfm_")  # for jobs.train(..., callbacks=[callback])
    """

    def __init__(self, run_id: str | None = None, *, prefix: str = "") -> None:
        require("mlflow")
        self._run_id = run_id
        self._prefix = prefix

    def __call__(self, epoch: Epoch) -> None:
        """Log the metrics of one epoch.

        Args:
            epoch: The dict that `train` or `fit` passes to its callbacks.
        """
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # tensorspan must cause no telemetry.
        import mlflow

        scalars = {self._prefix + _mlflow_name(name): value for name, value in _scalars(epoch, "_").items()}
        mlflow.log_metrics(scalars, step=epoch["epoch"], run_id=self._run_id)


class TensorBoard:
    """Write the scalars `train/loss`, `valid/auc` and so on for TensorBoard, with the epoch as the step.

    Args:
        folder: The folder for the event files.

    Raises:
        JobError: If TensorBoard is not installed.

    Examples:
        >>> from tensorspan.jobs.callbacks import TensorBoard
        >>> callback = TensorBoard("board")  # for jobs.train(..., callbacks=[callback])
        >>> callback({"epoch": 1, "train_loss": 0.7, "valid": {"auc": 0.6}})
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("tensorboard")
        from tensorboard.summary import Writer

        self._writer = Writer(os.fspath(folder))
        weakref.finalize(self, self._writer.close)

    def __call__(self, epoch: Epoch) -> None:
        """Write the metrics of one epoch, and flush them.

        Args:
            epoch: The dict that `train` or `fit` passes to its callbacks.
        """
        for name, value in _scalars(epoch, "/").items():
            self._writer.add_scalar(name, value, epoch["epoch"])
        self._writer.flush()


def _scalars(epoch: Epoch, separator: str) -> dict[str, float]:
    valid = {f"valid{separator}{name}": float(value) for name, value in flat_scores(epoch["valid"]).items()}
    return {f"train{separator}loss": epoch["train_loss"]} | valid


def _mlflow_name(name: str) -> str:
    """Replace the characters that MLflow forbids by their hex codes, so that labels keep distinct names."""
    return re.sub(r"[^\w. -]", lambda sign: f"_{ord(sign[0]):x}_", name.replace("@", "_at_"))
