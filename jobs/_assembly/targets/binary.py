"""A label with two values, predicted as the probability of the positive one."""

from __future__ import annotations

import math
import re
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..._artifacts.records import AnyClasses, Classes, Link, Recipe
from ..._base.console import Console
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Label
from ..._io.label_texts import MOST_LABELS, plain_label
from ..inputs import Arrays, Inputs
from ..metrics import binary
from ..metrics.metric import Metric, RowCount, weights_of
from .target import Array, Curves, Labels, LabelWant, Target, linear

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss

USUAL_PAIRS = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")]
FEW_CLASSES = 20  # A label with more values than this, all numeric, is more likely a quantity.
SHOWN_CLASSES = 6
CURVE_POINTS = 200


class Binary(Target):
    meaning = "probability"
    metric_table: ClassVar[dict[str, type[Metric]]] = {
        "auc": binary.Auc,
        "logloss": binary.LogLoss,
        "pr_auc": binary.PrAuc,
        "predicted_over_observed": binary.PredictedOverObserved,
        "group_auc": binary.GroupAuc,
        "rows": RowCount,
    }
    default_monitor = "logloss"
    label_want: ClassVar[LabelWant] = "text"

    @classmethod
    def inapplicable_keys(cls, config: Config) -> dict[str, bool]:
        return {}

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> Classes:
        assert not isinstance(known, list)
        return find_classes(labels, settings.positive, known)

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__(config, inputs, recipe)
        # Keeping only a share of the negatives multiplies the odds by 1 / share. The shift undoes that.
        self.link = Link(shift=math.log(config.split.negatives), sigmoid=True)

    def values(self, outputs: Array, xp: ModuleType = np) -> Array:
        with np.errstate(invalid="ignore"):
            return xp.exp(-xp.logaddexp(0, -linear(self.link, outputs)))

    def loss(self) -> Loss:
        from tensorspan import models
        from tensorspan.models.internal import with_logit_l2

        return with_logit_l2(models.binary_loss, self.config.train.logit_l2)

    def observe_outputs(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        logits = linear(self.link, outputs.astype(np.float64))
        return super().observe_outputs(outputs, stored) | {"score": logits}

    def check_rows(self, observed: Arrays) -> None:
        super().check_rows(observed)
        has_weight = weights_of(observed) > 0
        negative = has_weight & (observed["label"] == 0)
        positive = has_weight & (observed["label"] == 1)
        if not negative.any() or not positive.any():
            raise JobError("all rows of one class have the weight 0 in the valid or test set. Correct the weights.")
        if "group" in observed and not np.isin(observed["group"][positive], observed["group"][negative]).any():
            raise JobError("no group has rows of both classes in the valid or test set. Choose a coarser --group.")

    def curves(self, observed: Arrays) -> Curves:
        """Return the calibration curve and the ROC curve, whose points are (false, true) positive rates."""
        order = np.argsort(-observed["score"], kind="stable")
        scores = observed["score"][order]
        labels = observed["label"][order]
        weights = weights_of(observed)[order]
        last_of_ties = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        counts = [np.append(0, np.cumsum(weights * (labels == label))[last_of_ties]) for label in (0, 1)]
        rates = np.stack(counts, axis=1)
        rates /= rates[-1]
        spaced_indices = np.searchsorted(rates.sum(axis=1), np.linspace(0, 2, CURVE_POINTS)).clip(max=len(rates) - 1)
        return super().curves(observed) | {"roc": rates[np.unique(spaced_indices)].round(5).tolist()}


def find_classes(labels: Labels, positive: object, known: Classes | None = None) -> Classes:
    """Decide which of a label's two values is negative and which is positive, or raise `JobError`.

    The order comes from the `known` classes of training, from the user's `positive`, or from a usual pair such as "no"
    and "yes".
    """
    where = labels.where
    counts = labels.counts
    if counts is None:
        raise JobError(f"{where} must have two values, and has over {MOST_LABELS:,}. {_other_task(None)}")
    listed = listed_counts(counts)
    if len(counts) == 1:
        raise JobError(f"{where} has only one class: {listed}. Training and AUC need rows of both.")
    if len(counts) > 2:
        raise JobError(f"{where} must have two values, and has {len(counts):,}: {listed}. {_other_task(counts)}")
    if known and {known.negative, known.positive} == counts.keys():
        return known
    if positive is None:
        for pair in USUAL_PAIRS:
            if set(pair) == counts.keys():
                return Classes(*pair)
    else:
        wanted = plain_label(str(positive).strip())
        if wanted not in counts:
            raise JobError(f"the positive value {positive!r} doesn't occur in {where}, which has {listed}.")
        if not known:
            (other,) = counts.keys() - {wanted}
            return Classes(other, wanted)
    if known:
        raise JobError(f"{where} has {listed}. The training data has {known.negative!r} and {known.positive!r}.")
    raise JobError(f"{where} has {listed}. Say which is positive, with --positive.")


def listed_counts(counts: dict[str, int]) -> str:
    listed = ", ".join(f"{value!r} in {count:,} row(s)" for value, count in list(counts.items())[:SHOWN_CLASSES])
    return f"{listed}, ..." if len(counts) > SHOWN_CLASSES else listed


def _other_task(counts: dict[str, int] | None) -> str:
    """Suggest the task that suits a label with too many values for a binary one."""
    if counts is None:
        return "To predict a number, pass --task regression."
    are_numbers = all(re.fullmatch(r"-?[\d.,]+(e-?\d+)?", text) for text in counts)
    has_fractions = not all(re.fullmatch(r"-?\d+", text) for text in counts)
    if are_numbers and (has_fractions or len(counts) > FEW_CLASSES):
        return "Correct the others, or pass --task regression to predict a number, or --task multiclass for a class."
    return "Correct the others or, to predict one of them all, pass --task multiclass."
