"""What each kind of target means for the batch, the loss and the metrics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorspan import bridge, models
from tensorspan.bridge.features._encode import mix

from .._base.errors import JobError
from .._config.config import Config
from .inputs import Arrays, Inputs, named
from .link import Link

SAMPLE_ROWS = 1 << 20  # a set is stored in the order of a hash, so its first rows are a fair sample
MOST_QUERIES = 50_000
CURVE_POINTS, CALIBRATION_BINS = 200, 10

Forward = Callable[..., Any]


class Task:
    """`observe` runs the model on a batch of a dataset, and `score` takes all batches' results, joined."""

    loss: Any
    link: Link

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def batch(self, stored: Arrays) -> Arrays:
        batch = self._inputs.batch(stored) | {"label": stored["label"]}
        return batch | {"_weight": stored["weight"]} if "weight" in stored else batch

    def observe(self, forward: Forward, stored: Arrays) -> Arrays:
        return _targets(stored) | {"output": forward(self._inputs.batch(stored))}

    def score(self, seen: Arrays) -> dict[str, Any]:
        raise NotImplementedError

    def curves(self, seen: Arrays) -> dict[str, Any]:
        """Ten equally full bins of rows, by rising prediction: each one's mean prediction, and its mean label."""
        predicted, weights = self.link(seen["output"].astype(np.float64)), _weights(seen)
        bins = [x for x in np.array_split(np.argsort(predicted, kind="stable"), CALIBRATION_BINS) if weights[x].any()]
        means = [[float(np.average(y[x], weights=weights[x])) for y in (predicted, seen["label"])] for x in bins]
        return {"calibration": means}


class Binary(Task):
    loss = staticmethod(models.binary_loss)

    def __init__(self, inputs: Inputs, negatives: float) -> None:
        super().__init__(inputs)
        self.link = Link(1.0, math.log(negatives), True)

    def score(self, seen: Arrays) -> dict[str, Any]:
        labels, outputs, weights = seen["label"], seen["output"].astype(np.float64), _weights(seen)
        logits = self.link.linear(outputs)
        if not 0 < weights[labels == 1].sum() < weights.sum():
            raise JobError("all rows of one class have the weight 0 in the valid or test set. Correct the weights.")
        metrics = {
            "auc": models.auc(labels, logits, weights),
            "logloss": models.log_loss(labels, logits, weights),
            "pr_auc": models.pr_auc(labels, logits, weights),
            "predicted_over_observed": float((self.link(outputs) * weights).sum() / (labels * weights).sum()),
        }
        if "group" in seen:
            metrics["group_auc"] = models.group_auc(labels, logits, seen["group"], weights)
            if math.isnan(metrics["group_auc"]) and not math.isnan(metrics["auc"]):
                raise JobError("no group has rows of both classes in the valid or test set. Choose a coarser --group.")
        return metrics | {"rows": len(labels)}

    def curves(self, seen: Arrays) -> dict[str, Any]:
        """Also points of the ROC curve: the false and the true positive rate."""
        order = np.argsort(-seen["output"], kind="stable")
        outputs, labels, weights = seen["output"][order], seen["label"][order], _weights(seen)[order]
        ends = np.flatnonzero(np.append(outputs[1:] != outputs[:-1], True))
        rates = np.stack([np.append(0, np.cumsum(weights * (labels == side))[ends]) for side in (0, 1)], axis=1)
        rates /= rates[-1]
        evenly = np.searchsorted(rates.sum(axis=1), np.linspace(0, 2, CURVE_POINTS)).clip(max=len(rates) - 1)
        return super().curves(seen) | {"roc": rates[np.unique(evenly)].round(5).tolist()}


class Regression(Task):
    loss = staticmethod(models.squared_loss)

    def __init__(self, inputs: Inputs, train: bridge.Dataset, earlier: Link | None) -> None:
        super().__init__(inputs)
        labels = _sampled(train, lambda stored: stored["label"])
        self.link = earlier or Link(float(labels.std()) or 1.0, float(labels.mean()), False)

    def batch(self, stored: Arrays) -> Arrays:
        standardized = (stored["label"] - self.link.shift) / self.link.scale
        return super().batch(stored) | {"label": standardized.astype(np.float32)}

    def score(self, seen: Arrays) -> dict[str, Any]:
        labels, mean = seen["label"], functools.partial(np.average, weights=_weights(seen))
        errors, variance = self.link(seen["output"].astype(np.float64)) - labels, mean((labels - mean(labels)) ** 2)
        return {
            "rmse": math.sqrt(mean(errors**2)),
            "mae": float(mean(np.abs(errors))),
            "r2": float(1 - mean(errors**2) / variance) if variance else 0.0,
            "rows": len(labels),
        }


class Retrieval(Task):
    loss = staticmethod(models.in_batch_loss)
    link = Link(1.0, 0.0, False)

    def __init__(self, inputs: Inputs, train: bridge.Dataset, config: Config) -> None:
        super().__init__(inputs)
        self._places = inputs.places(named(inputs.features, config.model.item, "item"))
        self._ks = config.model.recall_at
        keys = _sampled(train, lambda stored: self._item_keys(inputs.batch(stored)))
        self._keys, counts = np.unique(keys, return_counts=True)
        self._shares, self._rare = (counts / len(keys)).astype(np.float32), np.float32(0.5 / len(keys))

    def batch(self, stored: Arrays) -> Arrays:
        batch = super().batch(stored)
        keys = self._item_keys(batch)
        found = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        shares = np.where(self._keys[found] == keys, self._shares[found], self._rare)
        return batch | {"_item": keys.astype(np.uint32), "_item_share": shares}

    def observe(self, forward: Forward, stored: Arrays) -> Arrays:
        batch = self._inputs.batch(stored)
        users, items = forward(batch, _towers)
        return _targets(stored) | {"users": users, "items": items, "keys": self._item_keys(batch)}

    def score(self, seen: Arrays) -> dict[str, Any]:
        _, first, wanted = np.unique(seen["keys"], return_index=True, return_inverse=True)
        weights = _weights(seen)
        queries = np.flatnonzero((seen["label"] == 1) & (weights > 0))[:MOST_QUERIES]
        users, items = seen["users"][queries], seen["items"][first]
        recalls = models.recall_at(self._ks, users, items, wanted[queries], weights[queries])
        metrics = {f"recall@{k}": recall for k, recall in zip(self._ks, recalls, strict=True)}
        return metrics | {"candidates": len(first), "rows": len(queries)}

    def curves(self, seen: Arrays) -> dict[str, Any]:
        return {}

    def _item_keys(self, batch: Arrays) -> np.ndarray:
        """uint64 `(n,)`, equal for rows that the item tower can't tell apart."""
        (fields, numbers), plain = self._places, batch["ids"].shape[1]
        parts = [batch["ids"][:, [i for i in fields if i < plain]], batch["numbers"][:, numbers]]
        names = (f"{kind}{index - plain}" for index in fields if index >= plain for kind in ("bag", "weights"))
        keys = np.zeros(len(batch["ids"]), np.uint64)
        for part in (*parts, *(batch[name] for name in names if name in batch)):
            for column in part.T:
                keys = mix(keys + np.ascontiguousarray(column).view(np.uint32) + np.uint64(1))
        return keys


def task_for(config: Config, inputs: Inputs, train: bridge.Dataset, earlier: Link | None) -> Task:
    if config.task == "retrieval":
        return Retrieval(inputs, train, config)
    return Regression(inputs, train, earlier) if config.task == "regression" else Binary(inputs, config.split.negatives)


def _sampled(train: bridge.Dataset, function: Callable[[Arrays], np.ndarray]) -> np.ndarray:
    rows, together = min(len(train), SAMPLE_ROWS), 1 << 14
    return np.concatenate([function(train[start : min(start + together, rows)]) for start in range(0, rows, together)])


def _targets(stored: Mapping[str, np.ndarray]) -> Arrays:
    return {key: stored[key] for key in ("label", "weight", "group") if key in stored}


def _weights(seen: Arrays) -> np.ndarray:
    if "weight" in seen and not seen["weight"].any():
        raise JobError("all rows of the valid or test set have the weight 0. Correct the weights.")
    return seen["weight"].astype(np.float64) if "weight" in seen else np.ones(len(seen["label"]))


def _towers(model: Any, batch: Any) -> Any:
    return model.towers(batch)
