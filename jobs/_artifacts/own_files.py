"""Tell the files that jobs write from users' files. Only the former are ever deleted, and only the latter are input."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from tensorspan.bridge._base.errors import DamagedError
from tensorspan.bridge._base.storage import Folder

from .records import PreparedRecord, StartedRecord, read_record

# Maps a regular expression for names in a folder to the layout of such a subfolder, or to None for a file.
Layout: TypeAlias = Mapping[str, "Layout | None"]

PREPARING = "preparing"  # an empty marker file that exists while the ETL runs
TEMPORARY = re.compile(r"[0-9a-f]{32}\.tmp")  # a file that was being published when a job was killed
SCRATCH_PREFIX = ".tensorspan-scratch-"  # hidden from Spark, pyarrow and a shell's wildcards

ALL_CONTENTS: Layout = {}  # a folder that we gave a random name, which is deleted with all its contents
DATASET: Layout = {r"manifest\.json": None, r"data-[0-9a-f]{32}": ALL_CONTENTS}
TRANSFORM: Layout = {r"features\.json|(vocabulary|label-sums)-\d+\.arrow": None, TEMPORARY.pattern: None}
PREPARED: Layout = {
    rf"prepared\.json|counted-rows\.bin|{PREPARING}|{TEMPORARY.pattern}": None,
    "train|valid|test|refit|users|histories|times|item_features|user_features": DATASET,
    "features": TRANSFORM,
    rf"{re.escape(SCRATCH_PREFIX)}.*": ALL_CONTENTS,
}
MAILBOX_FOLDER: Layout = {"[0-9a-f]{32}": ALL_CONTENTS}
OUTPUT: Layout = {
    **PREPARED,
    r"started\.json|failed|fitted\.json|weights\.safetensors": None,
    "data": PREPARED,
    "workers": MAILBOX_FOLDER,
}


def is_scratch(path: str) -> bool:
    """Return whether the path is one of our scratch folders, or lies inside one."""
    return f"/{SCRATCH_PREFIX}" in f"/{path}"


def is_jobs_folder(path: Path) -> bool:
    """Return whether a local folder holds a run or prepared data, finished or not."""
    for kind in (StartedRecord, PreparedRecord):
        if os.path.isfile(path / kind.FILE):
            with open(path / kind.FILE, "rb") as file:
                if f'"{kind.FORMAT}"'.encode() in file.read(100):
                    return True
    marker = path / PREPARING
    return os.path.isfile(marker) and os.path.getsize(marker) == 0


def is_link(folder: Folder) -> bool:
    return folder.local and os.path.islink(folder.root)


def prepared_files(folder: Folder) -> Iterator[str]:
    """Yield the paths of the prepared data's files, relative to its folder."""
    return _files(folder, _prepared_layout(folder))


def discard_output(folder: Folder) -> None:
    """Delete what a job or a saved model had written when it failed. The folder itself stays."""
    _discard(folder, OUTPUT)


def discard_prepared(folder: Folder) -> None:
    """Delete prepared data, complete or not, and its folder if nothing else is in it."""
    if not is_link(folder):
        layout = _prepared_layout(folder)
        # The record goes first, so that an interrupted deletion doesn't leave data that looks complete.
        folder.discard(PreparedRecord.FILE)
        _discard_with_folder(folder, layout)


def discard_transform(folder: Folder) -> None:
    _discard_with_folder(folder, TRANSFORM)


def discard_mailboxes(folder: Folder) -> None:
    _discard_with_folder(folder, MAILBOX_FOLDER)


def _prepared_layout(folder: Folder) -> Layout:
    """Return the layout `PREPARED`, plus any other datasets that the folder's record names."""
    try:
        sets = read_record(folder, PreparedRecord).sets if folder.exists(PreparedRecord.FILE) else {}
    except DamagedError:
        return PREPARED
    return {**PREPARED, **{re.escape(name): DATASET for name in sets}}


def _discard_with_folder(folder: Folder, layout: Layout) -> None:
    if is_link(folder) or not folder.exists():
        return
    if layout is not ALL_CONTENTS:
        _discard(folder, layout)
    if layout is ALL_CONTENTS or not folder.list():
        folder.discard("", folder=True)


def _discard(folder: Folder, layout: Layout) -> None:
    for name, sublayout in _entries(folder, layout):
        if sublayout is None:
            folder.discard(name)
        else:
            _discard_with_folder(folder.child(name), sublayout)


def _files(folder: Folder, layout: Layout) -> Iterator[str]:
    for name, sublayout in _entries(folder, layout):
        if sublayout is None:
            yield name
        else:
            child = folder.child(name)
            nested = child.files() if sublayout is ALL_CONTENTS else _files(child, sublayout)
            yield from (f"{name}/{file}" for file in nested)


def _entries(folder: Folder, layout: Layout) -> Iterator[tuple[str, Layout | None]]:
    """Yield the name of each entry of the folder that matches the layout, with that entry's own layout."""
    for entry in folder.list():
        for pattern, sublayout in layout.items():
            if re.fullmatch(pattern, entry.base_name) and entry.is_file == (sublayout is None):
                yield entry.base_name, sublayout
                break
