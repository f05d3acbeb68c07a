"""Hand files to Spark under names, and in forms, that it reads correctly."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .._base.errors import JobError
from . import files as _files

# Spark reads the largest files first. This sorts rows back as they lay.
PLACE = "struct(_metadata.file_path, _metadata.file_block_start, monotonically_increasing_id()) AS place"
CODECS = ("gz", "bz2", "zst", "deflate", "lz4", "snappy", "zstd", "gzip")  # Spark goes by these suffixes


@dataclass(frozen=True)
class Located:
    """Local files are `Path`s below `base`. Remote ones are URIs, and only Spark opens them."""

    shown: str
    base: Any
    files: list[Any]

    @property
    def local(self) -> bool:
        return isinstance(self.files[0], Path)

    @property
    def partitions(self) -> frozenset[str]:
        folders = str(self.files[0]).removeprefix(str(self.base or "")).split("/")[:-1] if self.base else []
        return frozenset(folder.partition("=")[0] for folder in folders if "=" in folder)


def locate(spark: Any, path: str) -> Located:
    if not _files.is_remote(path):
        return Located(path, *_files.list_files(path))
    files = sorted(spark.read.format("binaryFile").load(path).inputFiles())
    if not files:
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    folder = all(file.startswith(path.rstrip("/") + "/") for file in files)
    return Located(path, path if folder else None, [unquote(file) for file in files])


def stage(
    spark: Any, located: Located, scratch: str, copies: Mapping[Any, Callable[[Path], None]]
) -> tuple[Any, list[str]]:
    """A reader, and the path that it should be given for each file. `copies` write repaired versions of some."""
    if not located.local:
        if copies:
            raise JobError(
                f"{next(iter(copies))} is not plain UTF-8 from its first line on, and only local files are repaired. "
                "Convert it, or copy it here."
            )
        return spark.read.option("basePath", located.base) if located.base else spark.read, list(
            map(_literal, located.files)
        )
    base, files = located.base, located.files
    if copies or not all(_readable_as_it_is(file) for file in files):
        base, files = Path(tempfile.mkdtemp(prefix="staged-", dir=scratch)), []
        for index, file in enumerate(located.files):
            codec = _files.compression_of(file)
            linked = file not in copies and codec in (None, "gz", "bz2")
            folders = [part.replace(":", "%3A") for part in file.parent.relative_to(located.base).parts if "=" in part]
            files.append(base.joinpath(*folders, f"{index:08}.{codec if linked and codec else 'data'}"))
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            if linked:
                os.symlink(file, files[-1])
            elif file in copies:
                copies[file](files[-1])
            else:
                with _files.open_bytes(file) as source, files[-1].open("wb") as target:
                    shutil.copyfileobj(source, target)
    reader = spark.read.option("basePath", f"file:{base}") if located.partitions else spark.read
    return reader, [_literal(f"file:{file}") for file in files]


def _readable_as_it_is(file: Path) -> bool:
    codec, suffix = _files.compression_of(file), file.suffix[1:]
    named_right = codec == suffix if codec else suffix not in CODECS
    return (
        named_right and codec in (None, "gz", "bz2") and not file.name.startswith((".", "_")) and ":" not in str(file)
    )


def _literal(path: str) -> str:
    """Spark takes every path for a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)
