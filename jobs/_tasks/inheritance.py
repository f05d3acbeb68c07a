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
KEYS_CHOSEN_AGAIN = ("batch_size", "sampled_negatives", "portable", "refit")


def inherited_config(parent: StoredRun, given: ConfigLike, prepared: Prepared | None) -> Config:
    """Return the earlier run's config with `given` on top, key by key. The features and the model must match."""
    tables = parent.record.config
    user_tables = merged_layers(given)
    defaults = _inheritable_tables(tables, parent.config, user_tables)
    defaults["train"] = {key: value for key, value in tables["train"].items() if key not in KEYS_CHOSEN_AGAIN}
    if prepared:
        defaults |= prepared.record.config
    parents_given = _inheritable_tables(parent.config.given, parent.config, user_tables)
    config = read_config(parents_given, user_tables, defaults=defaults)
    _check_same_shape(parent, config)
    _check_same_features(parent, config, prepared)
    return config


def _inheritable_tables(tables: ConfigTables, parent: Config, user_tables: ConfigTables) -> ConfigTables:
    """Return the parent's config `tables`, without the keys that don't suit new rows or the user's own config."""
    data = {key: value for key, value in tables.get("data", {}).items() if key in INHERITED_DATA_KEYS}
    user_split = user_tables.get("split", {})
    dropped_keys: set[str] = set()
    if parent.split.time or user_split.get("time"):
        # A split by time has cut-off times here: too old for new rows, and not usable as shares.
        dropped_keys |= {"valid", "test"}
    if "by" in user_split or "time" in user_split:
        dropped_keys |= {"by", "time"}
    if user_tables.get("data", {}).get("valid"):
        dropped_keys |= {"valid", "test", "by", "time"}
    split = {key: value for key, value in tables.get("split", {}).items() if key not in dropped_keys}
    return tables | {"data": data, "split": split}


def warn_of_new_rows(parent: StoredRun, prepared: Prepared, console: Console) -> None:
    """Warn if the new training rows have drifted from those of the earlier run."""
    if prepared.record.gaps:
        warn_of_drift(parent, prepared.record.gaps, len(prepared.sets["train"]), console)


def _check_same_shape(parent: StoredRun, config: Config) -> None:
    """Reject a config that changes the labels, the task, the model or a key that decides the weights' shapes."""
    old = task_of(parent.config).fixed_data_settings()
    new = task_of(config).fixed_data_settings()
    shape_keys = [f"[model] {key}" for key in architecture_of(config.model).keys if key not in SHAPE_NEUTRAL_KEYS]
    fixed_keys = [*old, "[model] name", *shape_keys]
    old |= section_identity("model", parent.config.model)
    new |= section_identity("model", config.model)
    for key in fixed_keys:
        if old[key] != new[key]:
            raise JobError(
                f"{parent.folder.shown} has {key} = {old[key]!r}, so a run from it can't have {new[key]!r}. "
                "Leave that out."
            )


def _check_same_features(parent: StoredRun, new: Config, prepared: Prepared | None) -> None:
    """Reject features and label classes that don't extend those of the earlier run."""
    where = parent.folder.shown
    for name, definition in new.given["features"].items():
        stored = parent.record.data.features.get(name)
        if not same_feature(name, stored, definition):
            raise JobError(
                f"feature {name!r} is {definition}, and in {where} {stored or 'absent'}. "
                "A run from it keeps its features."
            )
    for name in parent.config.data.every_label:
        if prepared and not _extends_classes(prepared.record.classes_of(name), parent.record.data.classes_of(name)):
            raise JobError(
                f"the prepared label {name!r} has other classes than {where}'s. Prepare it with --init-from too."
            )
    if prepared and (changed := prepared.transform._departure_from(parent.transform)):
        raise JobError(
            f"the prepared feature {changed!r} doesn't continue {where}'s. Prepare the data with --init-from too."
        )


def _extends_classes(classes: AnyClasses, parent: AnyClasses) -> bool:
    """Return whether the classes equal the earlier ones, or append new ones to those of a multiclass label."""
    if isinstance(classes, list) and isinstance(parent, list):
        return classes[: len(parent)] == parent
    return classes == parent
