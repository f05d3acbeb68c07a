"""A dataset's manifest, which lists its columns and files. docs/datasets.md specifies the format."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from typing import Any

from .._base.cache import DataFile
from .._base.errors import DatasetError
from .._base.storage import Folder
from .._convert.layout import Column, Layout, Output

NAME = "manifest.json"
FORMAT = "tensorspan.dataset"
VERSION = 2
VERSION_WITHOUT_IMAGES = 1  # Version 2 only adds images, so other datasets stay readable by earlier releases.
WRITE_FOLDER = re.compile(r"data-[0-9a-f]{32}")
FILE_PATH = re.compile(WRITE_FOLDER.pattern + r"/[0-9a-f-]+\.arrow")


@dataclass(frozen=True)
class Manifest:
    layout: Layout
    files: tuple[DataFile, ...]
    digest: str

    def to_json(self) -> dict[str, Any]:
        has_images = any(output.kind == "image" for output in self.layout.outputs)
        return {
            "format": FORMAT,
            "version": VERSION if has_images else VERSION_WITHOUT_IMAGES,
            "rows": sum(file.rows for file in self.files),
            "digest": self.digest,
            **layout_to_json(self.layout),
            "files": [file._asdict() for file in self.files],
        }


def layout_to_json(layout: Layout) -> dict[str, Any]:
    columns = [asdict(column) | {"pad": column.pad.hex()} for column in layout.columns]
    for column in columns:
        del column["follows"]  # It is only needed until the widths are known.
    return {"columns": columns, "outputs": [asdict(output) for output in layout.outputs]}


def is_manifest(folder: Folder) -> bool:
    """Return whether the folder has a dataset's manifest, even a damaged one. Other programs use that name too."""
    if not folder.exists(NAME):
        return False
    if f'"{FORMAT}"'.encode() in folder.read(NAME):
        return True
    others = [entry.base_name for entry in folder.list() if entry.base_name != NAME]
    return bool(others) and all(map(WRITE_FOLDER.fullmatch, others))


def read_manifest(folder: Folder) -> Manifest:
    where = folder.show(NAME)
    if not folder.exists(NAME):
        if not folder.exists():
            raise DatasetError(f"there is no dataset at {folder.shown}: no such folder. Check the path.")
        raise DatasetError(
            f"{where} is missing, so this is not a dataset, or its write never finished. "
            "Check the path, or materialize it again."
        )

    def check_paths(body: dict[str, Any]) -> None:
        for file in body["files"]:
            if not FILE_PATH.fullmatch(file["path"]):
                raise DatasetError(
                    f"{where} names {file['path']!r}, which is outside its data folders. It is not read."
                )

    body = folder.read_json(NAME, FORMAT, VERSION, check_paths)
    files = tuple(DataFile(**file) for file in body["files"])

    def tuples(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}

    columns = tuple(Column(**tuples(entry | {"pad": bytes.fromhex(entry["pad"])})) for entry in body["columns"])
    return Manifest(Layout(columns, tuple(Output(**tuples(entry)) for entry in body["outputs"])), files, body["digest"])
