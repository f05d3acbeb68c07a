"""Give files to Spark under names, and in forms, that it reads correctly, using links or repaired copies if needed."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from .._artifacts.own_files import is_scratch
from .._base.errors import JobError
from .compression import compression_of, open_bytes
from .files import is_remote, list_files
from .scratch import shared_folder

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader, SparkSession
    from pyspark.sql.types import StructType

# Values of `key=value` folders whose text would be lost if Spark read them as numbers: 007, +49, 1.10, 12E3 or 1d.
CODE = re.compile(r"[+-]?0\d.*|\+\d.*|-?\d*\.\d*0|-?[\d.]+([eE][+-]?\d+|[dDfF])")
# Spark infers compression from these suffixes.
CODECS = ("gz", "bz2", "zst", "deflate", "lz4", "snappy", "zstd", "gzip")
SPARK_READS = (None, "gz", "bz2")  # the compressions that it can read without native libraries
SMALL_BYTES = 8 << 20


@dataclass(frozen=True)
class InputFiles:
    """The files of a data source. Local ones are `Path`s below `base`, and remote ones are URIs."""

    shown: str
    base: Path | str | None
    files: Sequence[Path | str]

    @property
    def is_local(self) -> bool:
        return isinstance(self.files[0], Path)

    @property
    def is_small(self) -> bool:
        return self.is_local and sum(Path(file).stat().st_size for file in self.files) <= SMALL_BYTES

    @property
    def partitions(self) -> frozenset[str]:
        """Return the names of the partition columns, from the first file's `key=value` folders."""
        if not self.base:
            return frozenset()
        folders = str(self.files[0]).removeprefix(str(self.base)).split("/")[:-1]
        return frozenset(folder.partition("=")[0] for folder in folders if "=" in folder)

    @property
    def text_partitions(self) -> frozenset[str]:
        """Return the partition columns with a value such as 007, which Spark would change by reading it as a number."""
        folders = {folder for file in self.files for folder in str(file).split("/")[:-1]}
        pairs = (folder.partition("=") for folder in folders)
        return frozenset(name for name, _, value in pairs if CODE.fullmatch(value)) & self.partitions


@dataclass(frozen=True)
class StagedFiles:
    """Files that are ready for Spark's reader. `paths` has the path to give Spark for each input file."""

    spark: SparkSession
    inputs: InputFiles
    paths: list[str]
    base_path: str | None  # the folder below which `key=value` folders are partitions

    def reader(self) -> DataFrameReader:
        return self.spark.read.option("basePath", self.base_path) if self.base_path else self.spark.read

    def load(self, read: Callable[[DataFrameReader], DataFrame]) -> DataFrame:
        """Call `read` with a reader, such that the `text_partitions` are read as text."""
        frame = read(self.reader())
        as_text = self.inputs.text_partitions
        if not as_text:
            return frame
        return read(self.reader().schema(with_text_fields(frame.schema, as_text)))


def with_text_fields(schema: StructType, names: Collection[str]) -> StructType:
    """Return a schema in which the named fields are strings."""
    from pyspark.sql.types import StringType, StructField, StructType

    return StructType([StructField(field.name, StringType()) if field.name in names else field for field in schema])


def locate(spark: SparkSession, path: str) -> InputFiles:
    """List the files of a path or glob. Spark lists those of a remote one."""
    if not is_remote(path):
        return InputFiles(path, *list_files(path))
    listed = spark.read.format("binaryFile").load(path).inputFiles()
    files = sorted(file for file in listed if not is_scratch(file))
    if not files:
        raise JobError(f"{path} is empty. Give data with a row for each example.")
    is_folder = all(file.startswith(path.rstrip("/") + "/") for file in files)
    return InputFiles(path, path if is_folder else None, [unquote(file) for file in files])


def stage(
    spark: SparkSession, inputs: InputFiles, scratch: str, copies: Mapping[Path | str, Callable[[Path], None]]
) -> StagedFiles:
    """Make the input files readable by Spark, through links or copies in `scratch` if any of them needs that.

    `copies` maps each file that needs repair to a function that writes the repaired version to a given path.
    """
    if not inputs.is_local:
        if copies:
            raise JobError(
                f"{next(iter(copies))} is not plain UTF-8 from its first line on, and only local files are repaired. "
                "Convert it, or copy it here."
            )
        paths = [literal_path(str(file)) for file in inputs.files]
        return StagedFiles(spark, inputs, paths, str(inputs.base) if inputs.base else None)
    base = Path(str(inputs.base))
    files = list(map(Path, inputs.files))
    folder = f"file:{base}"
    names = [file.relative_to(base) for file in files]
    if copies or not all(map(_readable_as_it_is, files)):
        with shared_folder(scratch) as (staged, folder):
            made = (_link_or_copy(file, base, staged, index, copies.get(file)) for index, file in enumerate(files))
            names = [file.relative_to(staged) for file in made]
    paths = [literal_path(posixpath.join(folder, name)) for name in names]
    return StagedFiles(spark, inputs, paths, folder if inputs.partitions else None)


def _link_or_copy(file: Path, base: Path, staged: Path, index: int, repair: Callable[[Path], None] | None) -> Path:
    """Link or copy a file into `staged`, inside the same `key=value` folders that it has below `base`."""
    codec = compression_of(file)
    linked = repair is None and codec in SPARK_READS
    folders = [part.replace(":", "%3A") for part in file.parent.relative_to(base).parts if "=" in part]
    suffix = codec if linked and codec else "data"
    target = staged.joinpath(*folders, f"{index:08}.{suffix}")
    target.parent.mkdir(parents=True, exist_ok=True)
    if linked:
        os.symlink(file, target)
    elif repair:
        repair(target)
    else:
        with open_bytes(file) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return target


def _readable_as_it_is(file: Path) -> bool:
    """Return whether Spark reads a file correctly under its own name and with its own compression."""
    codec = compression_of(file)
    suffix = file.suffix[1:]
    is_named_right = suffix == codec if codec else suffix not in CODECS
    is_hidden = file.name.startswith((".", "_"))
    return codec in SPARK_READS and is_named_right and not is_hidden and ":" not in str(file)


def literal_path(path: str) -> str:
    """Escape a path's wildcard characters, since Spark treats every path as a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)
