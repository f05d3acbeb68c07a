"""The models that a config can name. This needs no JAX, so that `prepare` can check a config without it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensorspan.bridge._base.errors import suggestion

from .._base.errors import JobError
from .._config.settings import Model

EMBEDDED = ("embedding_dim", "embedding_scale", "max_norm")
DEEP = (*EMBEDDED, "hidden", "dropout", "batch_norm")
NOT_FOR_THE_CLASS = (*EMBEDDED, "recall_at")  # the first go into its `FieldSpec`, and the last is the target's
SHAPE_NEUTRAL_KEYS = ("dropout", "temperature", "recall_at")  # a warm start may change these


@dataclass(frozen=True)
class Architecture:
    """The class `class_name` of `models/_architectures/<name>.py`, and the keys of [model] that it reads."""

    class_name: str
    keys: tuple[str, ...] = ()
    target: str | None = None  # if it serves only that one
    needs_history: bool = False
    takes_tasks: bool = False  # how many of the outputs each label has


ARCHITECTURES = {
    "lr": Architecture("LR"),
    "fm": Architecture("FM", EMBEDDED),
    "wide_deep": Architecture("WideDeep", DEEP),
    "deepfm": Architecture("DeepFM", DEEP),
    "dcnv2": Architecture("DCNv2", (*DEEP, "cross_layers")),
    "xdeepfm": Architecture("XDeepFM", (*DEEP, "cin")),
    "finalmlp": Architecture("FinalMLP", (*DEEP, "second_hidden", "gate_hidden", "heads", "user", "item")),
    "mmoe": Architecture("MMoE", (*DEEP, "experts", "tower_hidden"), takes_tasks=True),
    "din": Architecture("DIN", DEEP, needs_history=True),
    "two_tower": Architecture("TwoTower", (*DEEP, "item", "temperature", "recall_at"), target="retrieval"),
    "sasrec": Architecture("SASRec", (*EMBEDDED, "dropout", "blocks", "heads", "recall_at"), target="retrieval"),
}


def architecture_of(model: Model) -> Architecture:
    if model.name not in ARCHITECTURES:
        raise JobError(f"[model] name can't be {model.name!r}. {suggestion(model.name, ARCHITECTURES)}")
    return ARCHITECTURES[model.name]


def uses_setting(model: Model, key: str) -> bool:
    return key in architecture_of(model).keys


def ignored_keys(model: Model) -> list[str]:
    """Those that were set, and that this model has no use for."""
    defaults = dataclasses.asdict(Model(model.name))
    return [key for key, default in defaults.items() if getattr(model, key) != default and not uses_setting(model, key)]
