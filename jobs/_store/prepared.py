"""A folder of prepared data, opened without Spark."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder

from .._base.errors import JobError
from .._config.config import Config, ConfigLike, read_config
from .output import PREPARED

FORMAT, VERSION = "tensorspan.prepared", 1


@dataclass(frozen=True)
class Prepared:
    """`about` has the config, the label's classes, how each column was read, the features, and each set's counts."""

    folder: Folder
    about: dict[str, Any]
    transform: bridge.features.Transform
    sets: dict[str, bridge.Dataset]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What tells this data from other data, under names for messages."""
        sets = {
            f"the {name} data": f"{len(rows):,} rows with digest {rows.digest[:16]}" for name, rows in self.sets.items()
        }
        return sets | {"the fitted features' digest": self.transform.digest[:16]}


def open_prepared(folder: Folder) -> Prepared:
    about = folder.read_json(PREPARED, FORMAT, VERSION)
    sets = {name: bridge.open(folder.path(name), filesystem=folder.fs) for name in about["sets"]}
    for name, dataset in sets.items():
        if dataset.digest != about["sets"][name]["digest"]:
            raise JobError(f"{folder.show(name)} is not the data that was prepared there. Prepare it again.")
    return Prepared(folder, about, bridge.features.load(folder.path("features"), filesystem=folder.fs), sets)


def config_for(prepared: Prepared, given: ConfigLike) -> Config:
    """The config that `prepare` had, with `given` on top. That may repeat how the data was made, but not change it."""
    before, new = read_config(prepared.about["config"]), read_config(given)
    config = read_config(before.given, new.given)

    def refuse(what: str, old: Any, value: Any) -> JobError:
        return JobError(
            f"the config has {what} = {value!r}, and the data was prepared with {old!r}. "
            "Leave that setting out, or prepare the data again."
        )

    for section in ("data", "split"):
        old, merged = (dataclasses.asdict(getattr(c, section)) for c in (before, config))
        if section == "split" and before.split.time is None:
            for values, split in ((old, before.split), (merged, config.split)):
                values["valid"], values["test"] = split.shares
        for key in new.given.get(section, {}).keys() - {"path"}:
            same = set(merged[key]) <= set(old[key]) if key == "drop" else merged[key] == old[key]
            if not same:
                raise refuse(f"[{section}] {key}", old[key], merged[key])
    for name, entry in new.given["features"].items():
        stored = prepared.about["features"].get(name)
        if not same_feature(name, stored, entry):
            raise refuse(f"[features] {name}", stored or "no such feature", entry)
    return read_config(config.given, {"data": before.given["data"]})


def same_feature(name: str, stored: dict[str, Any] | None, given: dict[str, Any]) -> bool:
    """A feature's column is its name, whether or not it says so."""
    return stored is not None and {"column": name} | stored == {"column": name} | given
