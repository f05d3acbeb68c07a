"""Open datasets by their paths, or by glob patterns."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from .._base.cache import cache_at
from .._base.errors import DatasetError
from .._base.storage import FileSystem, Folder, folder_at
from .concatenation import single_member
from .dataset import Dataset
from .manifest import NAME, read_manifest
from .views.stored import Stored

WILDCARD = re.compile(r"[*?\[]")
MANIFEST_THREADS = 16  # Threads that read manifests, since an object store is slow to answer.

Path = str | os.PathLike[str]


def open(
    path: Path | Sequence[Path],
    *,
    filesystem: FileSystem | None = None,
    cache: Path | None = None,
    cache_size: int | None = None,
) -> Dataset:
    """Open a stored dataset, or several as one. It needs no Spark.

    Args:
        path: A folder, a URI, or a path on `filesystem`. A list of paths, or a pattern such as `"days/*"`, gives those
            datasets' rows one after another, and copies nothing. A pattern's matches are sorted by name.
        filesystem: A file system of pyarrow or fsspec.
        cache: The local folder through which remote files are read. The default is `$TENSORSPAN_CACHE`, a container's
            local folder, or `~/.cache/tensorspan`.
        cache_size: The most bytes that the cache holds, by default 16 GiB.

    Returns:
        The dataset, open for reading.

    Raises:
        DatasetError: If a path holds no complete dataset or is given twice, or if the datasets' keys don't match.

    Examples:
        >>> _ = bridge.materialize(pa.table({"x": [1, 2, 3]}), "days/01")
        >>> _ = bridge.materialize(pa.table({"x": [4]}), "days/02")
        >>> [batch["x"].tolist() for batch in bridge.open("days/*").batches(2)]
        [[1, 2], [3, 4]]
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    with ThreadPoolExecutor(MANIFEST_THREADS, "tensorspan-open") as pool:
        patterns = [folder_at(each, filesystem) for each in paths]
        folders = [folder for matches in pool.map(_matches, patterns) for folder in matches]
        _check_no_duplicates(folders)
        manifests = list(pool.map(read_manifest, folders))
    return Dataset(Stored(list(map(single_member, folders, manifests)), cache_at(cache, cache_size)))


def _check_no_duplicates(folders: Sequence[Folder]) -> None:
    if not folders:
        raise DatasetError("the list of paths is empty. Name a dataset's folder.")
    seen: dict[tuple[str, str], Folder] = {}
    for folder in folders:
        identity = (folder.fs.type_name, os.path.realpath(folder.root) if folder.local else folder.root)
        if first := seen.get(identity):
            other_name = "" if first.shown == folder.shown else f", also as {first.shown}"
            raise DatasetError(f"{folder.shown} is named twice{other_name}, which would double its rows. Name it once.")
        seen[identity] = folder


def _matches(pattern: Folder) -> list[Folder]:
    """Expand a glob pattern to folders. A path without wildcards, or one that holds a dataset, is taken literally."""
    if not WILDCARD.search(pattern.root) or pattern.exists(NAME):
        return [pattern]
    names = pattern.root.split("/")
    first = next(index for index, name in enumerate(names) if WILDCARD.search(name))
    shown = pattern.shown.split("/")
    shared = min(len(names) - first, len(shown))  # A relative path may be shown with fewer parts.
    start = Folder(pattern.fs, "/".join(names[:first]), "/".join(shown[: len(shown) - shared]) or ".")
    folders = list(_matching_subfolders(start, names[first:]))
    if not folders:
        raise DatasetError(f"no folder matches {pattern.shown}. Check the pattern.")
    return folders


def _matching_subfolders(folder: Folder, names: Sequence[str]) -> Iterator[Folder]:
    """Yield the folders under `folder` that match the path components `names`.

    A folder with that literal name takes precedence. As in a shell, a wildcard skips hidden folders.
    """
    if not names:
        yield folder
        return
    name, *rest = names
    if folder.exists(name):
        yield from _matching_subfolders(folder.child(name), rest)
    elif WILDCARD.search(name):
        subfolders = sorted(entry.base_name for entry in folder.list() if not entry.is_file)
        for entry in subfolders:
            if fnmatchcase(entry, name) and not entry.startswith("."):
                yield from _matching_subfolders(folder.child(entry), rest)
