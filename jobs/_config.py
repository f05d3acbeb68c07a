"""A job's settings: TOML or a dict, checked before anything runs."""

from __future__ import annotations

import codecs
import dataclasses
import datetime
import math
import os
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tensorspan.bridge._errors import suggestion
from tensorspan.bridge.features._kinds import Feature, from_dict, to_dict

from ._errors import JobError

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | None


def _within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Data:
    path: str | None = None
    valid: str | None = None
    test: str | None = None
    label: str | None = None
    positive: str | bool | int | float | None = None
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


@dataclass(frozen=True)
class Model:
    name: Literal["deepfm"] = "deepfm"
    embedding_dim: int = _within(16, 1, 65_536)
    hidden: tuple[int, ...] = _within((256, 128), 1, 65_536)
    dropout: float = _within(0.0, 0, 0.99)


RATES = {
    "sgd": 0.1,
    "momentum": 0.01,
    "adagrad": 0.05,
    "adagrad_da": 0.5,
    "adadelta": 1.0,
    "adamax": 2e-3,
    "ftrl": 0.5,
}
RULE_OPTIONS = [
    "momentum",
    "nesterov",
    "initial_accumulator_value",
    "eps",
    "eps_root",
    "rho",
    "b1",
    "b2",
    "decay",
    "initial_scale",
    "eps_in_sqrt",
    "centered",
    "bias_correction",
    "l1",
    "l2",
    "l2_shrinkage",
    "beta",
    "learning_rate_power",
]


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

    def __post_init__(self) -> None:
        rules = {}
        for pattern, entries in self.groups.items():
            if not isinstance(entries, Mapping):
                raise JobError(f'[optimizer.groups] {pattern} must be a table, such as {{ name = "ftrl" }}.')
            rules[pattern] = build(Rule, entries, f'optimizer.groups."{pattern}"')
        object.__setattr__(self, "groups", rules)


@dataclass(frozen=True)
class Train:
    batch_size: int | None = _within(None, 1, 1 << 24)
    epochs: int = _within(20, 1)
    patience: int = _within(2, 0)
    monitor: Literal["logloss", "auc"] = "logloss"
    seed: int = _within(0, 0, 2**32 - 1)
    lanes: int = _within(8, 1, 4096)
    embedding_updates: Literal["auto", "dense", "sparse"] = "auto"
    plateau_factor: float | None = _within(None, 1e-9, 1)
    plateau_patience: int = _within(1, 1)
    checkpoint_steps: int | None = _within(None, 1)
    checkpoint_seconds: float = _within(600.0, 0)
    keep_checkpoints: int = _within(2, 1)

    def __post_init__(self) -> None:
        if self.lanes & (self.lanes - 1):
            raise JobError(f"[train] lanes must be a power of two, not {self.lanes}.")
        if (self.batch_size or 0) % self.lanes:
            raise JobError(f"[train] batch_size = {self.batch_size} must be a multiple of lanes = {self.lanes}.")


@dataclass(frozen=True)
class Config:
    """`given` has what the user wrote, as plain JSON values."""

    given: dict[str, dict[str, Any]]
    data: Data
    split: Split
    features: dict[str, Feature]
    model: Model
    optimizer: Optimizer
    train: Train


SECTIONS = {"data": Data, "split": Split, "model": Model, "optimizer": Optimizer, "train": Train}


def read_config(*layers: ConfigLike) -> Config:
    """Later layers override earlier ones, key by key."""
    given: dict[str, dict[str, Any]] = {}
    for layer in layers:
        for section, entries in (layer if isinstance(layer, Mapping) else _read_toml(layer) if layer else {}).items():
            if section not in (*SECTIONS, "features"):
                hint = _home_of(section) or suggestion(section, [*SECTIONS, "features"])
                raise JobError(f"the config has no section [{section}]. {hint}")
            if not isinstance(entries, Mapping):
                raise JobError(f"in the config, {section} must be a section, [{section}], not {entries!r}.")
            given.setdefault(section, {}).update(entries)
    features = {name: from_dict(name, entry) for name, entry in given.pop("features", {}).items()}
    given = _plain(given) | {"features": _plain({name: to_dict(feature) for name, feature in features.items()})}
    sections = {name: build(kind, given.get(name, {}), name) for name, kind in SECTIONS.items()}
    return Config(given, features=features, **sections)


def build(kind: Any, entries: Mapping[str, Any], section: str) -> Any:
    hints, fields = typing.get_type_hints(kind), {f.name: f for f in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    own = RULE_OPTIONS if fields.pop("options", None) else []
    for key, value in entries.items():
        if key in own:  # the optimizer checks these itself
            values.setdefault("options", {})[key] = value
            continue
        if key not in fields:
            raise JobError(f"[{section}] has no key {key!r}. {_home_of(key) or suggestion(key, [*fields, *own])}")
        if not _matches(value, hints[key]):
            raise JobError(f"[{section}] {key} can't be {value!r}. {_expected(value, hints[key])}")
        low, high = fields[key].metadata.get("range", (None, None))
        numbers = value if isinstance(value, list) else [value]
        if low is not None and value is not None and not all(low <= number <= high for number in numbers):
            bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise JobError(f"[{section}] {key} must be {bounds}, not {value!r}.")
        values[key] = tuple(value) if isinstance(value, list) else value
    return kind(**values)


def decisive(sections: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide the weights, as JSON values under names for messages. Paths are not among them."""
    found = {}
    for section in SECTIONS.keys() & sections.keys():
        for key, value in dataclasses.asdict(sections[section]).items():
            if "checkpoint" not in key and (section != "data" or key not in ("path", "valid", "test")):
                found[f"[{section}] {key}"] = sorted(value) if key == "drop" else value
    if "optimizer" in sections:
        found["[optimizer] learning_rate"] = sections["optimizer"].rate
        found["the order of [optimizer.groups]"] = list(sections["optimizer"].groups)
    found |= {f"[features] {name}": to_dict(feature) for name, feature in sections.get("features", {}).items()}
    return dict(_plain(found))


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        data = Path(path).read_bytes()
        return tomllib.loads(data.decode("utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"))
    except OSError as error:
        raise JobError(f"can't read the config {path}: {error.strerror}.") from None
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise JobError(f"the config {path} is not valid TOML in UTF-8: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date):
        return value.isoformat()
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value


def _home_of(key: str) -> str | None:
    homes = [f"[{name}]" for name, kind in SECTIONS.items() if key in {f.name for f in dataclasses.fields(kind)}]
    return f"That key belongs under {' or '.join(homes)}." if homes else None


def _matches(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_matches(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, list) and all(_matches(item, arguments[0]) for item in value)
    return type(value) is hint or (hint is float and type(value) is int)


def _expected(value: Any, hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _expected(value, arguments[0])
    if origin is Literal:
        return suggestion(str(value), arguments)
    names = {
        str: "text in quotes",
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        dict: "a table",
    }
    return f"Give a list, each item {names[arguments[0]]}." if origin is tuple else f"Give {names[hint]}."
