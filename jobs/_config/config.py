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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.features._kinds import Feature, from_dict, to_dict

from .._base.errors import JobError
from .settings import INCIDENTAL, RULE_OPTIONS, Data, Model, Optimizer, Rule, Split, Train

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | None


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

    @property
    def task(self) -> str:
        return "retrieval" if self.model.name == "two_tower" else self.data.task

    @property
    def monitor(self) -> str:
        """The validation metric that picks the best epoch."""
        monitor = self.train.monitor or MONITORS[self.task][0]
        return f"recall@{self.model.recall_at[0]}" if monitor == "recall" else monitor

    def check(self) -> None:
        """Refuse keys that don't go together. A part of a config needn't pass this."""
        data, monitor = self.data, self.train.monitor
        if data.label is None and self.task != "retrieval":
            raise JobError("no label was given. Name its column with --label, or set label under [data] in the config.")
        if monitor not in (None, *MONITORS[self.task]):
            raise JobError(
                f"[train] monitor = {monitor!r} is no {self.task} metric. Use {' or '.join(MONITORS[self.task])}."
            )
        if monitor == "group_auc" and not data.group:
            raise JobError("[train] monitor = 'group_auc' needs groups. Name their column with --group.")
        if self.task != "binary":
            unused = {"[data] group": data.group, "[split] negatives": self.split.negatives < 1}
            unused["[data] positive"] = data.task == "regression" and data.positive is not None
            unused["[data] task"] = self.task == "retrieval" and data.task == "regression"
            for key in filter(unused.get, unused):
                raise JobError(f"{key} can't apply to {self.task}. Leave it out.")
        if self.task == "retrieval" and not (self.model.item and self.model.recall_at):
            raise JobError('two_tower needs an item\'s columns, as [model] item = ["item_id"], and a k in recall_at.')
        model = self.model
        if model.reads("heads") and any(w % model.heads for w in (*model.hidden[-1:], *model.second_hidden[-1:])):
            raise JobError(f"[model] heads = {model.heads} must divide the last widths of hidden and second_hidden.")
        if "" in (data.label, data.weight, data.group):
            raise JobError("the label, the weight or the group has an empty name. Name its column.")
        if data.label is not None and data.label in (data.weight, data.group):
            raise JobError(f"the label {data.label!r} can't be the weight or the group too. Change one.")


MONITORS = {"binary": ("logloss", "auc", "group_auc"), "regression": ("rmse", "mae"), "retrieval": ("recall",)}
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
    own = RULE_OPTIONS if fields.pop("options", None) else ()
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
    if "groups" in values:
        values["groups"] = {pattern: _rule(pattern, rule) for pattern, rule in values["groups"].items()}
    return kind(**values)


def _rule(pattern: str, entries: Any) -> Rule:
    if not isinstance(entries, Mapping):
        raise JobError(f'[optimizer.groups] {pattern} must be a table, such as {{ name = "ftrl" }}.')
    return build(Rule, entries, f'optimizer.groups."{pattern}"')


def decisive(sections: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide the weights, as JSON values under names for messages. Paths are not among them."""
    found = {}
    for section in SECTIONS.keys() & sections.keys():
        for key, value in dataclasses.asdict(sections[section]).items():
            if key not in INCIDENTAL.get(section, ()):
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
    names = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false", dict: "a table"}
    return f"Give a list, each item {names[arguments[0]]}." if origin is tuple else f"Give {names[hint]}."
