"""The sections of a config: their keys, defaults and limits.

A default may change, since a run stores the value of every key. A new key also needs an entry in
`_artifacts/migrate.py`, with the value that keeps the behaviour of stored runs. The names of models, tasks, metrics and
optimizers are checked in `_assembly`, which lists them.
"""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from .._base.errors import JobError

DEFAULT_SHARE = 0.1
MAX_HORIZON = 512
MAX_HELD_OUT_EVENTS = 1 << 20
SMALL_TABLE_ROWS = 100_000  # in the training set
SMALL_TABLE_COLUMNS = 128

Natural = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Width = Annotated[int, Meta(ge=1, le=65_536)]
DeviceKind = Literal["auto", "cpu", "gpu", "tpu"]
FileFormat = Literal["csv", "json", "parquet", "orc"]


def is_small_table(rows: int, columns: int) -> bool:
    return rows <= SMALL_TABLE_ROWS and columns <= SMALL_TABLE_COLUMNS


@dataclass(frozen=True)
class Label:
    """The settings of one label column. `weight` multiplies the label's loss."""

    task: str = "binary"
    weight: Annotated[float, Meta(ge=0, le=1e9)] = 1.0
    positive: str | bool | int | float | None = None


@dataclass(frozen=True)
class Events:
    """The columns of an event log. A model sees a user's last `length` items.

    `time` may name several columns, each of which breaks the ties of those before it. `repeats` says whether a user's
    next item can be one that they have already had. If it is None, the ETL decides from the data.
    """

    user: str = ""
    item: str = ""
    time: str | tuple[str, ...] = ""
    length: Annotated[int, Meta(ge=1, le=512)] = 50
    repeats: bool | None = None

    def __post_init__(self) -> None:
        names = [self.user, self.item, *self.times]
        if not self.times or "" in names or len(set(names)) < len(names):
            raise JobError(
                '[data] events needs three columns, as in events = { user = "user_id", item = "item_id", time = "at" }.'
            )

    @property
    def times(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time

    @property
    def history(self) -> str:
        """Return the name of the feature, and of the column, that holds a user's earlier items."""
        names = (self.user, self.item)
        return next(name for name in ("history", "history_", "history__") if name not in names)


@dataclass(frozen=True)
class Data:
    """The `[data]` section: where the rows are, how to read them, and what to predict. `labels` is sorted by name."""

    path: str | None = None
    valid: str | None = None
    test: str | None = None
    label: str | None = None
    positive: str | bool | int | float | None = None
    task: str = "binary"
    labels: dict[str, Label] = field(default_factory=dict)
    events: Events | None = None
    items: str | None = None
    users: str | None = None
    weight: str | None = None
    group: str | None = None
    drop: tuple[str, ...] = ()
    keep_totals: bool = False
    format: FileFormat | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: Natural | None = None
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

    @property
    def other_sources(self) -> tuple[str | None, ...]:
        """Return the tables that a job may read besides its main one."""
        return self.valid, self.test, self.items, self.users

    @property
    def every_label(self) -> dict[str, Label]:
        """Return the labels by column, whether the config uses `label` or `labels`. There may be none."""
        return self.labels if self.label is None else {self.label: Label(self.task, positive=self.positive)}


@dataclass(frozen=True)
class Split:
    """The `[split]` section: how rows are divided into training, validation and test sets.

    `valid` and `test` are shares of the rows or, with `time`, the values at which those sets begin. With `time` alone,
    the ETL chooses those values. An empty `by` or `time` counts as None, which lets a config undo an inherited one.

    `last` applies to event logs. It is the number, or the share, of each user's last events that go to the test set. As
    many events before those go to the validation set.
    """

    valid: int | float | str | None = None
    test: int | float | str | None = None
    by: str | None = None
    time: str | None = None
    negatives: Annotated[float, Meta(ge=1e-6, le=1)] = 1.0
    last: int | float | None = None

    def __post_init__(self) -> None:
        if self.last is not None:
            limit = MAX_HELD_OUT_EVENTS if type(self.last) is int else 0.5
            if not 0 < self.last < limit:
                raise JobError(f"[split] last must be a number of events, or a share below 0.5, not {self.last!r}.")
        object.__setattr__(self, "by", self.by or None)
        object.__setattr__(self, "time", self.time or None)
        if self.time is not None:
            self._check_cut_offs()
            return
        for key in ("valid", "test"):
            if getattr(self, key) is None:
                object.__setattr__(self, key, DEFAULT_SHARE)
        valid, test = self.shares
        if not (valid > 0 and test >= 0 and valid + test < 1):
            raise self._invalid_shares()

    @property
    def shares(self) -> tuple[float, float]:
        """Return the shares of the validation rows and of the test rows."""
        if not isinstance(self.valid, int | float) or not isinstance(self.test, int | float):
            raise self._invalid_shares()
        return self.valid, self.test

    def _check_cut_offs(self) -> None:
        if self.by is not None:
            raise JobError("[split] time can't go with by. Leave one of them out.")
        if self.valid is None and self.test is not None:
            raise JobError("[split] time with test needs valid too, the value at which validation begins.")

    def _invalid_shares(self) -> JobError:
        return JobError(
            f"[split] valid = {self.valid!r} and test = {self.test!r} must be shares that leave rows for training, "
            "such as 0.1, and valid above 0. For cut-off values, name the column with time."
        )


@dataclass(frozen=True)
class Model:
    """The `[model]` section. `ARCHITECTURES` says which keys each model reads."""

    name: str = "deepfm"
    embedding_dim: Width = 16
    embedding_scale: Annotated[float, Meta(ge=0, le=1e6)] = 0.01
    max_norm: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None
    hidden: tuple[Width, ...] = (256, 128)
    dropout: Annotated[float, Meta(ge=0, le=0.99)] = 0.0
    batch_norm: bool = False
    cross_layers: Annotated[int, Meta(ge=1, le=64)] = 3
    cin: tuple[Annotated[int, Meta(ge=1, le=4096)], ...] = (32, 32)
    second_hidden: tuple[Width, ...] = (128,)
    gate_hidden: tuple[Width, ...] = (128,)
    heads: Width = 4
    blocks: Annotated[int, Meta(ge=1, le=64)] = 1
    decays: Annotated[tuple[Annotated[float, Meta(ge=0, le=1)], ...], Meta(max_length=16)] = ()
    experts: Annotated[int, Meta(ge=1, le=64)] = 4
    tower_hidden: tuple[Width, ...] = (64,)
    members: Annotated[int, Meta(ge=1, le=256)] = 8
    ignore: tuple[str, ...] = ()
    user: tuple[str, ...] = ()
    item: tuple[str, ...] = ()
    temperature: Annotated[float, Meta(ge=1e-6, le=1e6)] = 0.1
    recall_at: tuple[Positive, ...] = (10, 100)


@dataclass(frozen=True)
class Rule:
    """An optimizer's update rule. `options` holds the keys that are specific to that rule, such as Adam's `b1`."""

    name: str = "adam"
    learning_rate: Annotated[float, Meta(ge=1e-30, le=3e38)] | None = None
    weight_decay: Annotated[float, Meta(ge=0)] = 0.0
    options: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Optimizer(Rule):
    """The `[optimizer]` section. `groups` maps patterns of parameter names to the `Rule` for those parameters."""

    clip_norm: Annotated[float, Meta(ge=1e-30)] | None = None
    schedule: Literal["constant", "linear", "cosine", "exponential"] = "constant"
    anneal: bool = True
    average: bool = False
    warmup_steps: Annotated[int, Meta(ge=0, le=2**30)] = 0
    frozen: tuple[str, ...] = ()
    groups: dict[str, Rule] = field(default_factory=dict)


@dataclass(frozen=True)
class Train:
    """The `[train]` section. docs/config.md explains each key."""

    batch_size: Annotated[int, Meta(ge=1, le=1 << 24)] | None = None
    epochs: Positive = 20
    patience: Natural = 2
    monitor: str | None = None
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    lanes: Annotated[int, Meta(ge=1, le=4096)] = 8
    embedding_updates: Literal["auto", "dense", "sparse"] = "auto"
    embedding_l2: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    logit_l2: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    unknown_share: Annotated[float, Meta(ge=0, le=0.5)] = 0.01
    sampled_negatives: Annotated[int, Meta(ge=1, le=1 << 16)] | None = None
    horizon: Annotated[float, Meta(ge=1, le=MAX_HORIZON)] | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    portable: bool | Literal["auto"] = "auto"
    refit: bool = False
    relative_weights: bool = True
    plateau_factor: Annotated[float, Meta(ge=1e-9, le=1)] | None = None
    plateau_patience: Positive = 1
    checkpoint_steps: Positive | None = None
    checkpoint_seconds: Annotated[float, Meta(ge=0)] = 600.0
    keep_checkpoints: Positive = 2
    device: DeviceKind = "auto"
    shard_tables: bool | None = None
    worker_timeout: Annotated[float, Meta(ge=1, le=1e6)] = 900.0
    restarts: Natural = 3
    listen: str | None = None
    cache: str | None = None
    cache_size: Positive | None = None

    def __post_init__(self) -> None:
        if self.lanes & (self.lanes - 1):
            raise JobError(f"[train] lanes must be a power of two, not {self.lanes}.")
        if (self.batch_size or 0) % self.lanes:
            raise JobError(f"[train] batch_size = {self.batch_size} must be a multiple of lanes = {self.lanes}.")
        if self.portable is True and self.device not in ("auto", "cpu"):
            raise JobError(f'[train] portable is for CPUs, and device is "{self.device}". Leave one of them out.')
        try:
            ipaddress.ip_network(self.listen or "::1", strict=False)
        except ValueError:
            raise JobError(
                f"[train] listen = {self.listen!r} is not a network address. Write it as 10.1.0.0/16 or fd00:1::/64."
            ) from None


Section = Label | Events | Data | Split | Model | Rule | Train
SECTIONS: dict[str, type[Section]] = {
    "data": Data,
    "split": Split,
    "model": Model,
    "optimizer": Optimizer,
    "train": Train,
}
