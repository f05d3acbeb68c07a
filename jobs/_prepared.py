"""A folder of prepared data, opened without Spark."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from tensorspan import bridge
from tensorspan.bridge._storage import Folder
from tensorspan.bridge.features._kinds import from_dict

from ._config import Config, ConfigLike, read_config
from ._errors import JobError
from ._output import PREPARED

FORMAT, VERSION = "tensorspan.prepared", 1


@dataclass(frozen=True)
class Prepared:
    """`about` has the config, the label's classes, how each column was read, the features, and each set's counts."""

    about: dict[str, Any]
    transform: bridge.features.Transform
    sets: dict[str, bridge.Dataset]


def open_prepared(folder: Folder) -> Prepared:
    about = folder.read_json(PREPARED, FORMAT, VERSION)
    sets = {name: bridge.open(folder.path(name), filesystem=folder.fs) for name in about["sets"]}
    for name, dataset in sets.items():
        if dataset.digest != about["sets"][name]["digest"]:
            raise JobError(f"{folder.show(name)} is not the data that was prepared there. Prepare it again.")
    return Prepared(about, bridge.features.load(folder.path("features"), filesystem=folder.fs), sets)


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
        if stored is None or _named(name, stored) != _named(name, entry):
            raise refuse(f"[features] {name}", stored or "no such feature", entry)
    return read_config(config.given, {"data": before.given["data"]})


def _named(name: str, entry: dict[str, Any]) -> Any:
    return from_dict(name, {key: value for key, value in entry.items() if (key, value) != ("column", name)})
