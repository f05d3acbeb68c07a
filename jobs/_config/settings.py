"""The sections of a config: their keys, defaults and limits."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from .._base.errors import JobError


def _within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Data:
    path: str | None = None
    valid: str | None = None
    test: str | None = None
    label: str | None = None
    positive: str | bool | int | float | None = None
    task: Literal["binary", "regression"] = "binary"
    weight: str | None = None
    group: str | None = None
    drop: tuple[str, ...] = ()
    format: Literal["csv", "json", "parquet", "orc"] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = _within(None, 0)
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise JobError(f"the delimiter must be one character, or 'tab', not {self.delimiter!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise JobError(f"there is no encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from None


@dataclass(frozen=True)
class Split:
    """`valid` and `test` are shares of the rows or, with `time`, the values at which those sets begin."""

    valid: int | float | str | None = None
    test: int | float | str | None = None
    by: str | None = None
    time: str | None = None
    negatives: float = _within(1.0, 1e-6, 1)

    def __post_init__(self) -> None:
        if self.time is None:
            valid, test = self.shares
            if isinstance(valid, str) or isinstance(test, str) or not (valid > 0 and test >= 0 and valid + test < 1):
                raise JobError(
                    f"[split] valid = {valid!r} and test = {test!r} must be shares that leave rows for training, "
                    "such as 0.1, and valid above 0. For cut-off values, name the column with time."
                )
        elif self.by is not None or self.valid is None:
            raise JobError("[split] time needs valid, the value at which validation begins, and can't go with by.")

    @property
    def shares(self) -> tuple[Any, Any]:
        return 0.1 if self.valid is None else self.valid, 0.1 if self.test is None else self.test


DEEP = ("hidden", "dropout", "batch_norm")
EMBEDDED = ("embedding_dim", "embedding_scale", "max_norm")
# The keys of [model] that each model reads.
MODELS = {
    "lr": (),
    "fm": EMBEDDED,
    "wide_deep": (*EMBEDDED, *DEEP),
    "deepfm": (*EMBEDDED, *DEEP),
    "dcnv2": (*EMBEDDED, *DEEP, "cross_layers"),
    "xdeepfm": (*EMBEDDED, *DEEP, "cin"),
    "finalmlp": (*EMBEDDED, *DEEP, "second_hidden", "gate_hidden", "heads", "user", "item"),
    "din": (*EMBEDDED, *DEEP),
    "two_tower": (*EMBEDDED, *DEEP, "item", "temperature", "recall_at"),
}


@dataclass(frozen=True)
class Model:
    name: Literal["lr", "fm", "wide_deep", "deepfm", "dcnv2", "xdeepfm", "finalmlp", "din", "two_tower"] = "deepfm"
    embedding_dim: int = _within(16, 1, 65_536)
    embedding_scale: float = _within(0.01, 0, 1e6)
    max_norm: float | None = _within(None, 1e-9, 1e9)
    hidden: tuple[int, ...] = _within((256, 128), 1, 65_536)
    dropout: float = _within(0.0, 0, 0.99)
    batch_norm: bool = False
    cross_layers: int = _within(3, 1, 64)
    cin: tuple[int, ...] = _within((32, 32), 1, 4096)
    second_hidden: tuple[int, ...] = _within((128,), 1, 65_536)
    gate_hidden: tuple[int, ...] = _within((128,), 1, 65_536)
    heads: int = _within(4, 1, 65_536)
    user: tuple[str, ...] = ()
    item: tuple[str, ...] = ()
    temperature: float = _within(0.1, 1e-6, 1e6)
    recall_at: tuple[int, ...] = _within((10, 100), 1)

    @property
    def ignored(self) -> list[str]:
        """The keys that were set, and that this model has no use for."""
        return [
            key for key, value in vars(Model(self.name)).items() if value != vars(self)[key] and not self.reads(key)
        ]

    def reads(self, key: str) -> bool:
        return key in MODELS[self.name]


RATES = {"sgd": 0.1, "momentum": 0.01, "adagrad": 0.05, "adagrad_da": 0.5, "adadelta": 1.0, "adamax": 2e-3, "ftrl": 0.5}
RULE_OPTIONS = (
    *("momentum", "nesterov", "initial_accumulator_value", "eps", "eps_root", "rho", "b1", "b2", "decay"),
    *("initial_scale", "eps_in_sqrt", "centered", "bias_correction"),
    *("l1", "l2", "l2_shrinkage", "beta", "learning_rate_power"),
)


@dataclass(frozen=True)
class Rule:
    """`options` has those of the keys that are the rule's own, such as `b1`."""

    name: Literal[
        "sgd", "momentum", "adagrad", "adagrad_da", "adadelta", "adam", "adamax", "nadam", "rmsprop", "ftrl"
    ] = "adam"
    learning_rate: float | None = _within(None, 1e-30, 3e38)
    weight_decay: float = _within(0.0, 0)
    options: dict = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.learning_rate or RATES.get(self.name, 1e-3)


@dataclass(frozen=True)
class Optimizer(Rule):
    """`groups` maps patterns of parameter names to a `Rule` each."""

    clip_norm: float | None = _within(None, 1e-30)
    schedule: Literal["constant", "linear", "cosine", "exponential"] = "constant"
    warmup_steps: int = _within(0, 0, 2**30)
    frozen: tuple[str, ...] = ()
    groups: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Train:
    batch_size: int | None = _within(None, 1, 1 << 24)
    epochs: int = _within(20, 1)
    patience: int = _within(2, 0)
    monitor: Literal["logloss", "auc", "group_auc", "rmse", "mae", "recall"] | None = None
    seed: int = _within(0, 0, 2**32 - 1)
    lanes: int = _within(8, 1, 4096)
    embedding_updates: Literal["auto", "dense", "sparse"] = "auto"
    embedding_l2: float = _within(0.0, 0, 1e9)
    precision: Literal["float32", "bfloat16"] = "float32"
    plateau_factor: float | None = _within(None, 1e-9, 1)
    plateau_patience: int = _within(1, 1)
    checkpoint_steps: int | None = _within(None, 1)
    checkpoint_seconds: float = _within(600.0, 0)
    keep_checkpoints: int = _within(2, 1)
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    shard_tables: bool | None = None
    worker_timeout: float = _within(900.0, 1, 1e6)
    restarts: int = _within(3, 0)

    def __post_init__(self) -> None:
        if self.lanes & (self.lanes - 1):
            raise JobError(f"[train] lanes must be a power of two, not {self.lanes}.")
        if (self.batch_size or 0) % self.lanes:
            raise JobError(f"[train] batch_size = {self.batch_size} must be a multiple of lanes = {self.lanes}.")


# Where and how safely a job runs. These keys may change when it is resumed.
INCIDENTAL = {
    "data": ("path", "valid", "test"),
    "train": (
        *("checkpoint_steps", "checkpoint_seconds", "keep_checkpoints"),
        *("device", "shard_tables", "worker_timeout", "restarts"),
    ),
}
