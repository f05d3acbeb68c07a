"""Give files to Spark under names, and in forms, that it reads correctly, using links or repaired copies if needed."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from .._artifacts.own_files import is_scratch
from .._base.errors import JobError
from . import files as _files
from .scratch import shared_folder

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader, SparkSession

# Spark reads the largest files first. Sorting by this column restores the order of the files and their rows.
ROW_POSITION = "struct(_metadata.file_path, _metadata.file_block_start, monotonically_increasing_id()) AS place"
CORRUPT = "tensorspan_corrupt"  # the column in which Spark puts a malformed record
CODE = re.compile(r"[+-]?0\d.*|\+\d.*|-?\d*\.\d*0|-?[\d.]+([eE][+-]?\d+|[dDfF])")
# Spark infers compression from these suffixes.
CODECS = ("gz", "bz2", "zst", "deflate", "lz4", "snappy", "zstd", "gzip")
SMALL_BYTES = 8 << 20


@dataclass(frozen=True)
class InputFiles:
    """The files of a data source. Local ones are `Path`s below `base`, and remote ones are URIs."""

    shown: str
    base: Path | str | None
    files: Sequence[Path | str]

    @property
    def local(self) -> bool:
        return isinstance(self.files[0], Path)

    @property
    def is_small(self) -> bool:
        return self.local and sum(Path(file).stat().st_size for file in self.files) <= SMALL_BYTES

    @property
    def partitions(self) -> frozenset[str]:
        """Return the names of the partition columns, from the first file's `key=value` folders."""
        folders = str(self.files[0]).removeprefix(str(self.base or "")).split("/")[:-1] if self.base else []
        return frozenset(folder.partition("=")[0] for folder in folders if "=" in folder)

    @property
    def coded_partitions(self) -> frozenset[str]:
        """Return the partition columns with a value such as 007, which Spark would change by reading it as a number."""
        folders = {folder for file in self.files for folder in str(file).split("/")[:-1]}
        pairs = (folder.partition("=") for folder in folders)
        return frozenset(name for name, _, value in pairs if CODE.fullmatch(value)) & self.partitions


@dataclass(frozen=True)
class StagedFiles:
    """Files that are ready for Spark's reader. `paths` has the path to give Spark for each input file."""

    spark: SparkSession
    options: Mapping[str, str]
    paths: list[str]
    coded_partitions: frozenset[str]

    def reader(self) -> DataFrameReader:
        return self.spark.read.options(**self.options)

    def load(self, read: Callable[[DataFrameReader], DataFrame]) -> DataFrame:
        """Call `read` with a reader, such that the `coded_partitions` are read as text."""
        from pyspark.sql import types as T

        frame = read(self.reader())
        if not self.coded_partitions:
            return frame
        fields = [T.StructField(f.name, T.StringType()) if f.name in self.coded_partitions else f for f in frame.schema]
        return read(self.reader().schema(T.StructType(fields)))


def locate(spark: SparkSession, path: str) -> InputFiles:
    """List the files of a path or glob. Spark lists those of a remote one."""
    if not _files.is_remote(path):
        return InputFiles(path, *_files.list_files(path))
    listed = spark.read.format("binaryFile").load(path).inputFiles()
    files = sorted(file for file in listed if not is_scratch(file))
    if not files:
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    folder = all(file.startswith(path.rstrip("/") + "/") for file in files)
    return InputFiles(path, path if folder else None, [unquote(file) for file in files])


def stage(
    spark: SparkSession, located: InputFiles, scratch: str, copies: Mapping[Path | str, Callable[[Path], None]]
) -> StagedFiles:
    """Make the input files readable by Spark, through links or copies in `scratch` if any of them needs that.

    `copies` maps each file that needs repair to a function that writes the repaired version to a given path.
    """
    if not located.local:
        if copies:
            raise JobError(
                f"{next(iter(copies))} is not plain UTF-8 from its first line on, and only local files are repaired. "
                "Convert it, or copy it here."
            )
        options = {"basePath": str(located.base)} if located.base else {}
        return StagedFiles(
            spark, options, [literal_path(str(file)) for file in located.files], located.coded_partitions
        )
    base = Path(str(located.base))
    files = list(map(Path, located.files))
    folder = f"file:{base}"
    names = [file.relative_to(base) for file in files]
    if copies or not all(map(_readable_as_it_is, files)):
        with shared_folder(scratch) as (staged, folder):
            made = (_staged(file, base, staged, index, copies.get(file)) for index, file in enumerate(files))
            names = [file.relative_to(staged) for file in made]
    options = {"basePath": folder} if located.partitions else {}
    paths = [literal_path(posixpath.join(folder, name)) for name in names]
    return StagedFiles(spark, options, paths, located.coded_partitions)


def _staged(file: Path, base: Path, staged: Path, index: int, repair: Callable[[Path], None] | None) -> Path:
    """Link or copy a file into `staged`, inside the same `key=value` folders that it has below `base`."""
    codec = _files.compression_of(file)
    linked = repair is None and codec in (None, "gz", "bz2")
    folders = [part.replace(":", "%3A") for part in file.parent.relative_to(base).parts if "=" in part]
    suffix = codec if linked and codec else "data"
    target = staged.joinpath(*folders, f"{index:08}.{suffix}")
    target.parent.mkdir(parents=True, exist_ok=True)
    if linked:
        os.symlink(file, target)
    elif repair:
        repair(target)
    else:
        with _files.open_bytes(file) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return target


def _readable_as_it_is(file: Path) -> bool:
    """Return whether Spark reads a file correctly under its own name and with its own compression."""
    codec = _files.compression_of(file)
    suffix = file.suffix[1:]
    named_right = codec == suffix if codec else suffix not in CODECS
    return (
        named_right and codec in (None, "gz", "bz2") and not file.name.startswith((".", "_")) and ":" not in str(file)
    )


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(text: str) -> str:
    """Return a SQL expression for a string. It is written as hex bytes, so it needs no escaping."""
    return f"CAST(X'{text.encode().hex()}' AS STRING)"


def literal_path(path: str) -> str:
    """Escape a path's wildcard characters, since Spark treats every path as a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)
