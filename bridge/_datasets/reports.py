"""Build a dataset's manifest from the reports of the tasks that wrote its files."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._base.cache import DataFile
from .._base.errors import DatasetError, ElementError, RowLocation
from .._base.storage import Folder, json_sha256
from .._convert.extract import uneven_lengths_error
from .._convert.layout import Extent, Extents, Layout, Output, merge_extents
from .._convert.pixels import other_size_message
from .checksum import combine_checksums, stream_checksums
from .manifest import Manifest, layout_to_json
from .write import PROBE


def manifest_of(layout: Layout, reports: list[dict[str, Any]]) -> Manifest:
    """Merge the reports, which are in row order. Raises `ConversionError` if lengths that must be equal differ."""
    files: list[DataFile] = []
    extents: Extents = {}
    even: dict[tuple[int, int], tuple[int, RowLocation]] = {}
    rows = 0
    _check_image_sizes(layout, reports)
    for report in reports:
        for column, level, length, *location in report["even"]:
            first = even.setdefault((column, level), (length, RowLocation(*location)))
            if first[0] != length:
                raise uneven_lengths_error(layout.columns[column].name, first, (length, RowLocation(*location)))
        merge_extents(extents, {(column, level): Extent(n, rows + row) for column, level, n, row in report["extents"]})
        files += [DataFile(*file) for file in report["files"]]
        rows += sum(file[1] for file in report["files"])
    layout = layout.settled(extents)
    layout = replace(layout, outputs=tuple(_with_image_size(output, even) for output in layout.outputs))
    if rows:
        layout.check_shapes()
    sums = combine_checksums((report["sums"] for report in reports), stream_checksums(layout.no_rows()))
    return Manifest(layout, tuple(files), json_sha256([layout_to_json(layout), rows, sums]))


def _check_image_sizes(layout: Layout, reports: list[dict[str, Any]]) -> None:
    """Raise `ConversionError` if the tasks found different sizes of images, which they report as two even levels."""
    for column in (output.columns[0] for output in layout.outputs if output.kind == "image"):
        first_size = None
        for report in reports:
            if levels := [entry for entry in report["even"] if entry[0] == column]:
                (_, _, height, *location), (_, _, width, *_) = levels
                first_size = first_size or (height, width)
                if (height, width) != first_size:
                    error = ElementError(0, *other_size_message((height, width), first_size))
                    raise error.at(layout.columns[column].name, RowLocation(*location))


def _with_image_size(output: Output, even: dict[tuple[int, int], tuple[int, RowLocation]]) -> Output:
    column = output.columns[0]
    if output.kind != "image" or output.shape is None or (column, 0) not in even:
        return output
    return replace(output, shape=(even[column, 0][0], even[column, 1][0], output.shape[-1]))


def keep_only_manifest_files(folder: Folder, write_folder: str, manifest: Manifest, sync: bool) -> None:
    """Check that the driver sees the manifest's files, and delete those of failed and speculative task attempts."""
    sizes = {f"{write_folder}/{entry.base_name}": entry.size for entry in folder.list(write_folder)}
    for file in manifest.files:
        if sizes.pop(file.path, None) != file.bytes:
            raise DatasetError(
                f"an executor wrote {folder.show(file.path)}, and the driver doesn't see it whole.\n"
                "Give a path that all machines share, and that no other job is writing."
            )
        if sync:  # The old files are about to be deleted, so the new ones must survive a power cut.
            folder.sync(file.path)
    for name in sizes:
        if not name.endswith(PROBE):
            folder.discard(name)
