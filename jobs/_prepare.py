"""Turn raw data into a prepared folder, from which a model trains without Spark."""

from __future__ import annotations

import os

from tensorspan.bridge._base.progress import spark_progress
from tensorspan.bridge._base.spark import is_dataframe
from tensorspan.bridge._base.storage import Folder, folder_at

from ._artifacts.output import check_unused, claim_folder
from ._artifacts.own_files import PREPARING
from ._artifacts.prepared import open_prepared
from ._artifacts.run import StoredRun
from ._assembly.long_rows import check_long_rows
from ._base.console import Console
from ._base.errors import JobError
from ._config.config import Config, ConfigLike, read_config
from ._config.settings import Split
from ._io.files import check_exists
from ._io.scratch import scratch_in
from ._io.session import spark_for
from ._io.table import DataSource
from ._io.views import frames_as_views
from ._run import Run, stored_run
from ._tasks.checks import check_config
from ._tasks.inheritance import inherited_config, warn_of_new_rows
from ._tasks.registry import task_of


def prepare(
    source: DataSource | None,
    out: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    init_from: Run | str | os.PathLike[str] | None = None,
    master: str | None = None,
    progress: bool | None = None,
) -> None:
    """Read and split the data, fit its features, and store the train, valid and test sets.

    Args:
        source: A Spark DataFrame, a file, a folder, a glob, `table:NAME` or `sql:QUERY`. None stands for the config's
            `[data] path`.
        out: A new or empty folder for the prepared data.
        config: The path of a TOML file, or a dict of the same sections.
        init_from: An earlier run, or its folder. Its features are extended, instead of fitting new ones.
        master: The master URL on which to start a Spark session, if none is active.
        progress: Whether to print progress. By default only a notebook does.

    Raises:
        JobError: If the config or the data is invalid, or `out` is in use.
        FeatureError: If a feature can't be fitted to its column.
        ConversionError: If a column can't be converted to tensors.
        DatasetError: If a folder can't be read or written.

    Examples:
        >>> frame = spark.sql("SELECT id % 4 AS shop, id % 3 = 0 AS clicked FROM range(400)")
        >>> jobs.prepare(frame, "prepared", {"data": {"label": "clicked"}})
        >>> sum(len(bridge.open(f"prepared/{name}")) for name in ("train", "valid", "test"))
        400
    """
    with frames_as_views(config) as tables:
        _prepare(source, folder_at(out), tables, init_from, master, Console(progress))


def _prepare(
    source: DataSource | None,
    folder: Folder,
    config: ConfigLike,
    init_from: Run | str | os.PathLike[str] | None,
    master: str | None,
    console: Console,
) -> None:
    if init_from is None:
        parent = None
        job_config = read_config(config)
    else:
        parent = stored_run(init_from)
        job_config = inherited_config(parent, config, None)
    check_unused(folder)
    source = checked_source(source, job_config)
    with claim_folder(folder):
        prepare_into(source, folder, job_config, parent, master, console)
        prepared = open_prepared(folder)
        check_long_rows(prepared, console)
        if parent:
            warn_of_new_rows(parent, prepared, console)


def checked_source(source: DataSource | None, config: Config) -> DataSource:
    """Return the source, by default `[data] path`, after the checks of it and of the config that need no Spark."""
    source = config.data.path if source is None else source
    if source is None:
        raise JobError("no data was given. Name it, or set path under [data] in the config.")
    for data in (source, *config.data.other_sources):
        check_exists(data)
    check_config(config)
    if config.data.valid and config.split != Split(negatives=config.split.negatives):
        raise JobError("with --valid no rows are split off, so [split] can't apply. Remove one of the two.")
    return source


def prepare_into(
    source: DataSource,
    folder: Folder,
    config: Config,
    parent: StoredRun | None,
    master: str | None,
    console: Console,
) -> None:
    """Run the ETL into `folder`. A marker file identifies the folder as unfinished until the ETL has ended."""
    console.say(f"reading {'the DataFrame' if is_dataframe(source) else source}")
    folder.make("")
    folder.publish(PREPARING, b"")
    with (
        spark_for([source, *config.data.other_sources], master) as spark,
        scratch_in(spark, folder.root if folder.local else folder.shown) as scratch,
        spark_progress("preparing", spark, console.shows),
    ):
        task_of(config).prepare(spark, source, folder, scratch, parent, console)
    folder.discard(PREPARING)
