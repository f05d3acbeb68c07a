"""A schema and a spec become a plan: what to read, how to convert it, and the keys that result."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow.schema import Found, find
from .._arrow.values import IN_MONTHS, natural_dtype
from .._base.errors import ConversionError
from .layout import Column, Layout, Output
from .leaf import Defaults, Leaf, Level, plan_leaf
from .spec import Spec, Tensor, tensors_of


class Group(NamedTuple):
    """Leaves that fill the layout's columns from `column` on: one leaf, or scalars that are `stacked`."""

    leaves: tuple[Leaf, ...]
    column: int
    stacked: bool = False


@dataclass(frozen=True)
class Plan:
    """A batch for this plan has one column for each of the `paths` into the source's schema."""

    paths: tuple[tuple[int, ...], ...]
    groups: tuple[Group, ...]
    layout: Layout


def make_plan(schema: pa.Schema, spec: Spec, defaults: Defaults) -> Plan:
    """Raises `ConversionError` for all that the schema alone shows to be impossible."""
    if not schema.names:
        raise ConversionError("the source has no columns. Select at least one.")
    planner = _Planner(schema, defaults)
    for name, tensor in tensors_of(schema.names if spec is None else spec):
        planner.add(name, tensor)
    for name, count in Counter(output.name for output in planner.outputs).items():
        if count > 1:
            first, second = [planner.columns[o.columns[0]].name for o in planner.outputs if o.name == name][:2]
            raise ConversionError(
                f"columns {first!r} and {second!r} would both give the key {name!r}.\n"
                f"Give one another name in the spec, as in {{'other': Tensor(columns={second!r})}}."
            )
    layout = Layout(tuple(planner.columns), tuple(planner.outputs))
    return Plan(tuple(planner.paths), tuple(planner.groups), layout)


def open_levels(levels: Sequence[Level]) -> int:
    """How many levels need offsets. The innermost ones of a known, even size are plain axes."""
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
        source = name if tensor.columns is None else tensor.columns
        sources = [source] if isinstance(source, str) else list(source)
        found = [leaf for source in sources for leaf in find(self.schema, source)]
        scalars = all(not leaf.sizes and natural_dtype(leaf.type) is not None for leaf in found)
        if len(sources) > 1 or (scalars and (not isinstance(source, str) or tensor.shape)):
            self._join(name, found, tensor)
        else:
            for leaf in found:
                key = name + leaf.name[len(sources[0]) :]
                self._single(key, self._leaf(leaf, tensor, self.defaults, len(found) == 1))

    def _leaf(self, found: Found, tensor: Tensor, defaults: Defaults, strict: bool) -> Leaf:
        input = self.paths.setdefault(found.path, len(self.paths))
        return plan_leaf(found, input, tensor, defaults, strict=strict)

    def _single(self, name: str, leaf: Leaf) -> None:
        main = len(self.columns)
        self.groups.append(Group((leaf,), main))
        flat = any(level.mode == "ragged" for level in leaf.levels[: len(leaf.levels) - (leaf.kind == "text")])
        self._column(leaf, leaf.dtype, leaf.levels, main=True)
        self.outputs.append(Output(name, "flat" if flat else "padded", (main,), shape=leaf.tail))
        for depth, level in enumerate(leaf.levels[: len(leaf.levels) - (leaf.kind == "text")]):
            if level.mode == "padded":
                self.outputs.append(Output(key_of(name, "lengths", depth), "lengths", (main,), depth))
            elif level.mode == "ragged":
                self.outputs.append(Output(key_of(name, "offsets", depth), "offsets", (main,), depth))

        extras: list[tuple[str, type, int]] = [
            (key_of(name, "mask", depth), bool, depth) for depth in range(leaf.masks)
        ]
        if leaf.kind == "sparse":
            extras += [
                (f"{name}_indices", np.int32, len(leaf.levels)),
                (f"{name}_size", np.int32, len(leaf.levels) - 1),
            ]
        for key, dtype, depth in extras:
            self.outputs.append(Output(key, "flat" if flat and depth else "padded", (len(self.columns),)))
            self._column(leaf, np.dtype(dtype), leaf.levels[:depth], follows=main)

    def _join(self, name: str, found: list[Found], tensor: Tensor) -> None:
        if tensor.ragged or tensor.truncate or tensor.pad is not None or None in (tensor.shape or ()):
            raise ConversionError(
                f"{name!r} joins columns, so its rows have one size, and pad, ragged, truncate and open sizes "
                "don't apply.\nConvert the uneven column under a key of its own."
            )
        plain, defaults = replace(tensor, shape=None, mask=bool(tensor.mask)), replace(self.defaults, pad=None)
        natural = [self._leaf(leaf, replace(plain, fill=None), Defaults(), False) for leaf in found]
        kinds = {
            "number" if leaf.dtype.kind in "biuf" else (leaf.dtype.kind, leaf.dtype == IN_MONTHS) for leaf in natural
        }
        if len(kinds) > 1 or any(leaf.kind in ("bytes", "text") for leaf in natural):
            types = ", ".join(f"{leaf.name!r} is {leaf.shown_type}" for leaf in found)
            raise ConversionError(
                f"{name!r} joins columns that have no dtype in common: {types}.\nCast them to numbers."
            )
        dtype = np.result_type(*(leaf.dtype for leaf in natural))
        leaves = [self._leaf(leaf, replace(plain, dtype=dtype), defaults, True) for leaf in found]
        if tensor.dtype is None and not defaults.narrow:
            fix = "To round it, say so with Tensor(dtype='float64'). To keep it, give it a key of its own."
            leaves = [replace(leaf, rounds=False, cast_fix=fix) for leaf in leaves]

        values, masks = [], []
        for scalars, run in itertools.groupby(leaves, lambda leaf: not leaf.levels):
            for group in [tuple(run)] if scalars else [(leaf,) for leaf in run]:
                inner = (len(group),) * scalars
                values.append(len(self.columns))
                self.groups.append(Group(group, values[-1], scalars))
                self._column(
                    replace(group[0], name=name) if scalars else group[0],
                    group[0].dtype,
                    group[0].levels,
                    inner,
                    main=True,
                )
                if tensor.mask:
                    masks.append(len(self.columns))
                    self._column(group[0], np.dtype(bool), (), inner)
        shape = None if tensor.shape is None else tuple(size or 0 for size in tensor.shape)
        self.outputs.append(Output(name, "joined", tuple(values), shape=shape))
        if masks:
            self.outputs.append(Output(f"{name}_mask", "joined", tuple(masks)))

    def _column(
        self,
        leaf: Leaf,
        dtype: np.dtype,
        levels: Sequence[Level],
        inner: tuple[int, ...] = (),
        *,
        main: bool = False,
        follows: int | None = None,
    ) -> None:
        count = open_levels(levels)
        text = main and leaf.kind == "text"
        pad = leaf.hole if count and levels[count - 1].holes else leaf.pad
        self.columns.append(
            Column(
                name=leaf.name,
                dtype=str(dtype),
                inner=(*(level.size or 0 for level in levels[count:]), *inner),
                widths=tuple(level.size for level in levels[:count]),
                widest=(None,) * count,
                pad=b"" if not main or not count else bytes(pad or b"") if text else np.asarray(pad, dtype).tobytes(),
                text=text,
                follows=follows,
            )
        )


def key_of(name: str, suffix: str, depth: int) -> str:
    return f"{name}_{suffix}" + (f"_{depth + 1}" if depth else "")
