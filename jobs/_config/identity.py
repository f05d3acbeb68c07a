"""Decide whether two configs describe the same job, so that one may resume the other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._base.errors import JobError
from .config import Config, ConfigTables, table_of
from .settings import SECTIONS, Section

Identity = dict[str, Any]  # JSON values, under names that an error message can show

SHOWN_CHANGES = 4

# These keys say where a job runs and how it survives failures. They may change when the job is resumed.
RUNTIME_KEYS = {
    "data": ("path", "valid", "test", "items", "users"),
    "train": (
        "checkpoint_steps",
        "checkpoint_seconds",
        "keep_checkpoints",
        "device",
        "shard_tables",
        "worker_timeout",
        "restarts",
        "listen",
        "cache",
        "cache_size",
    ),
}


def section_identity(title: str, section: Section) -> Identity:
    """Return those settings of one section that decide the weights."""
    identity = {}
    for key, value in table_of(section).items():
        if key not in RUNTIME_KEYS.get(title, ()):
            identity[f"[{title}] {key}"] = sorted(value) if key == "drop" else value
    return identity


def config_identity(config: Config) -> Identity:
    """Return the settings that decide the weights."""
    identity: Identity = {}
    for title in SECTIONS:
        identity |= section_identity(title, getattr(config, title))
    identity["the order of [optimizer.groups]"] = list(config.optimizer.groups)
    for name, definition in config.given["features"].items():
        identity[f"[features] {name}"] = definition
    return identity


def resumed_tables(config: Config, stored: ConfigTables, written: ConfigTables) -> ConfigTables:
    """Return the defaults for a job that resumes an interrupted one.

    `stored` is the interrupted job's full config, and `written` is the part of it that the user wrote. The job keeps
    the defaults that it began with, even if the current ones differ. A key that the user has since removed takes the
    current default, and so shows as a change.
    """
    tables = _kept_defaults(config.tables, stored, written)
    for title, keys in RUNTIME_KEYS.items():
        tables[title] |= {key: config.tables[title][key] for key in keys}
    return tables


def _kept_defaults(current: Mapping[str, Any], stored: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table `current`, with the stored value of each key that the user had left to its default."""
    table = dict(current)
    # The defaults of one model or optimizer don't suit another.
    if current.get("name") != stored.get("name") and "name" in written:
        return table
    for key, value in stored.items():
        if written.get(key) is None:
            table[key] = value
        elif isinstance(value, Mapping) and isinstance(current.get(key), Mapping):
            table[key] = _kept_defaults(current[key], value, written[key])
    return table


def check_same(before: Mapping[str, Any], now: Mapping[str, Any], where: str) -> None:
    """Raise `JobError`, naming the first few changes, if a job's identity differs from the one that it resumes."""
    changed = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
    # A changed model or optimizer is listed first, since it changes other defaults too.
    changed.sort(key=lambda key: not key.endswith("] name"))
    if changed:
        changes = [f"{key} was {before.get(key)!r}, and is now {now.get(key)!r}" for key in changed[:SHOWN_CHANGES]]
        raise JobError(
            f"{where} can't be resumed as this job: {'; '.join(changes)}.\nUndo that, or choose another --out."
        )
