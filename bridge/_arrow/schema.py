"""Find the leaves of nested Arrow columns by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from .._base.errors import ConversionError, suggestion
from .views import LIST_VIEWS

MAX_DEPTH = 24 if np.__version__.startswith("1.") else 48  # NumPy 1 allows 32 axes, and NumPy 2 allows 64.

# Keys of field metadata. A Spark type that Arrow or NumPy lacks is marked with its name, and with a cast that helps.
REFUSED = b"tensorspan.refused"
REFUSED_FIX = b"tensorspan.fix"
SHAPE = b"tensorspan.shape"
MONTHS = b"tensorspan.months"  # Marks integers that stand for year-month intervals.

VECTOR = ["type", "size", "indices", "values"]
MATRIX = ["type", "numRows", "numCols", "colPtrs", "rowIndices", "values", "isTransposed"]


@dataclass(frozen=True)
class SchemaLeaf:
    """A field of a schema that has no further structs, lists or maps inside it, and the way to reach it.

    `path` holds the indices of the column and struct fields to read from the source. `descent` continues from there:
    each step is a struct field's index, or None to enter a list. `sizes` has an entry for each enclosing list, which is
    its size if the type fixes one. `shape` is the shape given by Arrow's tensor type.
    """

    names: tuple[str, ...]
    path: tuple[int, ...]
    descent: tuple[int | None, ...]
    sizes: tuple[int | None, ...]
    field: pa.Field
    shape: tuple[int | None, ...] | None = None

    @property
    def name(self) -> str:
        return ".".join(self.names)

    @property
    def type(self) -> pa.DataType:
        return plain(self.field.type)

    @property
    def in_months(self) -> bool:
        return MONTHS in (self.field.metadata or {})

    @property
    def shown_type(self) -> str:
        return "a year-month interval" if self.in_months else str(self.type)


def plain(type: pa.DataType) -> pa.DataType:
    """Remove any dictionary encoding, run-end encoding or extension from the type."""
    while True:
        if isinstance(type, pa.BaseExtensionType):
            _check_extension(type)
            type = type.storage_type
        elif pa.types.is_dictionary(type) or pa.types.is_run_end_encoded(type):
            type = type.value_type
        else:
            return type


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) or type.id in LIST_VIEWS


def ml_kind(type: pa.DataType) -> str | None:
    """Return "vector" or "matrix" if the type is the Arrow struct of that Spark ML type, and otherwise None."""
    if not pa.types.is_struct(type) or not type.num_fields or type[0].type != pa.int8():
        return None
    names = [field.name for field in type]
    if names == VECTOR:
        return "vector"
    return "matrix" if names == MATRIX else None


def find_leaves(schema: pa.Schema, name: str) -> list[SchemaLeaf]:
    """Return the leaves under the column called `name` or, failing that, under the nested field of that dotted name.

    Raises `ConversionError` if the name is missing or ambiguous, or if a type under it has no tensor form.
    """
    exact = schema.get_all_field_indices(name)
    parents = [] if exact else [i for i, top in enumerate(schema.names) if name.startswith(top + ".")]
    matches: dict[tuple[int, ...], list[SchemaLeaf]] = {}
    for index in exact or parents:
        for leaf in _leaves(SchemaLeaf((schema[index].name,), (index,), (), (), schema[index])):
            steps = (index, *(step for step in leaf.descent if step is not None))
            for count in range(1, len(leaf.names) + 1):
                if ".".join(leaf.names[:count]) == name:
                    matches.setdefault(steps[:count], []).append(_pruned(leaf, schema[index].type, count - 1))
    if len(matches) > 1:
        raise ConversionError(
            f"{len(matches)} columns are called {name!r}, as after a join.\n"
            "Rename or drop all but one, for example with df.toDF(...), or leave it out of the spec."
        )
    if not matches:
        nested_names = [
            leaf.name for i in parents for leaf in _leaves(SchemaLeaf((schema[i].name,), (), (), (), schema[i]))
        ]
        raise ConversionError(f"there is no column {name!r}. {suggestion(name, [*schema.names, *nested_names])}")
    (leaves,) = matches.values()
    for path in {leaf.path for leaf in leaves}:
        for leaf in _leaves(SchemaLeaf((name,), (), (), (), field_at(schema, path))):
            metadata = leaf.field.metadata or {}
            if REFUSED in metadata:
                raise unsupported_type_error(leaf.name, metadata[REFUSED].decode(), metadata[REFUSED_FIX].decode())
    return leaves


def field_at(schema: pa.Schema, path: tuple[int, ...]) -> pa.Field:
    field = schema[path[0]]
    for index in path[1:]:
        field = field.type[index]
    return field


def unsupported_type_error(name: str, type: object, fix: str) -> ConversionError:
    return ConversionError(
        f"column {name!r} has the type {type}, which has no tensor form.\n{fix}, or leave it out of the spec."
    )


def _leaves(node: SchemaLeaf) -> Iterator[SchemaLeaf]:
    if len(node.descent) > MAX_DEPTH:
        raise ConversionError(f"column {node.names[0]!r} is nested more than {MAX_DEPTH} deep. Flatten it first.")
    type = node.type
    if pa.types.is_map(type):
        for index, (name, field) in enumerate([("keys", type.key_field), ("values", type.item_field)]):
            names = (*node.names, name)
            descent = (*node.descent, None, index)
            yield from _leaves(SchemaLeaf(names, node.path, descent, (*node.sizes, None), field))
    elif is_list(type):
        sizes = (*node.sizes, getattr(type, "list_size", None))
        tensor = isinstance(node.field.type, pa.FixedShapeTensorType)
        shape = (*node.sizes, *node.field.type.shape) if tensor else None
        yield from _leaves(SchemaLeaf(node.names, node.path, (*node.descent, None), sizes, type.value_field, shape))
    elif pa.types.is_struct(type) and type.num_fields and not ml_kind(type):
        for index, field in enumerate(type):
            yield from _leaves(
                SchemaLeaf((*node.names, field.name), node.path, (*node.descent, index), node.sizes, field)
            )
    else:
        yield node


def _pruned(leaf: SchemaLeaf, type: pa.DataType, max_steps: int) -> SchemaLeaf:
    """Move up to `max_steps` leading struct fields from `descent` to `path`, so that their siblings aren't read."""
    for step in leaf.descent[:max_steps]:
        if step is None or not pa.types.is_struct(type):
            break
        if [field.name.lower() for field in type].count(type[step].name.lower()) > 1:
            break  # Spark selects fields by name and ignores case, so it can't select this one alone.
        leaf = replace(leaf, path=(*leaf.path, step), descent=leaf.descent[1:])
        type = type[step].type
    return leaf


def _check_extension(type: pa.BaseExtensionType) -> None:
    order = getattr(type, "permutation", None)
    if order and list(order) != sorted(order):
        raise ConversionError(f"a column has the type {type}, whose axes are permuted. Store it in row-major order.")
