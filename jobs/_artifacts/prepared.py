"""Open a folder of prepared data without Spark, and check a config against it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from tensorspan import bridge
from tensorspan.bridge._base.cache import cache_at
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge.internal import Definition

from .._base.errors import JobError
from .._config.config import Config, ConfigLike, ConfigTables, read_config
from .._config.settings import Train
from .records import PreparedRecord, read_record
from .run import FEATURES


@dataclass(frozen=True)
class Prepared:
    folder: Folder
    record: PreparedRecord
    transform: bridge.features.Transform
    sets: dict[str, bridge.Dataset]

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """Return the sizes and digests that identify this data, under names that an error message can show."""
        identity = {}
        for name, dataset in self.sets.items():
            identity[f"the {name} data"] = f"{len(dataset):,} rows with digest {dataset.digest[:16]}"
        identity["the fitted features' digest"] = self.transform.digest[:16]
        return identity


def is_prepared(folder: Folder) -> bool:
    return folder.exists(PreparedRecord.FILE)


def check_cache(settings: Train) -> None:
    """Raise `JobError` if this machine can't write the cache folder through which remote data is read."""
    cache = cache_at(settings.cache, settings.cache_size)
    try:
        cache.check()
    except OSError as error:
        raise JobError(
            f"remote data is read through the folder {cache.folder}, which can't be written: {error.strerror}. "
            "Name another with cache under [train]."
        ) from None


def open_prepared(folder: Folder, settings: Train | None = None) -> Prepared:
    """Open the datasets and the transform, and compare the datasets' digests. `settings` choose the file cache."""
    settings = settings or Train()
    record = read_record(folder, PreparedRecord)
    sets = {
        name: bridge.open(folder.path(name), filesystem=folder.fs, cache=settings.cache, cache_size=settings.cache_size)
        for name in record.sets
    }
    for name, dataset in sets.items():
        if dataset.digest != record.sets[name].digest:
            raise JobError(f"{folder.show(name)} is not the data that was prepared there. Prepare it again.")
    transform = bridge.features.load(folder.path(FEATURES), filesystem=folder.fs)
    return Prepared(folder, record, transform, sets)


def config_for(prepared: Prepared, given: ConfigLike) -> Config:
    """Return the config that the data was prepared with, overridden by `given`.

    `given` may repeat the settings that made the data. Raises `JobError` if it changes one.
    """
    record = prepared.record
    before = read_config(record.given, defaults=record.config)
    new = read_config(given, defaults=record.config)
    for title in ("data", "split"):
        for key in new.given.get(title, {}).keys() - {"path"}:
            old = before.tables[title][key]
            value = new.tables[title][key]
            if key == "events" and old and value:  # A config may leave `repeats` open, or name what the ETL chose.
                old, value = (_with_repeats(events, record.repeats) for events in (old, value))
            if not _is_same_data(key, old, value):
                raise _contradiction(f"[{title}] {key}", old, value)
    for name, definition in new.given["features"].items():
        stored = record.features.get(name)
        if not same_feature(name, stored, definition):
            raise _contradiction(f"[features] {name}", stored or "no such feature", definition)
    # `given` may change the labels' weights. All other keys of [data] stay as the data was prepared.
    as_prepared = {key: value for key, value in before.given.get("data", {}).items() if key != "labels"}
    return read_config(before.given, new.given, {"data": as_prepared}, defaults=record.config)


def data_tables(config: Config) -> ConfigTables:
    """Return the part of a config that prepared data stores in full."""
    return {title: config.tables[title] for title in ("data", "split")}


def _with_repeats(events: dict[str, Any], chosen: bool | None) -> dict[str, Any]:
    return events | {"repeats": chosen} if events["repeats"] is None else events


def _is_same_data(key: str, old: Any, new: Any) -> bool:
    """Return whether data that was prepared with the `old` value of a key also serves for the `new` value."""
    if key == "labels":  # A label's weight affects only training.
        old, new = ({name: label | {"weight": 1} for name, label in labels.items()} for labels in (old, new))
    if key == "drop":
        return set(new) <= set(old)
    return new == old


def same_feature(name: str, stored: Definition | None, given: Definition) -> bool:
    """Compare two definitions of a feature. One without a `column` reads the column of the feature's name."""
    return stored is not None and {"column": name} | stored == {"column": name} | given


def _contradiction(key: str, old: object, value: object) -> JobError:
    return JobError(
        f"the config has {key} = {value!r}, and the data was prepared with {old!r}. "
        "Leave that setting out, or prepare the data again."
    )
