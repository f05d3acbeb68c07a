"""The model that a config and its features describe."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from tensorspan import models

from ._config import Config
from ._inputs import Inputs


def build_model(config: Config, inputs: Inputs) -> Any:
    bags = [
        models.Bag(
            f"bag{index}",
            feature.combiner,
            f"weights{index}" if feature.weights else None,
            inputs.table_of(name),
        )
        for index, (name, feature) in enumerate(inputs.bags.items())
    ]
    return models.DeepFM(
        inputs.rows,
        len(inputs.fields),
        inputs.width,
        key=jax.random.key(config.train.seed),
        bags=bags,
        embedding_dim=config.model.embedding_dim,
        hidden=config.model.hidden,
        dropout=config.model.dropout,
    )


def corrected(logits: Any, config: Config) -> np.ndarray:
    """Training on a share of the negatives multiplies the odds by its inverse. This undoes that."""
    return np.asarray(logits, np.float64) + math.log(config.split.negatives)


def probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.exp(-np.logaddexp(0, -logits))


def score(labels: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
    return {
        "auc": models.auc(labels, logits),
        "logloss": models.log_loss(labels, logits),
        "pr_auc": models.pr_auc(labels, logits),
        "predicted_over_observed": float(probabilities(logits).sum() / np.count_nonzero(labels)),
        "rows": len(labels),
    }
