"""What makes a job the same job, so that it may be resumed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._base.errors import JobError
from .config import Config, ConfigTables, table_of
from .settings import SECTIONS, Section

Identity = dict[str, Any]  # JSON values, under names that suit a message

SHOWN_CHANGES = 4

# Where and how safely a job runs. These keys may change when it is resumed.
RUNTIME_KEYS = {
    "data": ("path", "valid", "test"),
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
    """Return the defaults of a job that resumes one whose config was `stored`, and of which `written` was the user's.

    It keeps the defaults that the job began with, whatever they are today. A key that was written, and no longer is,
    takes today's default, and so shows as a change.
    """
    tables = _kept_defaults(config.tables, stored, written)
    for title, keys in RUNTIME_KEYS.items():
        tables[title] |= {key: config.tables[title][key] for key in keys}
    return tables


def _kept_defaults(today: Mapping[str, Any], stored: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    table = dict(today)
    # The defaults of one model or optimizer don't suit another.
    if today.get("name") != stored.get("name") and "name" in written:
        return table
    for key, value in stored.items():
        if written.get(key) is None:
            table[key] = value
        elif isinstance(value, Mapping) and isinstance(today.get(key), Mapping):
            table[key] = _kept_defaults(today[key], value, written[key])
    return table


def check_same(before: Mapping[str, Any], now: Mapping[str, Any], where: str) -> None:
    """Refuse to resume a job as another one."""
    changed = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
    changed.sort(key=lambda key: not key.endswith("] name"))  # Another model or optimizer brings other defaults.
    if changed:
        changes = [f"{key} was {before.get(key)!r}, and is now {now.get(key)!r}" for key in changed[:SHOWN_CHANGES]]
        raise JobError(
            f"{where} can't be resumed as this job: {'; '.join(changes)}.\nUndo that, or choose another --out."
        )
