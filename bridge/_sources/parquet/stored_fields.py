"""Describe the columns that a scan looks for in a file, which may have other names there than in the table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

Json = Mapping[str, Any]

SPARK_ID = "parquet.field.id"
FIRST_ICEBERG_METADATA_ID = 2**31 - 201  # Iceberg reserves the ids from here for `_file`, `_pos` and their kin.


class StoredField(NamedTuple):
    """A column or a part of one. It is found by its `id` if it has one, and otherwise by its `name`.

    `field` has its name and type in Spark. `children` are a struct's fields, a list's item, or a map's key and value.
    """

    field: pa.Field
    name: str
    id: int | None
    has_default: bool
    children: tuple[StoredField, ...]


def from_spark(field: pa.Field, described: Json, uses_ids: bool) -> StoredField:
    """Build a `StoredField` from the JSON of a `StructField` that has the files' names."""
    type = described["type"]
    if isinstance(type, dict) and type["type"] == "udt":
        type = type["sqlType"]
    pairs = _children(field, type, ("elementType", "keyType", "valueType"))
    metadata = described.get("metadata", {})
    return StoredField(
        field,
        described["name"],
        metadata.get(SPARK_ID) if uses_ids else None,
        "EXISTS_DEFAULT" in metadata,
        tuple(from_spark(child, inner, uses_ids) for child, inner in pairs),
    )


def from_iceberg(field: pa.Field, described: Json) -> StoredField:
    """Build a `StoredField` from the JSON of a field of Iceberg's schema."""
    pairs = _children(field, described["type"], ("element", "key", "value"))
    children = tuple(from_iceberg(child, inner) for child, inner in pairs)
    return StoredField(field, described["name"], described.get("id"), "initial-default" in described, children)


def _children(field: pa.Field, type: Any, keys: tuple[str, str, str]) -> list[tuple[pa.Field, Json]]:
    """Pair each child of `field` with its JSON. `keys` are those of a list's item, and of a map's key and value."""
    item, key, value = keys
    if pa.types.is_struct(field.type):
        return list(zip(field.type, type["fields"], strict=True))
    if pa.types.is_list(field.type):
        parts = [(field.type.value_field, item)]
    elif pa.types.is_map(field.type):
        parts = [(field.type.key_field, key), (field.type.item_field, value)]
    else:
        parts = []
    return [(child, {"name": child.name, "type": type[part]}) for child, part in parts]
