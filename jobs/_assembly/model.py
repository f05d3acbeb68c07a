"""The model that a config and its features describe."""

from __future__ import annotations

from typing import Any

import jax

from tensorspan import models

from .._config.config import Config
from .._config.settings import EMBEDDED, MODELS
from .inputs import Inputs, check_suited, named

CLASSES: dict[str, Any] = {
    "lr": models.LR,
    "fm": models.FM,
    "wide_deep": models.WideDeep,
    "deepfm": models.DeepFM,
    "dcnv2": models.DCNv2,
    "xdeepfm": models.XDeepFM,
    "finalmlp": models.FinalMLP,
    "din": models.DIN,
    "two_tower": models.TwoTower,
}


def build_model(config: Config, inputs: Inputs) -> Any:
    settings = config.model
    check_suited(settings, inputs.features)
    options = {key: getattr(settings, key) for key in MODELS[settings.name] if key not in (*EMBEDDED, "recall_at")}
    for key in options.keys() & {"user", "item"}:
        options[key] = models.Side(*inputs.places(named(inputs.features, options[key], key)))
    spec = models.FieldSpec(
        inputs.rows,
        len(inputs.fields),
        inputs.width,
        bags=_bags(config, inputs),
        dim=settings.embedding_dim,
        scale=settings.embedding_scale,
        max_norm=settings.max_norm,
    )
    return CLASSES[settings.name](spec, key=jax.random.key(config.train.seed), **options)


def _bags(config: Config, inputs: Inputs) -> list[models.Bag]:
    combiners = {name: feature.combiner for name, feature in inputs.bags.items()}
    if config.model.name == "din" and "attention" not in combiners.values():
        combiners |= dict.fromkeys(inputs.histories, "attention")
    return [
        models.Bag(
            f"bag{index}",
            combiner,
            weights=f"weights{index}" if inputs.bags[name].weights else None,
            table=inputs.table_of(name),
            candidate=inputs.places([inputs.candidate_of(name)])[0][0] if combiner == "attention" else None,
        )
        for index, (name, combiner) in enumerate(combiners.items())
    ]
