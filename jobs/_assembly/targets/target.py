"""What a job learns to predict: its label, its head, its loss, its link and its metrics.

The class methods serve the config and the ETL, and an instance serves one run. `prepare` runs without JAX, so a target
imports it only in the methods that need it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from tensorspan import bridge

from ..._artifacts.records import AnyClasses, Link, Recipe
from ..._base.console import Console
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Label
from ..._io.finite import NumberStats
from ..inputs import Arrays, Inputs

if TYPE_CHECKING:
    import jax

    from tensorspan.models.internal import Loss

SAMPLE_ROWS = 1 << 20  # a set is stored in the order of a hash, so its first rows are a fair sample
ROWS_AT_ONCE = 1 << 14
CALIBRATION_BINS = 10
PREDICTION = "prediction"

Array = TypeVar("Array", np.ndarray, "jax.Array")
Scores = dict[str, Any]  # numbers by metric; with several labels, such a dict for each
Curves = dict[str, Any]  # lists of points by name; likewise
LabelWant = Literal["number", "text", "category"]


class Forward(Protocol):
    """Runs the model, or `function(model, batch)`, on a batch."""

    def __call__(self, batch: Arrays, function: Callable[..., Any] | None = None, /) -> Any: ...


class Monitor(NamedTuple):
    """The validation metric that picks the best epoch. `read` gives it, unless it is simply one of the scores."""

    metric: str
    best: Literal["lowest", "highest"]
    read: Callable[[Scores], float] | None = None

    def value(self, scores: Scores) -> float:
        return float(self.read(scores) if self.read else scores[self.metric])

    def cost(self, scores: Scores) -> float:
        """The lower, the better."""
        return self.value(scores) if self.best == "lowest" else -self.value(scores)


class Labels(NamedTuple):
    """What a table's labels are: `numbers` or, for a target with classes, `counts`, with the commonest first."""

    where: str
    numbers: NumberStats
    counts: dict[str, int] | None  # None if there are very many
    type: str | None  # of the classes


class StepContext(NamedTuple):
    """A step's number, and the numbers of the lanes that this process has."""

    step: int
    lanes: range


class Target:
    meaning: ClassVar[str]  # of the values that an export gives
    monitors: ClassVar[dict[str, Literal["lowest", "highest"]]]  # the first is the default, and follows the loss
    needs_label: ClassVar[bool] = True
    label_want: ClassVar[LabelWant] = "number"  # "text" is stored as 1 or 0, and "category" as its place among all
    label_dtype: ClassVar[str] = "float32"  # in prepared data
    compares_rows: ClassVar[bool] = False  # whether a row's loss depends on the others of its lane
    retrieves: ClassVar[bool] = False  # whether its model has towers
    most_batch_rows: ClassVar[int] = 4096  # by default

    # The config and the ETL.

    @classmethod
    def check_config(cls, config: Config) -> None:
        name = cls.__name__.lower()
        if cls.needs_label and config.data.label is None:
            raise JobError("no label was given. Name its column with --label, or set label under [data] in the config.")
        monitor = config.train.monitor
        if monitor not in (None, *cls.monitors):
            raise JobError(f"[train] monitor = {monitor!r} is no {name} metric. Use {' or '.join(cls.monitors)}.")
        for key, is_set in cls.foreign_keys(config).items():
            if is_set:
                raise JobError(f"{key} can't apply to {name}. Leave it out.")

    @classmethod
    def foreign_keys(cls, config: Config) -> dict[str, bool]:
        """The keys that are for other targets, and whether each is set."""
        return {
            "[data] group": bool(config.data.group),
            "[split] negatives": config.split.negatives < 1,
            "[data] positive": config.data.positive is not None,
        }

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> AnyClasses:
        """Returns the classes, if it has any. `known` are those of the training data."""
        raise NotImplementedError

    @classmethod
    def default_negatives(cls, config: Config, transform: bridge.features.Transform) -> int | None:
        """Return the default of `sampled_negatives` for data with these features."""
        return None

    # A run.

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        self.config = config
        self.inputs = inputs
        self.classes = recipe.classes_of(config.data.label)
        self.link = Link()
        self._mean_weight = 1.0

    @property
    def outputs(self) -> int | None:
        """The head: None for one number a row, or how many."""
        return None

    @property
    def parts(self) -> list[Target]:
        """A target for each label."""
        return [self]

    @property
    def links(self) -> Link | list[Link]:
        """What a run stores of its target."""
        return self.link

    def restore(self, links: Link | list[Link]) -> None:
        for part, link in zip(self.parts, links if isinstance(links, list) else [links], strict=True):
            part.link = link

    def predict_as(self, parent: Target) -> None:
        """Read the model's outputs as the target of a warm start's parent did."""
        self.link = parent.link

    @property
    def monitor(self) -> Monitor:
        metric = self.config.train.monitor
        return Monitor(metric, self.monitors[metric]) if metric else self.main_metric

    @property
    def main_metric(self) -> Monitor:
        return Monitor(*next(iter(self.monitors.items())))

    # Predictions.

    def values(self, outputs: Array, xp: ModuleType = np) -> Any:
        """The numbers that the model's outputs stand for, as an export gives them. `xp` is NumPy, or JAX's."""
        return linear(self.link, outputs)

    def results(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        """The columns that `predict` adds."""
        return {PREDICTION: pa.array(self.values(outputs.astype(np.float64)))}

    @property
    def result_schema(self) -> pa.Schema:
        return pa.table(self.results(self._no_outputs)).schema

    @property
    def _no_outputs(self) -> np.ndarray:
        return np.zeros((0,) if self.outputs is None else (0, self.outputs))

    # Training.

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], earlier: Target | None) -> None:
        """Settle the link. `labels` gives a sample of those in `train`, and `earlier` is the target of a warm start."""

    def scale_weights(self, train: bridge.Dataset) -> None:
        """Make the rows' weights 1 on average, so that only their ratios matter to the loss."""
        weights = self.sampled_weights(train)
        if weights is not None and weights.any():
            self._mean_weight = float(weights.mean())

    def sampled_weights(self, train: bridge.Dataset) -> np.ndarray | None:
        """Return the weights of the rows that `sampled` takes, if the job has any and takes them as relative."""
        if not (self.config.data.weight and self.config.train.relative_weights):
            return None
        return map_training_sample(train, lambda stored: stored["weight"].astype(np.float64))

    def loss(self) -> Loss:
        raise NotImplementedError

    def mean_loss(self, scores: Scores) -> float:
        """Of the rows with those scores."""
        return self.main_metric.cost(scores)

    def batch(self, stored: Arrays) -> Arrays:
        """What the loss gets, for rows of prepared data."""
        batch = self.inputs.batch(stored)
        batch["label"] = self.taught(stored["label"])
        if "weight" in stored:
            batch["_weight"] = (stored["weight"] / self._mean_weight).astype(np.float32)
        return batch

    def training_batch(self, stored: Arrays, turn: StepContext) -> Arrays:
        return self.batch(stored)

    def taught(self, labels: np.ndarray) -> np.ndarray:
        """Stored labels, as the loss takes them."""
        return labels

    # Judging.

    def observe(self, forward: Forward, stored: Arrays) -> Arrays:
        """What `score` needs of each of those rows."""
        return self.observed(forward(self.inputs.batch(stored)), stored)

    def observed(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        return label_arrays(stored) | {"output": outputs}

    def compared(self, observed: Arrays) -> Arrays:
        """With all that depends on the other rows of the set, so that any of its rows can be scored alone."""
        return observed

    def score(self, observed: Arrays) -> Scores:
        """The metrics of those rows. One that they leave undefined is NaN."""
        raise NotImplementedError

    @property
    def metric_names(self) -> list[str]:
        """The keys of `score`, in their order."""
        no_rows = {"label": np.zeros(0), "group": np.zeros(0)} if self.config.data.group else {"label": np.zeros(0)}
        return list(self.score(self.observed(self._no_outputs, no_rows)))

    def check_rows(self, observed: Arrays) -> None:
        """Refuse a valid or test set that leaves a metric undefined."""
        if not weights_of(observed).any():
            raise JobError("all rows of the valid or test set have the weight 0. Correct the weights.")

    def details(self, observed: Arrays) -> Scores:
        """As `score`, with what is too large to keep for every epoch."""
        return self.score(observed)

    def curves(self, observed: Arrays) -> Curves:
        return calibration(self.predicted(observed), observed["label"], weights_of(observed))

    def predicted(self, observed: Arrays) -> np.ndarray:
        return self.values(observed["output"].astype(np.float64))


def linear(link: Link, outputs: Array) -> Array:
    return outputs * link.scale + link.shift


def map_training_sample(train: bridge.Dataset, function: Callable[[Arrays], np.ndarray]) -> np.ndarray:
    """`function`'s results for a fair sample of the training rows."""
    rows = min(len(train), SAMPLE_ROWS)
    parts = [function(train[start : min(start + ROWS_AT_ONCE, rows)]) for start in range(0, rows, ROWS_AT_ONCE)]
    return np.concatenate(parts)


def label_arrays(stored: Arrays) -> Arrays:
    return {key: stored[key] for key in ("label", "weight", "group") if key in stored}


def weights_of(observed: Arrays) -> np.ndarray:
    return observed["weight"].astype(np.float64) if "weight" in observed else np.ones(len(observed["label"]))


def ratio_or_nan(part: float, whole: float) -> float:
    return float(part / whole) if whole else float("nan")


def calibration(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Curves:
    """Ten equally full bins of rows, by rising prediction: each one's mean prediction, and its mean label."""
    means = []
    for rows in np.array_split(np.argsort(predicted, kind="stable"), CALIBRATION_BINS):
        if weights[rows].any():
            means.append([float(np.average(y[rows], weights=weights[rows])) for y in (predicted, labels)])
    return {"calibration": means}
