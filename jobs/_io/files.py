"""List the local files behind a path, a folder or a glob, without Spark."""

from __future__ import annotations

import functools
import glob
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge._base.spark import is_dataframe
from tensorspan.bridge._base.storage import json_sha256

from .._artifacts.own_files import is_jobs_folder, is_scratch
from .._base.errors import JobError
from .._config.config import Config

HIDDEN_STARTS = (".", "_", "~$")
SUFFIXES = {
    "csv": "csv", "tsv": "csv", "psv": "csv", "tab": "csv",
    "json": "json", "jsonl": "json", "ndjson": "json",
    "parquet": "parquet", "pq": "parquet", "orc": "orc",
}  # fmt: skip


def is_remote(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", path)) and not path.startswith("file:")


def is_sql(path: str) -> bool:
    return path.startswith(("table:", "sql:"))


def check_exists(source: object) -> None:
    """Raise `JobError` if a source has the wrong type, or is a local path without data. Others need Spark to check."""
    if source is None or is_dataframe(source):
        return
    if not isinstance(source, str | os.PathLike):
        raise JobError(f"the data must be a Spark DataFrame or a path, not a {type(source).__name__}.")
    if (path := _local_pattern(source)) is not None:
        list_files(path)


def fingerprint(source: object, config: Config) -> str | None:
    """Return a hash that changes when the local files that a job reads do, or None if the job reads anything else."""
    vocabularies = [getattr(feature, "file", None) for feature in config.features.values()]
    sources = [source, *config.data.other_sources, *vocabularies]
    listed = []
    for path in (_local_pattern(source) for source in sources if source is not None):
        if path is None:
            return None
        listed.append([(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in list_files(path)[1]])
    return json_sha256([listed, config.data.valid, config.data.test])


def _local_pattern(source: object) -> str | None:
    """Return the source as a local path or glob, or None if it is anything else."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.fspath(source)
    return None if is_sql(path) or is_remote(path) else path


def local_path(path: str) -> Path:
    """Convert a path or a `file:` URI to a `Path`. As in Spark, %, ? and # in the URI are ordinary characters."""
    if path.startswith("file:"):
        return Path(re.sub(r"^file:(//[^/]*)?", "", path))
    return Path(os.path.expanduser(path))


def list_files(path: str) -> tuple[Path, list[Path]]:
    """Return the base folder for `key=value` partitions, and the sorted, non-empty files of a path or glob."""
    given = local_path(path)
    matches = [given] if given.exists() else _matches(given)
    if not matches:
        hint = suggestion(given.name, os.listdir(given.parent)) if given.parent.is_dir() else ""
        raise JobError(f"there is no file at {path}. {hint if hint.startswith('Did') else 'Check the path.'}")
    files = set()
    for match in matches:
        if not match.is_dir():
            files.add(match)
        for folder, folders, names in os.walk(match, followlinks=True):
            if "_delta_log" in folders:
                raise JobError(f"{folder} is a Delta table, whose files include deleted rows. Give it as table:NAME.")
            folders[:] = [name for name in folders if not _is_hidden(name) and not is_jobs_folder(Path(folder, name))]
            files |= {Path(folder, name) for name in names if not _is_hidden(name)}
    if broken := [file for file in files if not file.exists()]:
        raise JobError(f"{min(broken)} is a link to a file that is missing. Restore that file, or remove the link.")
    filled = sorted(Path(os.path.abspath(file)) for file in files if file.stat().st_size)
    if not filled:
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    base = os.path.abspath(given) if given.is_dir() else os.path.commonpath([file.parent for file in filled])
    return Path(base), filled


def _matches(pattern: Path) -> list[Path]:
    """Expand a glob. Wildcards skip what `list_files` skips in a folder: hidden names, and our jobs' own folders."""
    fixed = next((index for index, part in enumerate(pattern.parts) if glob.has_magic(part)), len(pattern.parts))
    start = Path(*pattern.parts[:fixed])
    hidden_parts = [part for part in pattern.parts[fixed:] if part.startswith(HIDDEN_STARTS)]

    @functools.cache
    def is_skipped(path: Path) -> bool:
        if path in (start, path.parent):
            return False
        if _is_hidden(path.name) and not any(fnmatchcase(path.name, part) for part in hidden_parts):
            return True
        return is_scratch(path.name) or is_skipped(path.parent) or (path.is_dir() and is_jobs_folder(path))

    matches = map(Path, glob.glob(str(pattern), recursive=True))
    return [match for match in matches if not is_skipped(match)]


def format_by_name(name: str) -> str | None:
    parts = name.lower().split(".")[1:][-2:]
    return next((SUFFIXES[part] for part in reversed(parts) if part in SUFFIXES), None)


def _is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN_STARTS) and "=" not in name
