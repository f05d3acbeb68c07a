"""Turn a schema and a spec into a plan: what to read, how to convert it, and which keys result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow.schema import SchemaLeaf, find_leaves
from .._arrow.values import IN_MONTHS, natural_dtype
from .._base.errors import ConversionError
from .images import ImageDecoder, find_image_leaf
from .layout import Column, Layout, Output
from .leaf import Defaults, Leaf, Level, plan_leaf
from .pixels import CHANNELS
from .spec import Image, Spec, Tensor, Tokens, entries_of, source_columns
from .tokens import TokenDecoder, configured_tokenizer, find_text_leaf

Decoder = ImageDecoder | TokenDecoder


class Group(NamedTuple):
    """Leaves that fill the layout's columns from index `column` on: one leaf, or scalars `stacked` side by side.

    A group with a `decoder` has no leaves, and that fills its one column.
    """

    leaves: tuple[Leaf, ...]
    column: int
    stacked: bool = False
    decoder: Decoder | None = None


@dataclass(frozen=True)
class Plan:
    """The plan of a conversion. Its input batches have one column for each of `paths` into the source's schema."""

    paths: tuple[tuple[int, ...], ...]
    groups: tuple[Group, ...]
    layout: Layout


def make_plan(schema: pa.Schema, spec: Spec, defaults: Defaults) -> Plan:
    """Plan the conversion. Raises `ConversionError` for everything that the schema alone shows to be impossible."""
    if not schema.names:
        raise ConversionError("the source has no columns. Select at least one.")
    planner = _Planner(schema, defaults)
    for name, entry in entries_of(schema.names if spec is None else spec):
        if isinstance(entry, Image):
            planner.add_image(name, entry)
        elif isinstance(entry, Tokens):
            planner.add_tokens(name, entry)
        else:
            planner.add(name, entry)
    _check_keys_differ(planner.outputs, planner.columns)
    layout = Layout(tuple(planner.columns), tuple(planner.outputs))
    return Plan(tuple(planner.paths), tuple(planner.groups), layout)


def _check_keys_differ(outputs: Sequence[Output], columns: Sequence[Column]) -> None:
    source_of: dict[str, str] = {}
    for output in outputs:
        source = columns[output.columns[0]].name
        if output.name in source_of:
            raise ConversionError(
                f"columns {source_of[output.name]!r} and {source!r} would both give the key {output.name!r}.\n"
                f"Give one another name in the spec, as in {{'other': Tensor(columns={source!r})}}."
            )
        source_of[output.name] = source


def count_offset_levels(levels: Sequence[Level]) -> int:
    """Count the levels that need offsets. The innermost levels of a known, equal length are plain axes instead."""
    count = len(levels)
    while count and levels[count - 1].mode == "even" and levels[count - 1].size is not None:
        count -= 1
    return count


@dataclass
class _Planner:
    schema: pa.Schema
    defaults: Defaults
    paths: dict[tuple[int, ...], int] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    def add(self, name: str, tensor: Tensor) -> None:
        """Plan one entry of the spec, as one joined output or as an output for each of its leaves."""
        sources = source_columns(name, tensor)
        schema_leaves = [leaf for source in sources for leaf in find_leaves(self.schema, source)]
        all_scalars = all(not leaf.sizes and natural_dtype(leaf.type) is not None for leaf in schema_leaves)
        adds_an_axis = isinstance(tensor.columns, tuple) or tensor.shape
        if len(sources) > 1 or (all_scalars and adds_an_axis):
            self._add_joined(name, self._joined_leaves(name, schema_leaves, tensor), tensor)
            return
        for leaf in schema_leaves:
            path_in_struct = leaf.name[len(sources[0]) :]
            self._add_single(
                name + path_in_struct, self._leaf(leaf, tensor, self.defaults, strict=len(schema_leaves) == 1)
            )

    def add_image(self, name: str, image: Image) -> None:
        leaf, is_raw = find_image_leaf(self.schema, name, image.column)
        column = ".".join(leaf.names[:-1]) if is_raw else leaf.name
        channels = CHANNELS[image.mode]
        keeps_files = self.defaults.keeps_files
        self._add_decoded(
            name, ImageDecoder(column, self._input(leaf), leaf.descent, is_raw, image.size, channels, keeps_files)
        )

    def add_tokens(self, name: str, tokens: Tokens) -> None:
        (column,) = source_columns(name, tokens)
        leaf = find_text_leaf(self.schema, column)
        tokenizer, pad_id = configured_tokenizer(tokens.tokenizer, tokens.length)
        self._add_decoded(name, TokenDecoder(column, self._input(leaf), leaf.descent, tokenizer, pad_id, tokens.length))

    def _add_decoded(self, name: str, decoder: Decoder) -> None:
        column = self._add_column(decoder.column())
        self.groups.append(Group((), column, decoder=decoder))
        self.outputs += decoder.outputs(name, column)

    def _input(self, schema_leaf: SchemaLeaf) -> int:
        """Return the position of the leaf's column in an input batch."""
        return self.paths.setdefault(schema_leaf.path, len(self.paths))

    def _leaf(self, schema_leaf: SchemaLeaf, tensor: Tensor, defaults: Defaults, *, strict: bool) -> Leaf:
        return plan_leaf(schema_leaf, self._input(schema_leaf), tensor, defaults, strict=strict)

    def _add_single(self, name: str, leaf: Leaf) -> None:
        """Add the output `name` for a leaf's values, and its companion keys, such as lengths, offsets and masks."""
        values = self._add_column(_value_column(leaf))
        self.groups.append(Group((leaf,), values))
        list_levels = leaf.levels[:-1] if leaf.kind == "text" else leaf.levels
        is_ragged = any(level.mode == "ragged" for level in list_levels)
        self.outputs.append(Output(name, "flat" if is_ragged else "padded", (values,), shape=leaf.last_axis_shape))
        for depth, level in enumerate(list_levels):
            if level.mode == "padded":
                self.outputs.append(Output(companion_key(name, "lengths", depth), "lengths", (values,), depth))
            elif level.mode == "ragged":
                self.outputs.append(Output(companion_key(name, "offsets", depth), "offsets", (values,), depth))

        companions = [(companion_key(name, "mask", depth), "bool", depth) for depth in range(leaf.masks)]
        if leaf.kind == "sparse":
            companions.append((f"{name}_indices", "int32", len(leaf.levels)))
            companions.append((f"{name}_size", "int32", len(leaf.levels) - 1))
        for key, dtype, depth in companions:
            column = replace(_column(leaf.name, dtype, leaf.levels[:depth]), follows=values)
            self.outputs.append(Output(key, "flat" if is_ragged and depth else "padded", (self._add_column(column),)))

    def _joined_leaves(self, name: str, schema_leaves: list[SchemaLeaf], tensor: Tensor) -> list[Leaf]:
        """Plan the leaves of a joined output, all with their common dtype."""
        if tensor.ragged or tensor.truncate or tensor.pad is not None or None in (tensor.shape or ()):
            raise ConversionError(
                f"{name!r} joins columns, so its rows have one size, and pad, ragged, truncate and open sizes "
                "don't apply.\nConvert the uneven column under a key of its own."
            )
        each = replace(tensor, shape=None, mask=bool(tensor.mask))
        separate_leaves = [
            self._leaf(leaf, replace(each, fill=None), Defaults(), strict=False) for leaf in schema_leaves
        ]
        families = set(map(_dtype_family, separate_leaves))
        if len(families) > 1 or "text" in families:
            types = ", ".join(f"{leaf.name!r} is {leaf.shown_type}" for leaf in schema_leaves)
            raise ConversionError(
                f"{name!r} joins columns that have no dtype in common: {types}.\nCast them to numbers."
            )
        common = replace(each, dtype=np.result_type(*(leaf.dtype for leaf in separate_leaves)))
        leaves = [self._leaf(leaf, common, replace(self.defaults, pad=None), strict=True) for leaf in schema_leaves]
        if tensor.dtype is not None or self.defaults.narrow:
            return leaves
        fix = "To round it, say so with Tensor(dtype='float64'). To keep it, give it a key of its own."
        return [replace(leaf, rounds=False, cast_fix=fix) for leaf in leaves]

    def _add_joined(self, name: str, leaves: list[Leaf], tensor: Tensor) -> None:
        """Add an output `(n, k)` that holds the leaves side by side, and its mask if the tensor asks for one."""
        values = []
        masks = []
        for members in _runs_of_scalars(leaves):
            first = members[0]
            stacked = not first.levels
            if stacked:
                axes: tuple[int, ...] = (len(members),)
                column = Column(name, str(first.dtype), axes)
            else:
                axes = ()
                column = _value_column(first)
            values.append(self._add_column(column))
            self.groups.append(Group(members, values[-1], stacked))
            if tensor.mask:
                masks.append(self._add_column(Column(first.name, "bool", axes)))
        shape = None if tensor.shape is None else tuple(size or 0 for size in tensor.shape)
        self.outputs.append(Output(name, "joined", tuple(values), shape=shape))
        if masks:
            self.outputs.append(Output(f"{name}_mask", "joined", tuple(masks)))

    def _add_column(self, column: Column) -> int:
        self.columns.append(column)
        return len(self.columns) - 1


def _dtype_family(leaf: Leaf) -> str:
    """Name the family of a leaf's dtype. Only leaves of one family can be joined."""
    if leaf.kind in ("bytes", "text"):
        return "text"
    if leaf.dtype.kind in "biuf":
        return "number"
    return "months" if leaf.dtype == IN_MONTHS else leaf.dtype.kind


def _runs_of_scalars(leaves: Sequence[Leaf]) -> Iterator[tuple[Leaf, ...]]:
    """Group neighbouring scalar leaves together, and put every other leaf in a group of its own."""
    for are_scalars, run in itertools.groupby(leaves, lambda leaf: not leaf.levels):
        if are_scalars:
            yield tuple(run)
        else:
            yield from ((leaf,) for leaf in run)


def _column(name: str, dtype: str, levels: Sequence[Level]) -> Column:
    count = count_offset_levels(levels)
    return Column(
        name=name,
        dtype=dtype,
        inner=tuple(level.size or 0 for level in levels[count:]),
        widths=tuple(level.size for level in levels[:count]),
        widest=(None,) * count,
    )


def _value_column(leaf: Leaf) -> Column:
    """Describe the column of a leaf's values. Unlike masks and indices, it may be text and has a padding value."""
    is_text = leaf.kind == "text"
    column = replace(_column(leaf.name, str(leaf.dtype), leaf.levels), text=is_text)
    if not column.widths:
        return column
    innermost = leaf.levels[len(column.widths) - 1]
    pad = leaf.null_fill if innermost.allows_null else leaf.pad
    if is_text:
        return replace(column, pad=bytes(pad or b""))
    return replace(column, pad=np.asarray(pad, leaf.dtype).tobytes())


def companion_key(name: str, suffix: str, depth: int) -> str:
    """Name a companion key: for example `x_mask` at depth 0, and `x_mask_2` at depth 1."""
    return f"{name}_{suffix}" + (f"_{depth + 1}" if depth else "")
