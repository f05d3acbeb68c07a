"""Train one model on several labels. Each label has its own target, and its own slice of the model's outputs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tensorspan import bridge

from ..._artifacts.records import Link, Recipe
from ..._base.errors import JobError
from ..._config.config import Config
from ..inputs import Arrays, Inputs
from ..metrics.metric import Scores
from .target import Array, Curves, Monitor, Target, label_arrays, take_rows
from .tasks import task_named

if TYPE_CHECKING:
    import jax

    from tensorspan.models.internal import Loss, Model

MAX_LABELS = 256


class MultiTask(Target):
    """The target of several labels. They are stored as `(n, labels)`, with NaN where a label is missing."""

    meaning = "by label"
    default_monitor = "loss"
    label_dtype = "float64"

    @classmethod
    def check_config(cls, config: Config) -> None:
        data = config.data
        single_label_keys = {
            "label": data.label is not None,
            "task": data.task != "binary",
            "positive": data.positive is not None,
        }
        for key, is_set in single_label_keys.items():
            if is_set:
                raise JobError(f"[data] has both labels and {key}. Give each of labels its own settings.")
        if len(data.labels) > MAX_LABELS:
            raise JobError(
                f"[data] has {len(data.labels):,} labels, and the limit is {MAX_LABELS}. Train several runs."
            )
        if not any(label.weight for label in data.labels.values()):
            raise JobError("all labels have the weight 0, so there is nothing to learn. Raise one.")
        if config.split.negatives < 1:
            raise JobError("[split] negatives can't apply to several labels. Leave it out.")
        if data.group and not any(label.task == "binary" for label in data.labels.values()):
            raise JobError("[data] group needs a binary label. Leave it out.")
        for name, label in data.labels.items():
            try:
                task_named(label.task).check_config(config_of(config, name))
            except JobError as error:
                raise JobError(f"the label {name!r}: {error}") from None
        known = _monitors(config)
        if config.train.monitor not in (None, "loss", *known):
            raise JobError(f"[train] monitor can't be {config.train.monitor!r}. Use loss, {', '.join(known)}.")

    def __init__(self, config: Config, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__(config, inputs, recipe)
        labels = config.data.labels
        self._parts = {name: task_named(labels[name].task)(config_of(config, name), inputs, recipe) for name in labels}
        self._starts = list(itertools.accumulate((part.outputs or 1 for part in self.parts), initial=0))

    @property
    def outputs(self) -> int:
        return self._starts[-1]

    @property
    def by_label(self) -> dict[str, Target]:
        return self._parts

    def join_labels(self, by_label: dict[str, Any]) -> dict[str, Any]:
        return by_label

    @property
    def links(self) -> list[Link]:
        return [part.link for part in self.parts]

    @property
    def monitor(self) -> Monitor:
        return _monitors(self.config).get(self.config.train.monitor or "", self.main_metric)

    @property
    def main_metric(self) -> Monitor:
        return Monitor("loss", "lowest", self.mean_loss)

    def split_outputs(self, outputs: Array) -> Iterator[tuple[str, Target, Array]]:
        for start, (name, part) in zip(self._starts, self._parts.items(), strict=False):
            columns = start if part.outputs is None else slice(start, start + part.outputs)
            yield name, part, outputs[:, columns]

    def values(self, outputs: Array, xp: ModuleType = np) -> dict[str, Any]:
        return {name: part.values(part_outputs, xp) for name, part, part_outputs in self.split_outputs(outputs)}

    def results(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        return {
            f"{column}_{name}": array
            for name, part, part_outputs in self.split_outputs(outputs)
            for column, array in part.results(part_outputs).items()
        }

    def result_arrays(self, outputs: np.ndarray) -> Arrays:
        return {
            f"{column}_{name}": array
            for name, part, part_outputs in self.split_outputs(outputs)
            for column, array in part.result_arrays(part_outputs).items()
        }

    def start(self, train: bridge.Dataset, labels: Callable[[], np.ndarray], parent: Target | None) -> None:
        sample = functools.cache(labels)

        def column(index: int) -> np.ndarray:
            return sample()[:, index]

        for index, part in enumerate(self.parts):
            parent_part = parent.parts[index] if parent else None
            part.start(train, functools.partial(column, index), parent_part)

    def predict_as(self, parent: Target) -> None:
        for part, parent_part in zip(self.parts, parent.parts, strict=True):
            part.predict_as(parent_part)

    def loss(self) -> Loss:
        from tensorspan.models.internal import constant_model

        def loss(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
            terms = []
            for index, (_, part, part_outputs) in enumerate(self.split_outputs(model(batch, key=key))):
                losses = part.loss()(constant_model(part_outputs), {**batch, "label": batch["label"][:, index]}, key)
                terms.append(losses * batch["_label_weights"][:, index])
            return sum(terms[1:], terms[0])

        return loss

    def mean_loss(self, scores: Scores) -> float:
        """Sum the labels' mean losses by the labels' weights, regardless of how often each label is missing."""
        labels = self.config.data.labels
        present = [name for name in labels if scores[name]["rows"]]
        return sum(labels[name].weight * self._parts[name].mean_loss(scores[name]) for name in present)

    def batch(self, stored: Arrays) -> Arrays:
        weights = np.array([label.weight for label in self.config.data.labels.values()], np.float32)
        return super().batch(stored) | {"_label_weights": weights * ~np.isnan(stored["label"])}

    def loss_labels(self, labels: np.ndarray) -> np.ndarray:
        columns = [part.loss_labels(column) for part, column in zip(self.parts, labels.T, strict=True)]
        return np.nan_to_num(np.column_stack(columns)).astype(np.float32)

    def observe_outputs(self, outputs: np.ndarray, stored: Arrays) -> Arrays:
        """Return the arrays that the labels share, and each label's own under keys such as `0.prediction`."""
        observed = label_arrays(stored)
        for index, (_, part, part_outputs) in enumerate(self.split_outputs(outputs)):
            part_observed = part.observe_outputs(part_outputs, {"label": np.nan_to_num(stored["label"][:, index])})
            observed |= {f"{index}.{key}": array for key, array in part_observed.items() if key != "label"}
        return observed

    @property
    def _no_label_arrays(self) -> Arrays:
        return super()._no_label_arrays | {"label": np.zeros((0, len(self._parts)))}

    def split_observed(self, observed: Arrays) -> dict[str, Arrays]:
        by_label = {}
        for index, name in enumerate(self._parts):
            prefix = f"{index}."
            own = {key.removeprefix(prefix): array for key, array in observed.items() if key.startswith(prefix)}
            by_label[name] = label_arrays(observed) | own | {"label": observed["label"][:, index]}
        return by_label

    def labelled(self, observed: Arrays) -> Iterator[tuple[str, Target, Arrays]]:
        for name, rows in self.split_observed(observed).items():
            yield name, self._parts[name], take_rows(rows, ~np.isnan(rows["label"]))

    def check_rows(self, observed: Arrays) -> None:
        for name, part, rows in self.labelled(observed):
            try:
                part.check_rows(rows)
            except JobError as error:
                raise JobError(f"for the label {name!r}, {error}") from None

    def curves(self, observed: Arrays) -> Curves:
        return {name: part.curves(rows) for name, part, rows in self.labelled(observed)}


def config_of(config: Config, name: str) -> Config:
    """Return the config of a job that has only the label `name`."""
    label = config.data.labels[name]
    group = config.data.group if label.task == "binary" else None
    data = dataclasses.replace(
        config.data, label=name, task=label.task, positive=label.positive, labels={}, group=group
    )
    return dataclasses.replace(config, data=data, train=dataclasses.replace(config.train, monitor=None))


def _monitors(config: Config) -> dict[str, Monitor]:
    """Return the per-label metrics that can pick the best epoch, under names such as `auc_click`."""
    monitors = {}
    for name, label in config.data.labels.items():
        target = task_named(label.task)
        for metric, best in target.monitors().items():
            if config.data.group or target.metric_table[metric].partitioning != "by_group":
                full_name = f"{metric}_{name}"
                monitors[full_name] = Monitor(full_name, best, functools.partial(_metric_of_label, name, metric))
    return monitors


def _metric_of_label(label: str, metric: str, scores: Scores) -> float:
    return float(scores[label][metric])
