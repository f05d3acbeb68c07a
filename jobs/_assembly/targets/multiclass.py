"""A label with several values of any type, predicted as the likeliest of them."""

from __future__ import annotations

import unicodedata
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar, Literal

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
from .binary import listed_counts
from .target import (
    PREDICTION,
    Array,
    Curves,
    Labels,
    LabelWant,
    Scores,
    Target,
    calibration,
    label_arrays,
    ratio_or_nan,
    weights_of,
)

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss

PROBABILITY = "probability"
UNKNOWN_PROBABILITY = 1e-15  # The log loss of a class that the model can't predict is clipped as Spark's is.
RARE = 0.1  # A spelling with at most this share of a similar one's rows is reported as a likely typo.


class Multiclass(Target):
    meaning = "probabilities"
    monitors: ClassVar[dict[str, Literal["lowest", "highest"]]] = {
        "logloss": "lowest",
        "accuracy": "highest",
        "macro_f1": "highest",
    }
    label_want: ClassVar[LabelWant] = "category"
    label_dtype = "int32"

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> list[str]:
        counts = labels.counts
        if counts is None or len({*counts, *(known if isinstance(known, list) else ())}) > MOST_LABELS:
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
        self._known = len(self.classes)  # The weights have learned this many classes, which come first.

    def predict_as(self, parent: Target) -> None:
        assert parent.outputs is not None
        self._known = parent.outputs

    @property
    def outputs(self) -> int:
        return len(self.class_values)

    def values(self, outputs: Array, xp: ModuleType = np) -> Array:
        return xp.exp(_log_softmax(outputs, xp))

    def results(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        probabilities = self.values(outputs.astype(np.float64))
        return {
            PREDICTION: self.class_values.take(outputs.argmax(axis=1)),
            PROBABILITY: pa.FixedSizeListArray.from_arrays(probabilities.ravel(), self.outputs),
        }

    def loss(self) -> Loss:
        from tensorspan import models

        return models.multiclass_loss

    def observed(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        """Reduce each row's logits to its predicted class, loss and confidence, however many classes there are.

        A row of a class that the model doesn't know counts as a miss.
        """
        outputs = outputs[:, : self._known]
        labels = stored["label"].astype(np.intp)
        is_known = (labels >= 0) & (labels < self._known)
        log_probs = _log_softmax(outputs.astype(np.float64), np)
        label_log_probs = np.take_along_axis(log_probs, (labels * is_known)[:, None], axis=1)[:, 0]
        label_log_probs[~is_known] = np.log(UNKNOWN_PROBABILITY)
        predicted = outputs.argmax(axis=1).astype(np.int32)
        return label_arrays(stored) | {
            "output": predicted,
            "loss": -label_log_probs,
            "confidence": np.exp(log_probs.max(axis=1)),
        }

    def score(self, observed: Arrays) -> Scores:
        """Compute the log loss, the accuracy and the macro F1.

        Macro F1 averages over the classes that occur as a label or as a prediction. All unknown classes count as one.
        """
        weights = weights_of(observed)
        classes = self.outputs + 1
        labels = np.where(observed["label"] < 0, self.outputs, observed["label"]).astype(np.intp)
        hits = np.bincount(labels, weights * (labels == observed["output"]), classes)
        occurrences = np.bincount(labels, weights, classes) + np.bincount(observed["output"], weights, classes)
        return {
            "logloss": ratio_or_nan((observed["loss"] * weights).sum(), weights.sum()),
            "accuracy": ratio_or_nan(hits.sum(), weights.sum()),
            "macro_f1": ratio_or_nan(
                (2 * hits[occurrences > 0] / occurrences[occurrences > 0]).sum(), len(occurrences[occurrences > 0])
            ),
            "rows": len(labels),
        }

    def details(self, observed: Arrays) -> Scores:
        rows = np.ones(len(observed["label"]), np.int64)
        return self.score(observed) | self.confusion(observed["label"], observed["output"], weights_of(observed), rows)

    def confusion(self, labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> Scores:
        """Return the `confusion` matrix, with a row for each true class and a column for each predicted one.

        Entry `i` of the arguments stands for `rows[i]` rows. Rows of unknown classes are counted apart, if there are
        any.
        """
        known = labels >= 0
        places = labels[known].astype(np.intp) * self.outputs + predicted[known]
        cells = np.bincount(places, weights[known], self.outputs**2)
        matrix = (cells if self.config.data.weight else cells.astype(np.int64)).reshape(self.outputs, -1)
        unknown = {} if known.all() else {"rows_of_unknown_classes": int(rows[~known].sum())}
        return {"confusion": matrix.tolist()} | unknown

    def curves(self, observed: Arrays) -> Curves:
        """Return the calibration curve: how often the likeliest class is right, by its predicted probability."""
        return calibration(observed["confidence"], observed["label"] == observed["output"], weights_of(observed))


def _warn_of_misspellings(where: str, counts: dict[str, int], console: Console) -> None:
    """Warn of rare classes that differ from a common one only in case, Unicode form or final dots.

    `counts` must have the commonest class first.
    """
    commonest_spelling: dict[str, str] = {}
    for text, rows in counts.items():
        other = commonest_spelling.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if rows <= RARE * counts[other]:
            console.warn(
                f"{where} has {text!r} in {rows:,} row(s), as another class than {other!r}. Check its spelling."
            )


def _log_softmax(logits: Array, xp: ModuleType) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
