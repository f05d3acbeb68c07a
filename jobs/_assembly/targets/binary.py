"""A label with two values, predicted as the probability of the positive one."""

from __future__ import annotations

import math
import re
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from ..._artifacts.records import AnyClasses, Classes, Link, Recipe
from ..._base.console import Console
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Label
from ..._io.label_texts import MOST_LABELS, plain_label
from ..inputs import Arrays, Inputs
from .target import Array, Curves, Labels, LabelWant, Scores, Target, linear, ratio_or_nan, weights_of

if TYPE_CHECKING:
    from tensorspan.models.internal import Loss

PAIRS = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")]
FEW_CLASSES = 20  # A label with more values than this, all numeric, is more likely a quantity.
SHOWN = 6
CURVE_POINTS = 200


class Binary(Target):
    meaning = "probability"
    monitors: ClassVar[dict[str, Literal["lowest", "highest"]]] = {
        "logloss": "lowest",
        "auc": "highest",
        "group_auc": "highest",
    }
    label_want: ClassVar[LabelWant] = "text"

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if config.train.monitor == "group_auc" and not config.data.group:
            raise JobError("[train] monitor = 'group_auc' needs groups. Name their column with --group.")

    @classmethod
    def foreign_keys(cls, config: Config) -> dict[str, bool]:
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

        return models.binary_loss

    def score(self, observed: Arrays) -> Scores:
        from tensorspan import models

        labels = observed["label"]
        weights = weights_of(observed)
        logits = linear(self.link, observed["output"].astype(np.float64))
        scores = {
            "auc": models.auc(labels, logits, weights),
            "logloss": models.log_loss(labels, logits, weights),
            "pr_auc": models.pr_auc(labels, logits, weights),
            "predicted_over_observed": ratio_or_nan(
                (self.predicted(observed) * weights).sum(), (labels * weights).sum()
            ),
        }
        if "group" in observed:
            scores["group_auc"] = models.group_auc(labels, logits, observed["group"], weights)
        scores["rows"] = len(labels)
        return scores

    def check_rows(self, observed: Arrays) -> None:
        super().check_rows(observed)
        counts = weights_of(observed) > 0
        negative, positive = (counts & (observed["label"] == label) for label in (0, 1))
        if not negative.any() or not positive.any():
            raise JobError("all rows of one class have the weight 0 in the valid or test set. Correct the weights.")
        if "group" in observed and not np.isin(observed["group"][positive], observed["group"][negative]).any():
            raise JobError("no group has rows of both classes in the valid or test set. Choose a coarser --group.")

    def curves(self, observed: Arrays) -> Curves:
        """Return the calibration curve and the ROC curve, whose points are (false, true) positive rates."""
        order = np.argsort(-observed["output"], kind="stable")
        outputs = observed["output"][order]
        labels = observed["label"][order]
        weights = weights_of(observed)[order]
        last_of_ties = np.flatnonzero(np.append(outputs[1:] != outputs[:-1], True))
        counts = [np.append(0, np.cumsum(weights * (labels == side))[last_of_ties]) for side in (0, 1)]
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
        for pair in PAIRS:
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
    listed = ", ".join(f"{value!r} in {count:,} row(s)" for value, count in list(counts.items())[:SHOWN])
    return f"{listed}, ..." if len(counts) > SHOWN else listed


def _other_task(counts: dict[str, int] | None) -> str:
    """Suggest the task that suits a label with too many values for a binary one."""
    if counts is None:
        return "To predict a number, pass --task regression."
    are_numbers = all(re.fullmatch(r"-?[\d.,]+(e-?\d+)?", text) for text in counts)
    has_fractions = not all(re.fullmatch(r"-?\d+", text) for text in counts)
    if are_numbers and (has_fractions or len(counts) > FEW_CLASSES):
        return "Correct the others, or pass --task regression to predict a number, or --task multiclass for a class."
    return "Correct the others or, to predict one of them all, pass --task multiclass."
