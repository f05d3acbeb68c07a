"""Define what a job learns to predict: its label, the model's outputs, the loss, the link and the metrics.

`prepare` runs without JAX, so a target imports JAX only in the methods that need it.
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

SAMPLE_ROWS = 1 << 20  # A set is stored in hash order, so its first rows are a fair sample.
ROWS_AT_ONCE = 1 << 14
CALIBRATION_BINS = 10
PREDICTION = "prediction"

Array = TypeVar("Array", np.ndarray, "jax.Array")
Scores = dict[str, Any]  # values by metric; with several labels, one such dict for each label
Curves = dict[str, Any]  # lists of points by curve; with several labels, one such dict for each label
LabelWant = Literal["number", "text", "category"]


class Forward(Protocol):
    """A function that runs the model on a batch, or that calls `function(model, batch)` if one is given."""

    def __call__(self, batch: Arrays, function: Callable[..., Any] | None = None, /) -> Any: ...


class Monitor(NamedTuple):
    """The validation metric that picks the best epoch. `read` computes it, if it is not a key of the scores."""

    metric: str
    best: Literal["lowest", "highest"]
    read: Callable[[Scores], float] | None = None

    def value(self, scores: Scores) -> float:
        return float(self.read(scores) if self.read else scores[self.metric])

    def cost(self, scores: Scores) -> float:
        """Return the metric, negated if needed so that lower is better."""
        return self.value(scores) if self.best == "lowest" else -self.value(scores)


class Labels(NamedTuple):
    """A summary of a label column: `numbers` or, for a target with classes, `counts` with the commonest first."""

    where: str
    numbers: NumberStats
    counts: dict[str, int] | None  # rows by class, or None if there are too many classes to count
    type: str | None  # the type of the classes' values


class StepContext(NamedTuple):
    """A training step's number, and the numbers of the lanes that this process computes."""

    step: int
    lanes: range


class Target:
    """The base class of targets. Its class methods serve the config and the ETL, and an instance serves one run.

    Metrics take three steps. `observe` reduces each batch to a few arrays, `compared` adds what depends on the whole
    set, and `score` computes the metrics from any of those rows.
    """

    meaning: ClassVar[str]  # what an export's output is, such as "probability"
    # The first of these metrics is the default, and is the one that tracks the loss.
    monitors: ClassVar[dict[str, Literal["lowest", "highest"]]]
    needs_label: ClassVar[bool] = True
    # How the label is read. "text" is stored as 1 or 0, and "category" as the index of its class.
    label_want: ClassVar[LabelWant] = "number"
    label_dtype: ClassVar[str] = "float32"  # the label's dtype in prepared data
    compares_rows: ClassVar[bool] = False  # whether a row's loss depends on the other rows of its lane
    retrieves: ClassVar[bool] = False  # whether the model has a user tower and an item tower
    most_batch_rows: ClassVar[int] = 4096  # the largest batch size that is chosen by default

    # Methods for the config and the ETL.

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
        """Return the config keys that apply only to other targets, with whether each is set."""
        return {
            "[data] group": bool(config.data.group),
            "[split] negatives": config.split.negatives < 1,
            "[data] positive": config.data.positive is not None,
        }

    @classmethod
    def check_labels(cls, labels: Labels, settings: Label, console: Console, known: AnyClasses) -> AnyClasses:
        """Check a label column, and return its classes if it has any. `known` has the training data's classes."""
        raise NotImplementedError

    @classmethod
    def default_negatives(cls, config: Config, transform: bridge.features.Transform) -> int | None:
        """Return the default of `sampled_negatives` for data with these features."""
        return None

    # The state of one run.

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        self.config = config
        self.inputs = inputs
        self.classes = recipe.classes_of(config.data.label)
        self.link = Link()
        self._mean_weight = 1.0

    @property
    def outputs(self) -> int | None:
        """The number of model outputs for each row, or None for a single scalar."""
        return None

    @property
    def parts(self) -> list[Target]:
        """The target of each label."""
        return [self]

    @property
    def links(self) -> Link | list[Link]:
        """The link, or the link of each label. This is all that a run stores of its target."""
        return self.link

    def restore(self, links: Link | list[Link]) -> None:
        """Set the links that a run has stored."""
        for part, link in zip(self.parts, links if isinstance(links, list) else [links], strict=True):
            part.link = link

    def predict_as(self, parent: Target) -> None:
        """Interpret the model's outputs as `parent`, the target of a warm start's parent run, did."""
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
        """Apply the link to the model's outputs, as an export does. `xp` is `numpy` or `jax.numpy`."""
        return linear(self.link, outputs)

    def results(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        """Return the columns that `predict` adds for these model outputs."""
        return {PREDICTION: pa.array(self.values(outputs.astype(np.float64)))}

    @property
    def result_schema(self) -> pa.Schema:
        return pa.table(self.results(self._no_outputs)).schema

    @property
    def _no_outputs(self) -> np.ndarray:
        return np.zeros((0,) if self.outputs is None else (0, self.outputs))

    # Training.

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], earlier: Target | None) -> None:
        """Fit what the target takes from the training set, such as its link, before training begins.

        `labels()` returns a sample of the labels in `train`. `earlier` is the parent's target in a warm start.
        """

    def scale_weights(self, train: bridge.Dataset) -> None:
        """Make the rows' weights 1 on average, so that only their ratios matter to the loss."""
        weights = self.sampled_weights(train)
        if weights is not None and weights.any():
            self._mean_weight = float(weights.mean())

    def sampled_weights(self, train: bridge.Dataset) -> np.ndarray | None:
        """Return the weights of the training sample, or None unless the job has weights and they are relative."""
        if not (self.config.data.weight and self.config.train.relative_weights):
            return None
        return map_training_sample(train, lambda stored: stored["weight"].astype(np.float64))

    def loss(self) -> Loss:
        raise NotImplementedError

    def mean_loss(self, scores: Scores) -> float:
        """Return the mean loss of the rows from which `scores` were computed."""
        return self.main_metric.cost(scores)

    def batch(self, stored: Arrays) -> Arrays:
        """Convert rows of prepared data to the batch that the loss takes."""
        batch = self.inputs.batch(stored)
        batch["label"] = self.taught(stored["label"])
        if "weight" in stored:
            batch["_weight"] = (stored["weight"] / self._mean_weight).astype(np.float32)
        return batch

    def training_batch(self, stored: Arrays, turn: StepContext) -> Arrays:
        """Build one training step's batch. A target that samples negatives adds them here."""
        return self.batch(stored)

    def taught(self, labels: np.ndarray) -> np.ndarray:
        """Convert stored labels to the values that the loss takes."""
        return labels

    # Evaluation.

    def observe(self, forward: Forward, stored: Arrays) -> Arrays:
        """Run the model on rows of prepared data, and return the per-row arrays that `score` needs."""
        return self.observed(forward(self.inputs.batch(stored)), stored)

    def observed(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        """Return the per-row arrays that `score` needs, given the model's outputs."""
        return label_arrays(stored) | {"output": outputs}

    def compared(self, observed: Arrays) -> Arrays:
        """Add the values that depend on the whole set, such as ranks, so that any subset can be scored alone."""
        return observed

    def score(self, observed: Arrays) -> Scores:
        """Compute the metrics of the observed rows. A metric that is undefined on them is NaN."""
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
        """Return the metrics of `score`, and those that are too large to keep for every epoch."""
        return self.score(observed)

    def curves(self, observed: Arrays) -> Curves:
        return calibration(self.predicted(observed), observed["label"], weights_of(observed))

    def predicted(self, observed: Arrays) -> np.ndarray:
        return self.values(observed["output"].astype(np.float64))


def linear(link: Link, outputs: Array) -> Array:
    return outputs * link.scale + link.shift


def map_training_sample(train: bridge.Dataset, function: Callable[[Arrays], np.ndarray]) -> np.ndarray:
    """Apply `function` in batches to the first `SAMPLE_ROWS` training rows, and concatenate its results."""
    rows = min(len(train), SAMPLE_ROWS)
    parts = [function(train[start : min(start + ROWS_AT_ONCE, rows)]) for start in range(0, rows, ROWS_AT_ONCE)]
    return np.concatenate(parts)


def label_arrays(stored: Arrays) -> Arrays:
    """Return the label of these rows and, if they have them, their weight and their group."""
    return {key: stored[key] for key in ("label", "weight", "group") if key in stored}


def weights_of(observed: Arrays) -> np.ndarray:
    return observed["weight"].astype(np.float64) if "weight" in observed else np.ones(len(observed["label"]))


def ratio_or_nan(part: float, whole: float) -> float:
    return float(part / whole) if whole else float("nan")


def calibration(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Curves:
    """Sort the rows by prediction into ten equal bins, and return each bin's mean prediction and mean label."""
    means = []
    for rows in np.array_split(np.argsort(predicted, kind="stable"), CALIBRATION_BINS):
        if weights[rows].any():
            means.append([float(np.average(y[rows], weights=weights[rows])) for y in (predicted, labels)])
    return {"calibration": means}
