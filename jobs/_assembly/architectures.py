"""The models that a config can name. This module imports no JAX, so `prepare` can check a config without it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensorspan.bridge._base.errors import suggestion

from .._base.errors import JobError
from .._config.settings import Model

EMBEDDED = ("embedding_dim", "embedding_scale", "max_norm")
DEEP = (*EMBEDDED, "hidden", "dropout", "batch_norm")
# These keys are not passed to a model's constructor: the embedding keys go into its `FieldSpec`, the target reads
# `recall_at`, and `ignore` becomes the inputs that are left.
NOT_FOR_THE_CLASS = (*EMBEDDED, "recall_at", "ignore")
# These change no weight's shape, so a warm start may change them.
SHAPE_NEUTRAL_KEYS = ("dropout", "temperature", "recall_at")


@dataclass(frozen=True)
class Architecture:
    """A model's class, `class_name` in `models/_architectures/<name>.py`, and the keys of [model] that it reads."""

    class_name: str
    keys: tuple[str, ...] = ()
    target: str | None = None  # the only target that the model supports, if it has just one
    needs_history: bool = False
    takes_tasks: bool = False  # whether the constructor takes `tasks`, the number of outputs of each label
    has_members: bool = False  # whether the model is an ensemble, each of whose members has a loss of its own


ARCHITECTURES = {
    "lr": Architecture("LR"),
    "fm": Architecture("FM", EMBEDDED),
    "wide_deep": Architecture("WideDeep", DEEP),
    "deepfm": Architecture("DeepFM", DEEP),
    "dcnv2": Architecture("DCNv2", (*DEEP, "cross_layers")),
    "xdeepfm": Architecture("XDeepFM", (*DEEP, "cin")),
    "finalmlp": Architecture("FinalMLP", (*DEEP, "second_hidden", "gate_hidden", "heads", "user", "item")),
    "mmoe": Architecture("MMoE", (*DEEP, "experts", "tower_hidden"), takes_tasks=True),
    "tabm": Architecture("TabM", (*EMBEDDED, "hidden", "dropout", "members", "ignore"), has_members=True),
    "din": Architecture("DIN", DEEP, needs_history=True),
    "two_tower": Architecture("TwoTower", (*DEEP, "item", "temperature", "recall_at"), target="retrieval"),
    "sasrec": Architecture(
        "SASRec", (*EMBEDDED, "dropout", "blocks", "heads", "decays", "recall_at"), target="retrieval"
    ),
}


def architecture_of(model: Model) -> Architecture:
    if model.name not in ARCHITECTURES:
        raise JobError(f"[model] name can't be {model.name!r}. {suggestion(model.name, ARCHITECTURES)}")
    return ARCHITECTURES[model.name]


def uses_setting(model: Model, key: str) -> bool:
    return key in architecture_of(model).keys


def ignored_keys(model: Model) -> list[str]:
    """Return the keys of [model] that differ from their defaults, but that this model doesn't use."""
    defaults = dataclasses.asdict(Model(model.name))
    return [key for key, default in defaults.items() if getattr(model, key) != default and not uses_setting(model, key)]
