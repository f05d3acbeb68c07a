"""Convert one table of a config to its typed section. msgspec checks the values, and this module words the errors."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from tensorspan.bridge._base.errors import suggestion

from .._base.errors import JobError
from .settings import SECTIONS, Data, Events, Label, Model, Optimizer, Rule, Section, Split, Train

S = TypeVar("S", Label, Events, Data, Split, Model, Rule, Optimizer, Train)

TYPE_NAMES: dict[type[msgspec.inspect.Type], str] = {
    msgspec.inspect.StrType: "text in quotes",
    msgspec.inspect.IntType: "a whole number",
    msgspec.inspect.FloatType: "a number",
    msgspec.inspect.BoolType: "true or false",
}


def read_section(kind: type[S], entries: Mapping[str, object], title: str) -> S:
    """Build the section `kind` from a table's entries. Raises `JobError` for an unknown key or a bad value."""
    keys = keys_of(kind)
    unbounded = typing.get_type_hints(kind)
    bounded = typing.get_type_hints(kind, include_extras=True)
    values: dict[str, Any] = {}
    for key, value in entries.items():
        if key not in keys:
            if not issubclass(kind, Rule) or section_hint(key):
                raise unknown_key(title, key, keys)
            values.setdefault("options", {})[key] = value  # The optimizer checks its own options later.
        elif key == "groups":
            values[key] = _read_groups(value)
        elif key == "labels":
            values[key] = _read_labels(value)
        elif key == "events" and value is not None:
            values[key] = read_section(Events, value if isinstance(value, Mapping) else {}, "data.events")
        else:
            values[key] = _convert(value, unbounded[key], bounded[key], f"[{title}] {key}")
    return kind(**values)


def keys_of(kind: type[Section]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "options"]


def unknown_key(title: str, key: str, known: list[str]) -> JobError:
    return JobError(f"[{title}] has no key {key!r}. {section_hint(key) or suggestion(key, known)}")


def section_hint(key: str) -> str | None:
    """Return a sentence that names the sections which have `key`, or None if none does."""
    titles = [f"[{title}]" for title, kind in SECTIONS.items() if key in keys_of(kind)]
    return f"That key belongs under {' or '.join(titles)}." if titles else None


def group_title(pattern: str) -> str:
    return f'optimizer.groups."{pattern}"'


def _read_groups(tables: object) -> dict[str, Rule]:
    if not isinstance(tables, Mapping):
        raise JobError(f"[optimizer] groups can't be {tables!r}. Give a table.")
    groups = {}
    for pattern, entries in tables.items():
        if not isinstance(entries, Mapping):
            raise JobError(f'[optimizer.groups] {pattern} must be a table, such as {{ name = "ftrl" }}.')
        groups[pattern] = read_section(Rule, entries, group_title(pattern))
    return groups


def _read_labels(tables: object) -> dict[str, Label]:
    if not isinstance(tables, Mapping) or not all(isinstance(entries, Mapping) for entries in tables.values()):
        raise JobError(
            f'[data] labels can\'t be {tables!r}. Give each a table, as in labels.click = {{ task = "binary" }}.'
        )
    return {name: read_section(Label, tables[name], f'data.labels."{name}"') for name in sorted(tables)}


def _convert(value: object, unbounded: object, bounded: object, where: str) -> object:
    """Convert a value, checking its type first and its range second, so that each mistake gets its own message."""
    expected = msgspec.inspect.type_info(bounded)
    if isinstance(expected, msgspec.inspect.UnionType):
        expected = expected.types[0]  # A message names only the usual type.
    try:
        msgspec.convert(value, unbounded)
    except msgspec.ValidationError:
        raise JobError(f"{where} can't be {value!r}. {_advice(value, expected)}") from None
    try:
        return msgspec.convert(value, bounded)
    except msgspec.ValidationError:
        raise JobError(f"{where} must be {_bounds(expected)}, not {value!r}.") from None


def _advice(value: object, expected: msgspec.inspect.Type) -> str:
    if isinstance(expected, msgspec.inspect.LiteralType):
        return suggestion(str(value), map(str, expected.values))
    if isinstance(expected, msgspec.inspect.VarTupleType):
        return f"Give a list, each item {TYPE_NAMES[type(expected.item_type)]}."
    return f"Give {TYPE_NAMES[type(expected)]}."


def _bounds(expected: msgspec.inspect.Type) -> str:
    if isinstance(expected, msgspec.inspect.VarTupleType):
        expected = expected.item_type
    assert isinstance(expected, msgspec.inspect.IntType | msgspec.inspect.FloatType)
    if expected.le is None:
        return f"at least {expected.ge:g}"
    return f"from {expected.ge:g} to {expected.le:,.10g}"
