"""The targets by name."""

from __future__ import annotations

from tensorspan.bridge._base.errors import suggestion

from ..._base.errors import JobError
from ..._config.config import Config
from ..architectures import architecture_of
from . import binary, regression, retrieval
from .target import Target

TARGETS: dict[str, type[Target]] = {
    "binary": binary.Binary,
    "regression": regression.Regression,
    "retrieval": retrieval.Retrieval,
}


def tasks() -> list[str]:
    """What `[data] task` can be. The other targets follow from the model."""
    return [name for name, target in TARGETS.items() if target.needs_label]


def target_of(config: Config) -> type[Target]:
    if config.data.task not in tasks():
        raise JobError(f"[data] task can't be {config.data.task!r}. {suggestion(config.data.task, tasks())}")
    return TARGETS[architecture_of(config.model).target or config.data.task]
