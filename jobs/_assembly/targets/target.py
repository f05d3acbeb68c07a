"""Define what a job learns to predict: its label, the model's outputs, the loss, the link and the metrics.

`prepare` runs without JAX, so a target imports JAX only in the methods that need it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from tensorspan import bridge

from ..._artifacts.records import AnyClasses, Classes, Link, Recipe
from ..._base.console import Console
from ..._base.errors import JobError
from ..._config.config import Config
from ..._config.settings import Label
from ..._io.finite import NumberStats
from ..inputs import Arrays, Inputs
from ..metrics.metric import Best, Metric, Scores, compute_metrics, weights_of

if TYPE_CHECKING:
    import jax

    from tensorspan.models.internal import Loss

SAMPLE_ROWS = 1 << 20  # A set is stored in hash order, so its first rows are a fair sample.
ROWS_AT_ONCE = 1 << 14
CALIBRATION_BINS = 10
PREDICTION = "prediction"

Array = TypeVar("Array", np.ndarray, "jax.Array")
Curves = dict[str, Any]  # lists of points by curve; with several labels, one such dict for each label
LabelWant = Literal["number", "text", "category"]


class Forward(Protocol):
    """A function that runs the model on a batch, or that calls `function(model, batch)` if one is given."""

    def __call__(self, batch: Arrays, function: Callable[..., Any] | None = None, /) -> Any: ...


class Monitor(NamedTuple):
    """The validation metric that picks the best epoch. `read` computes it, if it is not a key of the scores."""

    metric: str
    best: Best
    read: Callable[[Scores], float] | None = None

    def value(self, scores: Scores) -> float:
        if self.read is not None:
            return float(self.read(scores))
        return float(scores[self.metric])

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

    `observe` reduces each batch to the few arrays that the metrics read. `with_ranks` adds what depends on the whole
    set, and `score` computes the metrics of any of those rows.
    """

    meaning: ClassVar[str]  # what an export's output is, such as "probability"
    export_dtype: ClassVar[str] = "float32"
    metric_table: ClassVar[dict[str, type[Metric]]]  # the metrics by name, in the order in which they are reported
    default_monitor: ClassVar[str]  # the name of the metric that tracks the loss
    needs_label: ClassVar[bool] = True
    # How the label is read. "text" is stored as 1 or 0, and "category" as the index of its class.
    label_want: ClassVar[LabelWant] = "number"
    label_dtype: ClassVar[str] = "float32"  # the label's dtype in prepared data
    compares_rows: ClassVar[bool] = False  # whether a row's loss depends on the other rows of its lane
    retrieves: ClassVar[bool] = False  # whether the model has a user tower and an item tower
    most_batch_rows: ClassVar[int] = 4096  # the largest batch size that is chosen by default

    # Methods for the config and the ETL.

    @classmethod
    def monitors(cls) -> dict[str, Best]:
        """Return the metrics that can pick the best epoch, with their directions."""
        return {name: metric.best for name, metric in cls.metric_table.items() if metric.best}

    @classmethod
    def check_config(cls, config: Config) -> None:
        name = cls.__name__.lower()
        if cls.needs_label and config.data.label is None:
            raise JobError("no label was given. Name its column with --label, or set label under [data] in the config.")
        monitor = config.train.monitor
        if monitor not in (None, *cls.monitors()):
            choices = ", ".join(cls.monitors())
            raise JobError(f"[train] monitor = {monitor!r} is not a {name} metric. Choose from: {choices}.")
        if monitor and cls.metric_table[monitor].partitioning == "by_group" and not config.data.group:
            raise JobError(f"[train] monitor = {monitor!r} needs groups. Name their column with --group.")
        for key, is_set in cls.inapplicable_keys(config).items():
            if is_set:
                raise JobError(f"{key} can't apply to {name}. Leave it out.")

    @classmethod
    def inapplicable_keys(cls, config: Config) -> dict[str, bool]:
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

    @classmethod
    def item_names(cls, config: Config, recipe: Recipe) -> tuple[str, ...]:
        """Return the features or columns that describe an item to a retrieval model. The first is its id."""
        return config.model.item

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
    def by_label(self) -> dict[str, Target]:
        """The target of each label, by the label's name. A job's only label has the name ""."""
        return {"": self}

    @property
    def parts(self) -> list[Target]:
        """The target of each label."""
        return list(self.by_label.values())

    def join_labels(self, by_label: dict[str, Any]) -> Any:
        """Give a value for each label the form that users see: a dict, or the bare value of a job's only label."""
        return by_label[""]

    def split_outputs(self, outputs: Array) -> Iterator[tuple[str, Target, Array]]:
        """Yield each label's name, its target and its slice of the model's `outputs`."""
        yield "", self, outputs

    @property
    def class_list(self) -> list[Any] | None:
        """The label's classes, as `Run.classes` gives them."""
        return [self.classes.negative, self.classes.positive] if isinstance(self.classes, Classes) else None

    @property
    def links(self) -> Link | list[Link]:
        """The link, or the link of each label. This is all that a run stores of its target."""
        return self.link

    def restore(self, links: Link | list[Link]) -> None:
        """Set the links that a run has stored."""
        if not isinstance(links, list):
            links = [links]
        for part, link in zip(self.parts, links, strict=True):
            part.link = link

    def predict_as(self, parent: Target) -> None:
        """Interpret the model's outputs as `parent`, the target of a warm start's parent run, did."""
        self.link = parent.link

    @property
    def monitor(self) -> Monitor:
        return self._monitor_named(self.config.train.monitor or self.default_monitor)

    @property
    def main_metric(self) -> Monitor:
        return self._monitor_named(self.default_monitor)

    def _monitor_named(self, name: str) -> Monitor:
        """A top-k metric is monitored at the first k."""
        suffix = f"@{self.config.model.recall_at[0]}" if self.metric_table[name].is_top_k else ""
        return Monitor(name + suffix, self.monitors()[name])

    def open_sets(self, open_set: Callable[[str], bridge.Dataset]) -> None:
        """Give the target a way to open the datasets of its prepared data or its run, by name."""

    def model_options(self) -> dict[str, Any]:
        """Return the model's options that follow from the data, and not from the config."""
        return {}

    # Predictions.

    def values(self, outputs: Array, xp: ModuleType = np) -> Any:
        """Apply the link to the model's outputs, as an export does. `xp` is `numpy` or `jax.numpy`."""
        return linear(self.link, outputs)

    def results(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        """Return the columns that `predict` adds for these model outputs."""
        return {name: pa.array(array) for name, array in self.result_arrays(outputs).items()}

    def result_arrays(self, outputs: np.ndarray) -> Arrays:
        """Return the same results as NumPy arrays."""
        return {PREDICTION: self.values(outputs.astype(np.float64))}

    @property
    def result_schema(self) -> pa.Schema:
        return pa.table(self.results(self._no_outputs)).schema

    @property
    def _no_outputs(self) -> np.ndarray:
        return np.zeros((0,) if self.outputs is None else (0, self.outputs))

    # Training.

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], parent: Target | None) -> None:
        """Fit what the target takes from the training set, such as its link, before training begins.

        `labels()` returns a sample of the labels in `train`. `parent` is the parent's target in a warm start.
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

    @property
    def never_replaced(self) -> tuple[str, ...]:
        """The features whose ids training doesn't replace with those of unseen and missing values."""
        return ()

    def loss(self) -> Loss:
        raise NotImplementedError

    def mean_loss(self, scores: Scores) -> float:
        """Return the mean loss of the rows from which `scores` were computed."""
        return self.main_metric.cost(scores)

    def batch(self, stored: Arrays) -> Arrays:
        """Convert rows of prepared data to the batch that the loss takes."""
        batch = self.inputs.batch(stored)
        batch["label"] = self.loss_labels(stored["label"])
        if "weight" in stored:
            batch["_weight"] = (stored["weight"] / self._mean_weight).astype(np.float32)
        return batch

    def training_batch(self, stored: Arrays, context: StepContext) -> Arrays:
        """Build one training step's batch. A target that samples negatives adds them here."""
        return self.batch(stored)

    def loss_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert stored labels to the values that the loss takes."""
        return labels

    # Evaluation.

    def observe(self, forward: Forward, stored: Arrays) -> Arrays:
        """Run the model on rows of prepared data, and return the per-row arrays that the metrics read."""
        return self.observe_outputs(forward(self.inputs.batch(stored)), stored)

    def observe_outputs(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        """Do as `observe` does, given the model's outputs."""
        return label_arrays(stored) | {"prediction": self.values(outputs.astype(np.float64))}

    def observe_no_rows(self) -> Arrays:
        """Return what `observe` gives for no rows, which shows the keys and dtypes without running the model."""
        return self.observe_outputs(self._no_outputs, self._no_label_arrays)

    @property
    def _no_label_arrays(self) -> Arrays:
        arrays = {"label": np.zeros(0)}
        if self.config.data.weight:
            arrays["weight"] = np.zeros(0)
        if self.config.data.group:
            arrays["group"] = np.zeros(0, np.int64)
        return arrays

    def with_ranks(self, observed: Arrays) -> Arrays:
        """Add the ranks that depend on the whole set, if the target has any, so that a subset can be scored alone."""
        return observed

    def split_observed(self, observed: Arrays) -> dict[str, Arrays]:
        """Return each label's own arrays, for all rows. A missing label is NaN."""
        return {"": observed}

    def labelled(self, observed: Arrays) -> Iterator[tuple[str, Target, Arrays]]:
        """Yield each label's name, its target, and its arrays in the rows that have that label."""
        yield "", self, observed

    def metrics(self, details: bool = False) -> dict[str, Metric]:
        """Return the metrics of one label, by the names that are reported: first the top-k ones, for each k."""
        table = dict(self.metric_table)
        if not details:
            table = {name: metric for name, metric in table.items() if not metric.is_detail}
        if not self.config.data.group:
            table = {name: metric for name, metric in table.items() if metric.partitioning != "by_group"}
        metrics: dict[str, Metric] = {}
        for k in self.config.model.recall_at:
            metrics |= {f"{name}@{k}": metric(k=k) for name, metric in table.items() if metric.is_top_k}
        classes = self.outputs or 0
        return metrics | {name: metric(classes=classes) for name, metric in table.items() if not metric.is_top_k}

    def score(self, observed: Arrays, details: bool = False) -> Scores:
        """Compute the metrics of the observed rows. `details` adds those that are too large to keep for each epoch."""
        scores = {label: compute_metrics(part.metrics(details), rows) for label, part, rows in self.labelled(observed)}
        return self.join_labels(scores)

    def check_rows(self, observed: Arrays) -> None:
        """Refuse a valid or test set that leaves a metric undefined."""
        if not weights_of(observed).any():
            raise JobError("all rows of the valid or test set have the weight 0. Correct the weights.")

    def curves(self, observed: Arrays) -> Curves:
        return calibration(observed["prediction"], observed["label"], weights_of(observed))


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


def take_rows(rows: Arrays, indices: np.ndarray | slice) -> Arrays:
    return {key: array[indices] for key, array in rows.items()}


def concatenate_rows(parts: Sequence[Arrays]) -> Arrays:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def calibration(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Curves:
    """Sort the rows by prediction into ten equal bins, and return each bin's mean prediction and mean label."""
    means = []
    for rows in np.array_split(np.argsort(predicted, kind="stable"), CALIBRATION_BINS):
        if weights[rows].any():
            mean_prediction = np.average(predicted[rows], weights=weights[rows])
            mean_label = np.average(labels[rows], weights=weights[rows])
            means.append([float(mean_prediction), float(mean_label)])
    return {"calibration": means}
