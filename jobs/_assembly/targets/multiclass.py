"""A label with several values of any type, predicted as the likeliest of them."""

from __future__ import annotations

import unicodedata
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from ..._artifacts.records import AnyClasses, Recipe
from ..._base.console import Console
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Label
from ..._io.class_texts import class_values, in_rising_order
from ..._io.label_texts import MOST_LABELS
from ..inputs import Arrays, Inputs
from ..metrics import multiclass
from ..metrics.metric import Metric, RowCount, weights_of
from .binary import listed_counts
from .target import PREDICTION, Array, Curves, Labels, LabelWant, Target, calibration, label_arrays

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss

PROBABILITY = "probability"
UNKNOWN_PROBABILITY = 1e-15  # The log loss of a class that the model can't predict is clipped as Spark's is.
TYPO_SHARE = 0.1  # A spelling with at most this share of a similar one's rows is reported as a likely typo.


class Multiclass(Target):
    meaning = "probabilities"
    metric_table: ClassVar[dict[str, type[Metric]]] = {
        "logloss": multiclass.CrossEntropy,
        "accuracy": multiclass.Accuracy,
        "macro_f1": multiclass.MacroF1,
        "rows": RowCount,
        "confusion": multiclass.Confusion,
        "rows_of_unknown_classes": multiclass.UnknownClassCount,
    }
    default_monitor = "logloss"
    label_want: ClassVar[LabelWant] = "category"
    label_dtype = "int32"

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> list[str]:
        counts = labels.counts
        known_classes = known if isinstance(known, list) else []
        if counts is None or len({*counts, *known_classes}) > MOST_LABELS:
            raise JobError(
                f"{labels.where} has over {MOST_LABELS:,} classes, which is the limit. Merge the rare ones, or pass "
                "--task regression for a number, or retrieve them with the model two_tower."
            )
        if isinstance(known, list):
            new = {text: count for text, count in counts.items() if text not in known}
            if new:
                console.note(f"{labels.where} has classes that training has not met: {listed_counts(new)}.")
            return [*known, *in_rising_order(new, labels.type)]
        if len(counts) < 2:
            raise JobError(f"{labels.where} has only one class: {listed_counts(counts)}. Training needs two or more.")
        _warn_of_misspellings(labels.where, counts, console)
        return in_rising_order(counts, labels.type)

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__(config, inputs, recipe)
        assert isinstance(self.classes, list) and config.data.label is not None
        self.class_values = class_values(self.classes, recipe.types[config.data.label])
        self._learned_classes = len(self.classes)  # The weights have learned this many classes, which come first.

    def predict_as(self, parent: Target) -> None:
        assert parent.outputs is not None
        self._learned_classes = parent.outputs

    @property
    def outputs(self) -> int:
        return len(self.class_values)

    @property
    def class_list(self) -> list[Any]:
        return list(self.class_values.to_pylist())

    def values(self, outputs: Array, xp: ModuleType = np) -> Array:
        return xp.exp(_log_softmax(outputs, xp))

    def results(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        probabilities = self.values(outputs.astype(np.float64))
        return {
            PREDICTION: self.class_values.take(outputs.argmax(axis=1)),
            PROBABILITY: pa.FixedSizeListArray.from_arrays(probabilities.ravel(), self.outputs),
        }

    def result_arrays(self, outputs: np.ndarray) -> Arrays:
        classes = self.class_values.take(outputs.argmax(axis=1)).to_numpy(zero_copy_only=False, writable=True)
        return {PREDICTION: classes, PROBABILITY: self.values(outputs.astype(np.float64))}

    def loss(self) -> Loss:
        from tensorspan import models
        from tensorspan.models.internal import with_logit_l2

        return with_logit_l2(models.multiclass_loss, self.config.train.logit_l2)

    def observe_outputs(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        """Reduce each row's logits to its predicted class, loss and confidence, however many classes there are.

        A row of a class that the model doesn't know counts as a miss.
        """
        outputs = outputs[:, : self._learned_classes]
        labels = stored["label"].astype(np.intp)
        is_known = (labels >= 0) & (labels < self._learned_classes)
        log_probs = _log_softmax(outputs.astype(np.float64), np)
        label_log_probs = np.take_along_axis(log_probs, (labels * is_known)[:, None], axis=1)[:, 0]
        label_log_probs[~is_known] = np.log(UNKNOWN_PROBABILITY)
        predicted = outputs.argmax(axis=1).astype(np.int32)
        return label_arrays(stored) | {
            "prediction": predicted,
            "loss": -label_log_probs,
            "confidence": np.exp(log_probs.max(axis=1)),
        }

    def curves(self, observed: Arrays) -> Curves:
        """Return the calibration curve: how often the likeliest class is right, by its predicted probability."""
        is_right = observed["label"] == observed["prediction"]
        return calibration(observed["confidence"], is_right, weights_of(observed))


def _warn_of_misspellings(where: str, counts: dict[str, int], console: Console) -> None:
    """Warn of rare classes that differ from a common one only in case, Unicode form or final dots.

    `counts` must have the commonest class first.
    """
    commonest_spelling: dict[str, str] = {}
    for text, rows in counts.items():
        other = commonest_spelling.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if rows <= TYPO_SHARE * counts[other]:
            console.warn(
                f"{where} has {text!r} in {rows:,} row(s), as another class than {other!r}. Check its spelling."
            )


def _log_softmax(logits: Array, xp: ModuleType) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
