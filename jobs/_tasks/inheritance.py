"""Build and check the config of a job that starts from an earlier run, with `init_from`."""

from __future__ import annotations

from .._artifacts.prepared import Prepared, same_feature
from .._artifacts.records import AnyClasses
from .._artifacts.run import StoredRun
from .._assembly.architectures import SHAPE_NEUTRAL_KEYS, architecture_of
from .._assembly.drift import warn_of_drift
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config, ConfigLike, ConfigTables, merged_layers, read_config
from .._config.identity import section_identity
from .registry import task_of

# The other keys of [data] describe where the old rows were and how their files were written, so they don't carry over.
INHERITED_DATA_KEYS = (
    "label",
    "labels",
    "events",
    "positive",
    "task",
    "weight",
    "group",
    "keep_totals",
    "missing",
    "date_format",
)
# Unless the user set them, these keys of [train] are chosen again for the new job's data and machine.
DECIDED_ANEW = ("batch_size", "sampled_negatives", "portable", "refit")


def inherited_config(earlier: StoredRun, given: ConfigLike, prepared: Prepared | None) -> Config:
    """Return the earlier run's config with `given` on top, key by key. The features and the model must match."""
    tables = earlier.record.config
    written = merged_layers(given)
    defaults = _inherited(tables, earlier.config, written)
    defaults["train"] = {key: value for key, value in tables["train"].items() if key not in DECIDED_ANEW}
    if prepared:
        defaults |= prepared.record.config
    config = read_config(_inherited(earlier.config.given, earlier.config, written), written, defaults=defaults)
    _check_same_shape(earlier, config)
    _check_same_features(earlier, config, prepared)
    return config


def _inherited(tables: ConfigTables, earlier: Config, written: ConfigTables) -> ConfigTables:
    """Return the earlier run's config `tables`, without the keys that don't suit new rows or the `written` config."""
    data = {key: value for key, value in tables.get("data", {}).items() if key in INHERITED_DATA_KEYS}
    names_column = not written.get("split", {}).keys().isdisjoint(("by", "time"))
    unsuited: set[str] = set()
    if earlier.split.time or written.get("split", {}).get("time"):
        # A split by time has cut-off times here: too old for new rows, and not usable as shares.
        unsuited |= {"valid", "test"}
    if names_column:
        unsuited |= {"by", "time"}
    if written.get("data", {}).get("valid"):
        unsuited |= {"valid", "test", "by", "time"}
    split = {key: value for key, value in tables.get("split", {}).items() if key not in unsuited}
    return tables | {"data": data, "split": split}


def warn_of_new_rows(earlier: StoredRun, prepared: Prepared, console: Console) -> None:
    """Warn if the new training rows have drifted from those of the earlier run."""
    if prepared.record.gaps:
        warn_of_drift(earlier, prepared.record.gaps, len(prepared.sets["train"]), console)


def _check_same_shape(earlier: StoredRun, config: Config) -> None:
    """Reject a config that changes the labels, the task, the model or a key that decides the weights' shapes."""
    old = task_of(earlier.config).fixed_data_settings()
    new = task_of(config).fixed_data_settings()
    shape_keys = [f"[model] {key}" for key in architecture_of(config.model).keys if key not in SHAPE_NEUTRAL_KEYS]
    fixed_keys = [*old, "[model] name", *shape_keys]
    old |= section_identity("model", earlier.config.model)
    new |= section_identity("model", config.model)
    for key in fixed_keys:
        if old[key] != new[key]:
            raise JobError(
                f"{earlier.folder.shown} has {key} = {old[key]!r}, so a run from it can't have {new[key]!r}. "
                "Leave that out."
            )


def _check_same_features(earlier: StoredRun, new: Config, prepared: Prepared | None) -> None:
    """Reject features and label classes that don't extend those of the earlier run."""
    where = earlier.folder.shown
    for name, definition in new.given["features"].items():
        stored = earlier.record.data.features.get(name)
        if not same_feature(name, stored, definition):
            raise JobError(
                f"feature {name!r} is {definition}, and in {where} {stored or 'absent'}. "
                "A run from it keeps its features."
            )
    for name in earlier.config.data.every_label:
        if prepared and not _continues(prepared.record.classes_of(name), earlier.record.data.classes_of(name)):
            raise JobError(
                f"the prepared label {name!r} has other classes than {where}'s. Prepare it with --init-from too."
            )
    if prepared and (changed := prepared.transform._departure_from(earlier.transform)):
        raise JobError(
            f"the prepared feature {changed!r} doesn't continue {where}'s. Prepare the data with --init-from too."
        )


def _continues(classes: AnyClasses, earlier: AnyClasses) -> bool:
    """Return whether the classes equal the earlier ones, or append new ones to those of a multiclass label."""
    if isinstance(classes, list) and isinstance(earlier, list):
        return classes[: len(earlier)] == earlier
    return classes == earlier
