"""`prepare`: data in, a folder that trains without Spark out."""

from __future__ import annotations

import os
from typing import Any

from tensorspan.bridge._source import is_dataframe
from tensorspan.bridge._storage import Folder, folder_at
from tensorspan.bridge.features._fit import check_references

from . import _files
from ._config import Config, ConfigLike, read_config
from ._console import Console
from ._errors import JobError
from ._output import check_unused, claimed, scratch_in
from ._session import spark_for


def prepare(source: Any, out: str | os.PathLike[str], config: ConfigLike = None, *, master: str | None = None, progress: bool = False) -> None:
    """Read, split, fit features and store the train, valid and test sets in the new folder `out`.

    `source` is a Spark DataFrame, a file, a folder, a glob, `table:NAME`, `sql:QUERY`, or None for the config's
    `[data] path`. `config` is a TOML path or a dict. The active Spark session is used, or else one is started
    on `master`. Raises `JobError`, or the bridge's errors.
    """
    settings, folder = read_config(config), folder_at(out)
    check_unused(folder)
    source = checked_source(source, settings)
    with claimed(folder):
        prepare_into(source, folder, settings, master, Console(progress))


def checked_source(source: Any, config: Config) -> Any:
    """Refuse what is wrong before Spark starts."""
    source = config.data.path if source is None else source
    if source is None:
        raise JobError("no data was given. Name it, or set path under [data] in the config.")
    for data in (source, config.data.valid, config.data.test):
        check_exists(data)
    if config.data.label is None:
        raise JobError("no label was given. Name its column with --label, or set label under [data] in the config.")
    if config.data.valid and config.given.get("split", {}).keys() - {"negatives"}:
        raise JobError("with --valid no rows are split off, so [split] can't apply. Remove one of the two.")
    return source


def check_exists(source: Any) -> None:
    if source is None or is_dataframe(source):
        return
    if not isinstance(source, str | os.PathLike):
        raise JobError(f"the data must be a Spark DataFrame or a path, not a {type(source).__name__}.")
    path = os.fspath(source)
    if not path.startswith(("table:", "sql:")) and not _files.is_remote(path):
        _files.list_files(path)


def prepare_into(source: Any, folder: Folder, config: Config, master: str | None, console: Console) -> None:
    console.say(f"reading {'the DataFrame' if is_dataframe(source) else source}")
    folder.make("")
    with spark_for([source, config.data.valid, config.data.test], master) as spark, scratch_in(folder) as scratch:
        from ._etl import run_etl

        run_etl(spark, source, folder, scratch, config, console)
