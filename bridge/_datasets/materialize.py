"""Write a dataset atomically, so that it exists either whole or not at all."""

from __future__ import annotations

import functools
import json
import os
import uuid
import warnings

import pyarrow.fs as pafs

from .._base.cache import cache_at
from .._base.errors import DatasetError, PaddingWarning
from .._base.progress import spark_progress
from .._base.spark import is_dataframe
from .._base.storage import FileSystem, Folder, folder_at
from .._convert.leaf import Defaults
from .._convert.plan import Plan, make_plan
from .._convert.spec import Spec
from .._sources.opening import open_source
from .._sources.source import Rows, Source
from . import manifest as _manifest
from .concatenation import single_member
from .dataset import Dataset
from .manifest import WRITE_FOLDER, Manifest, is_manifest
from .reports import keep_only_manifest_files, manifest_of
from .views.stored import Stored
from .write import PROBE, write_rows


def materialize(
    source: Rows,
    path: str | os.PathLike[str],
    spec: Spec = None,
    *,
    overwrite: bool = False,
    fill: object = None,
    pad: object = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Convert `source` as `to_numpy` would, and store the arrays as a dataset.

    Args:
        source: A Spark DataFrame, or any other source that `to_numpy` takes.
        path: The dataset's folder. Spark's executors write the files, so all of them must see it: a shared folder, a
            URI, or a path on `filesystem`.
        spec: The arrays to store, as a list of columns or a dict of name to `Tensor`. The default is all columns.
        overwrite: Whether to replace a dataset at `path`. The old one stays until the new one is complete.
        fill: The value that replaces a null, for tensors that have no `fill` of their own.
        pad: The value that short lists are padded with, for tensors that have no `pad` of their own.
        filesystem: A file system of pyarrow or fsspec.

    Returns:
        The new dataset, open for reading.

    Raises:
        ConversionError: If a column or a value has no exact tensor form.
        DatasetError: If `path` is occupied or can't be written, or if another writer is using it.

    Examples:
        >>> dataset = bridge.materialize(spark.range(100), "numbers")
        >>> len(dataset), dataset[10:13]["id"].tolist()
        (100, [10, 11, 12])
    """
    opened = open_source(source, spec)
    folder = folder_at(path, filesystem)
    plan = make_plan(opened.schema, spec, Defaults(fill, pad, keeps_files=True))
    _check_target(folder, overwrite)
    folder.make("")
    with (
        folder.locked(_concurrent_write_error(folder)) as is_locked,
        spark_progress("writing", source.sparkSession if is_dataframe(source) else None),
    ):
        manifest = _write(opened, plan, folder, overwrite, is_locked)
    dataset = Dataset(Stored([single_member(folder, manifest)], cache_at(None, None)))
    if outlier := dataset._outlier():
        warnings.warn(
            f"column {outlier.column!r} has a length of {outlier.length:,} at row {outlier.row}, far more than in "
            "other rows, and every row of every batch will be padded to that. Keep it unpadded with "
            "Tensor(ragged=True), or cut it with Tensor(shape=(length,), pad=0, truncate='end').",
            PaddingWarning,
            stacklevel=2,
        )
    return dataset


def _write(source: Source, plan: Plan, folder: Folder, overwrite: bool, is_locked: bool) -> Manifest:
    """Write the data files into a new subfolder, publish the manifest, and delete the files of earlier writes.

    Without a lock, a live writer can't be told from a dead one. So each writer deletes the probe files of the writes
    that it finds, whose data it will delete, and a writer that has lost its probe doesn't publish.
    """
    replacing = _check_target(folder, overwrite)
    write_folder = f"data-{uuid.uuid4().hex}"
    probe = f"{write_folder}/{PROBE}"
    folder.make(write_folder)
    with folder.create(probe):
        pass
    try:
        names = (entry.base_name for entry in folder.list())
        earlier = [name for name in names if WRITE_FOLDER.fullmatch(name) and name != write_folder]
        if not is_locked:
            for name in earlier:
                folder.discard(f"{name}/{PROBE}")
        elif not replacing:
            _discard(folder, earlier)
        reports = source.run_in_tasks(
            plan.paths, functools.partial(write_rows, plan=plan, folder=folder, write_folder=write_folder)
        )
        manifest = manifest_of(plan.layout, [json.loads(report) for report in reports])
        keep_only_manifest_files(folder, write_folder, manifest, sync=replacing)
        if not folder.exists(probe) or (not overwrite and folder.exists(_manifest.NAME)):
            raise _concurrent_write_error(folder)
    except BaseException as error:
        lost_race = isinstance(error, DatasetError) and not is_locked and not folder.exists(probe)
        _discard(folder, [write_folder])
        if lost_race:
            raise _concurrent_write_error(folder) from error
        raise
    folder.write_json(_manifest.NAME, manifest.to_json(), write_folder)
    if manifest.files:  # An object store has no empty folders, so a dataset without files keeps its probe.
        folder.discard(probe)
    _discard(folder, earlier)
    return manifest


def _concurrent_write_error(folder: Folder) -> DatasetError:
    return DatasetError(
        f"another writer is at work in {folder.shown}, or has made a dataset there meanwhile. "
        "Nothing of this call is stored. Try again later, or choose another path."
    )


def _check_target(folder: Folder, overwrite: bool) -> bool:
    """Return whether the folder holds a dataset. Raises `DatasetError` unless it is safe to write there."""
    if folder.info().type == pafs.FileType.File:
        raise DatasetError(f"{folder.shown} is a file. Name a folder for the dataset.")
    if is_manifest(folder):
        if not overwrite:
            raise DatasetError(f"{folder.shown} holds a dataset. Pass overwrite=True, or choose another path.")
        return True
    for entry in folder.list():
        if not WRITE_FOLDER.fullmatch(entry.base_name) and entry.base_name not in (".DS_Store", "lost+found"):
            raise DatasetError(
                f"{folder.shown} holds {entry.base_name!r} and is not a dataset, so nothing is written there. "
                "Choose a new or empty folder."
            )
    return False


def _discard(folder: Folder, names: list[str]) -> None:
    for name in names:
        folder.discard(name, folder=True)
