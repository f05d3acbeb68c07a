"""From paths and patterns to an open dataset."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from .._base.errors import DatasetError
from .._base.storage import FileSystem, Folder, folder_at
from .cache import cache_at
from .concatenation import join, single_member
from .dataset import Dataset
from .manifest import NAME, read_manifest

WILDCARD = re.compile(r"[*?\[]")
READERS = 16  # of manifests, since a store takes long to answer

Path = str | os.PathLike[str]


def open(
    path: Path | Sequence[Path],
    *,
    filesystem: FileSystem | None = None,
    cache: Path | None = None,
    cache_size: int | None = None,
) -> Dataset:
    """Open the dataset in a folder, at a URI, or on `filesystem`. It needs no Spark. Raises `DatasetError`.

    A list of paths, or a pattern such as `"days/*"`, gives those datasets' rows one after another, and copies nothing.
    A pattern's matches come in the order of their names.

    Remote files are read through the folder `cache` (default: `$TENSORSPAN_CACHE`, a container's local folder, or
    `~/.cache/tensorspan`), which holds at most `cache_size` bytes (default: 16 GiB).

    Examples:
        >>> _ = bridge.materialize(pa.table({"x": [1, 2, 3]}), "days/01")
        >>> _ = bridge.materialize(pa.table({"x": [4]}), "days/02")
        >>> [batch["x"].tolist() for batch in bridge.open("days/*").batches(2)]
        [[1, 2], [3, 4]]
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    with ThreadPoolExecutor(READERS, "tensorspan-open") as pool:
        given = [folder_at(each, filesystem) for each in paths]
        folders = [folder for matches in pool.map(_matches, given) for folder in matches]
        _check_each_once(folders)
        manifests = list(pool.map(read_manifest, folders))
    copies = cache_at(cache, cache_size)
    if len(folders) == 1:
        return Dataset(folders[0], manifests[0], copies)
    manifest, members = join(list(map(single_member, folders, manifests)))
    return Dataset(folders[0], manifest, copies, members)


def _check_each_once(folders: Sequence[Folder]) -> None:
    if not folders:
        raise DatasetError("the list of paths is empty. Name a dataset's folder.")
    seen: dict[tuple[str, str], Folder] = {}
    for folder in folders:
        place = (folder.fs.type_name, os.path.realpath(folder.root) if folder.local else folder.root)
        if first := seen.get(place):
            other_name = "" if first.shown == folder.shown else f", also as {first.shown}"
            raise DatasetError(f"{folder.shown} is named twice{other_name}, which would double its rows. Name it once.")
        seen[place] = folder


def _matches(pattern: Folder) -> list[Folder]:
    if not WILDCARD.search(pattern.root) or pattern.exists(NAME):
        return [pattern]
    names = pattern.root.split("/")
    first = next(index for index, name in enumerate(names) if WILDCARD.search(name))
    shown = pattern.shown.split("/")
    shared = min(len(names) - first, len(shown))  # a relative path shows less than that
    start = Folder(pattern.fs, "/".join(names[:first]), "/".join(shown[: len(shown) - shared]) or ".")
    found = list(_below(start, names[first:]))
    if not found:
        raise DatasetError(f"no folder matches {pattern.shown}. Check the pattern.")
    return found


def _below(folder: Folder, names: Sequence[str]) -> Iterator[Folder]:
    """A folder that really has such a name wins. As in a shell, a wildcard passes hidden ones over."""
    if not names:
        yield folder
        return
    name, *rest = names
    if folder.exists(name):
        yield from _below(folder.child(name), rest)
    elif WILDCARD.search(name):
        inside = sorted(entry.base_name for entry in folder.list() if not entry.is_file)
        for entry in inside:
            if fnmatchcase(entry, name) and not entry.startswith("."):
                yield from _below(folder.child(entry), rest)
