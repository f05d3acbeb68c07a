"""Concatenate several stored datasets into one, without moving or copying their files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._base.errors import DatasetError
from .._base.storage import Folder, json_sha256
from .._convert.layout import Column, Layout, Output
from .manifest import Manifest

SAME_SPEC = "Materialize both with one spec, which names each Tensor's dtype, shape and pad."


class Member(NamedTuple):
    """One of the concatenated datasets. `column_positions` says where its files have each column of the whole."""

    folder: Folder
    manifest: Manifest
    column_positions: tuple[int, ...]


def single_member(folder: Folder, manifest: Manifest) -> Member:
    return Member(folder, manifest, tuple(range(len(manifest.layout.columns))))


def join(datasets: Sequence[Member]) -> tuple[Manifest, list[Member]]:
    """Return the manifest and the members of the concatenation, whose keys are in the first dataset's order.

    Raises `DatasetError` if the datasets differ in a way that one dataset couldn't hold.
    """
    first = datasets[0]
    members = [member._replace(column_positions=_column_positions(first, member)) for member in datasets]
    columns = tuple(_widest_column(members, index) for index in range(len(first.column_positions)))
    files = tuple(file for member in members for file in member.manifest.files)
    digest = json_sha256([member.manifest.digest for member in members])
    return Manifest(Layout(columns, first.manifest.layout.outputs), files, digest), members


def _column_positions(first: Member, other: Member) -> tuple[int, ...]:
    """Return the position in `other` of each column of `first`. Raises `DatasetError` if their keys don't match."""
    ours, theirs = ({output.name: output for output in member.manifest.layout.outputs} for member in (first, other))
    for has, lacks, keys in ((first, other, ours.keys() - theirs), (other, first, theirs.keys() - ours)):
        if keys:
            listed = ", ".join(map(repr, sorted(keys)))
            raise DatasetError(f"{has.folder.shown} has {listed}, which {lacks.folder.shown} lacks. {SAME_SPEC}")
    column_positions: dict[int, int] = {}
    for key, output in ours.items():
        forms = _describe_output(first, output), _describe_output(other, theirs[key])
        if forms[0] != forms[1]:
            raise DatasetError(
                f"{key!r} is {forms[0]} in {first.folder.shown}, and {forms[1]} in {other.folder.shown}. {SAME_SPEC}"
            )
        column_positions |= dict(zip(output.columns, theirs[key].columns, strict=True))
    return tuple(column_positions[index] for index in range(len(column_positions)))


def _describe_output(member: Member, output: Output) -> str:
    """Describe everything that must match between two datasets' outputs of one key, which is all but the widths."""
    parts = []
    for index in output.columns:
        column = member.manifest.layout.columns[index]
        sizes = ", ".join(["n", *("any" for _ in column.axes), *map(str, column.inner)])
        padding = f" padded with {column.pad_value}" if any(column.pad) else ""
        parts.append(f"{'text' if column.text else column.dtype} ({sizes}){padding}")
    form = " beside ".join(parts) + ("" if output.shape is None else f" in the shape {output.shape}")
    return form if output.kind in ("padded", "joined") else f"{output.kind} of {form}"


def _widest_column(members: Sequence[Member], index: int) -> Column:
    """Return column `index` with each level as wide as in the member where it is widest."""
    layout = members[0].manifest.layout
    columns = [member.manifest.layout.columns[member.column_positions[index]] for member in members]
    widths = []
    widest = []
    for level in range(len(columns[0].widths)):
        if _is_even(layout, index, level):
            _check_even(members, columns, level)
        lengths = [column.widths[level] or 0 for column in columns]
        position = lengths.index(max(lengths))
        row = columns[position].widest[level]
        rows_before = sum(file.rows for member in members[:position] for file in member.manifest.files)
        widths.append(lengths[position])
        widest.append(None if row is None else rows_before + row)
    return replace(columns[0], widths=tuple(widths), widest=tuple(widest))


def _is_even(layout: Layout, index: int, level: int) -> bool:
    """Return whether a level's lists must be equally long: no key gives their lengths, so padding would look real."""
    column = layout.columns[index]
    follows_another = not column.pad and not column.text
    has_lengths_key = any(
        output.kind in ("lengths", "offsets") and output.columns == (index,) and output.level == level
        for output in layout.outputs
    )
    return level < len(column.axes) and not follows_another and not has_lengths_key


def _check_even(members: Sequence[Member], columns: Sequence[Column], level: int) -> None:
    folder_by_length: dict[int | None, str] = {}
    for member, column in zip(members, columns, strict=True):
        has_lists = column.widths[level] or column.widest[level] is not None
        if has_lists:
            folder_by_length.setdefault(column.widths[level], member.folder.shown)
    if len(folder_by_length) > 1:
        lengths = ", ".join(f"{length} in {folder}" for length, folder in folder_by_length.items())
        raise DatasetError(
            f"column {columns[0].name!r} has lists of different lengths: {lengths}.\n"
            "Materialize all with Tensor(pad=0), or keep them ragged with Tensor(ragged=True)."
        )
