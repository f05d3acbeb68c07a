"""Read a job's settings from TOML files or dicts, and fill in the defaults."""

from __future__ import annotations

import dataclasses
import datetime
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorspan.bridge._base.encoding import decoded
from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.internal import Definition, Feature, from_definition, to_definition

from .._base.errors import JobError
from .sections import keys_of, read_section, section_hint
from .settings import SECTIONS, Data, Events, Model, Optimizer, Section, Split, Train

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | None
ConfigTables = dict[str, dict[str, Any]]  # JSON values, by section and key

NAMED_TABLES = ("labels", "groups")  # The keys of these tables are names that the user chooses.
ADAM_ON_EVENTS = {"learning_rate": 0.006, "weight_decay": 0.3, "anneal": False, "average": True}
SASREC_ON_EVENTS = {"heads": 1, "dropout": 0.4, "decays": [0.3, 0.7, 0.9, 1.0]}


@dataclass(frozen=True)
class Config:
    """A job's settings. `given` holds only what the user wrote, and the typed sections include the defaults."""

    given: ConfigTables
    data: Data
    split: Split
    features: dict[str, Feature]
    model: Model
    optimizer: Optimizer
    train: Train

    @property
    def tables(self) -> ConfigTables:
        """Return the value of every key outside `[features]` as JSON, which is the form that a run stores."""
        return {title: table_of(getattr(self, title)) for title in SECTIONS}

    def with_defaults(self, tables: ConfigTables) -> Config:
        """Return the config that takes from `tables` each value that the user didn't write."""
        return read_config(without_nones(self.given), defaults=tables)


def read_config(*layers: ConfigLike, defaults: ConfigTables | None = None) -> Config:
    """Merge the layers into one checked config. Later layers override earlier ones, key by key.

    `defaults` are the tables of a stored config, which take the place of the current defaults.
    """
    merged = merged_layers(*layers)
    features = {name: from_definition(name, entry) for name, entry in merged.pop("features", {}).items()}
    given: ConfigTables = as_json(merged)
    given["features"] = definitions_of(features)
    defaults = defaults or {}
    tables = {title: _merge_over_defaults(defaults.get(title, {}), given.get(title, {})) for title in SECTIONS}
    data = read_section(Data, tables["data"], "data")
    if data.events:
        for title, event_defaults in _event_defaults(data.events, tables).items():
            tables[title] = event_defaults | tables[title]
    return Config(
        given=given,
        data=data,
        split=read_section(Split, tables["split"], "split"),
        features=features,
        model=read_section(Model, tables["model"], "model"),
        optimizer=read_section(Optimizer, tables["optimizer"], "optimizer"),
        train=read_section(Train, tables["train"], "train"),
    )


def _event_defaults(events: Events, tables: ConfigTables) -> ConfigTables:
    """Return the defaults that differ for a job on an event log."""
    model = tables["model"].get("name", "sasrec")
    model_defaults = SASREC_ON_EVENTS if model == "sasrec" else {"item": [events.item], "hidden": []}
    is_adam = tables["optimizer"].get("name", "adam") == "adam"
    return {
        "split": {"last": 1},
        "model": {"name": model, "embedding_dim": 64, "recall_at": [10], **model_defaults},
        "optimizer": ADAM_ON_EVENTS if is_adam else {},
        "train": {"epochs": 200, "patience": 3, "refit": True},
    }


def _merge_over_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Override `defaults` with the values in `given`, and do the same in nested tables."""
    is_optimizer = "learning_rate" in defaults
    if is_optimizer and given.get("name") not in (None, defaults.get("name", Optimizer.name)):
        # The user chose another optimizer, so drop the learning rate and the options that suited the former one.
        kept_keys = set(keys_of(Optimizer)) - {"learning_rate"}
        defaults = {key: value for key, value in defaults.items() if key in kept_keys}
    table = dict(defaults)
    for key, value in given.items():
        default = defaults.get(key)
        if not isinstance(value, Mapping) or not isinstance(default, Mapping):
            table[key] = value
        elif key in NAMED_TABLES and all(isinstance(entry, Mapping) for entry in value.values()):
            table[key] = {name: _merge_over_defaults(default.get(name, {}), entry) for name, entry in value.items()}
        else:
            table[key] = _merge_over_defaults(default, value)
    return table


def table_of(section: Section) -> dict[str, Any]:
    """Return a section as JSON values, with an optimizer's `options` flattened into its table, as users write them."""

    def flattened(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(entries)
        options = table.pop("options", {})
        return table | options

    return dict(as_json(dataclasses.asdict(section, dict_factory=flattened)))


def without_nones(table: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the None values from nested tables, since TOML can't hold them."""
    kept = {key: value for key, value in table.items() if value is not None}
    return {key: without_nones(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def definitions_of(features: Mapping[str, Feature]) -> dict[str, Definition]:
    return {name: as_json(to_definition(feature)) for name, feature in features.items()}


def as_json(value: Any) -> Any:
    """Convert a value to JSON types: dates and paths to text, sets to sorted lists, NumPy scalars to Python's."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return as_json(sorted(value, key=repr))
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value


def merged_layers(*layers: ConfigLike) -> ConfigTables:
    """Merge the layers' tables without checking their values. Later layers override earlier ones."""
    titles = [*SECTIONS, "features"]
    merged: ConfigTables = {}
    for layer in filter(None, layers):
        tables = layer if isinstance(layer, Mapping) else _read_toml(layer)
        for title, entries in tables.items():
            if title not in titles:
                advice = section_hint(title) or suggestion(title, titles)
                raise JobError(f"the config has no section [{title}]. {advice}")
            if not isinstance(entries, Mapping):
                raise JobError(f"in the config, {title} must be a section, [{title}], not {entries!r}.")
            table = merged.setdefault(title, {})
            old_events, new_events = table.get("events"), entries.get("events")
            table.update(entries)
            # `events` is merged key by key, so that the flag --events keeps a file's `length`.
            if title == "data" and isinstance(old_events, Mapping) and isinstance(new_events, Mapping):
                table["events"] = {**old_events, **new_events}
    return merged


def _read_toml(path: str | os.PathLike[str]) -> ConfigTables:
    try:
        return tomllib.loads(decoded(Path(path).read_bytes()))
    except OSError as error:
        raise JobError(f"can't read the config {path}: {error.strerror}.") from None
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise JobError(f"the config {path} is not valid TOML in UTF-8: {error}.") from None
