"""Run a training job from raw data, from prepared data, or from where an earlier attempt stopped."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorspan.bridge._base.storage import Folder, folder_at

from ._artifacts.failed import (
    DATA_AGAIN,
    adopt,
    discard_other_data,
    has_failed_early,
    has_work,
    holds_other_data,
    keeping_data,
    replace_data,
)
from ._artifacts.output import check_not_half_prepared, check_unused, claim_folder, exclusive, preparing_in
from ._artifacts.own_files import discard_prepared
from ._artifacts.prepared import Prepared, config_for, is_prepared, open_prepared
from ._artifacts.records import ETL_METHOD, Environment, PreparedRecord, StartedRecord, read_record, write_record
from ._artifacts.run import DATA, StoredRun, is_finished, open_run
from ._assembly.architectures import ignored_keys
from ._base.console import Console
from ._base.epochs import Callback, StopRule, stop_rule
from ._base.errors import require
from ._config.config import Config, ConfigLike, merged_layers, read_config
from ._config.identity import check_same, resumed_tables
from ._io.files import fingerprint, is_sql
from ._io.session import end_jvm
from ._io.table import DataSource
from ._io.views import frames_as_views
from ._io.yarn import report_to_yarn
from ._prepare import checked_source, prepare_into
from ._run import Run, stored_run
from ._tasks.checks import check_config
from ._tasks.inheritance import inherited_config, warn_of_new_rows

if TYPE_CHECKING:
    from ._distributed.cluster import Cluster
    from ._distributed.runner import ThisProcess


def train(
    source: DataSource | None,
    out: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    workers: int = 1,
    resume: bool = False,
    init_from: Run | str | os.PathLike[str] | None = None,
    master: str | None = None,
    progress: bool | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Prepare the data as `prepare` does, unless it is already prepared, and train a model on it.

    Args:
        source: A folder of prepared data, or anything that `prepare` takes.
        out: The folder for the run. It must be new or empty, unless the job resumes there.
        config: The path of a TOML file, or a dict of the same sections.
        workers: The number of Spark tasks that train together. With 1, training runs in this process. The weights are
            the same either way.
        resume: Whether to continue the same job from its last checkpoint in `out`.
        init_from: An earlier run, or its folder. This job starts from its features, config, weights and optimizer
            state.
        master: The master URL on which to start a Spark session, if none is active.
        progress: Whether to print what the command prints. By default only a notebook does.
        callbacks: Functions that are called in this process after every epoch, with a dict of `epoch`, `steps`,
            `train_loss`, `valid` and `best`. If one returns a true value, training stops.

    Returns:
        The finished run.

    Raises:
        JobError: If the config or the data is invalid, `out` is in use or holds another job, or the loss becomes NaN or
            infinite.
        FeatureError: If a feature can't be fitted to its column.
        ConversionError: If a column can't be converted to tensors.
        DatasetError: If a folder can't be read or written.

    Examples:
        >>> frame = spark.sql("SELECT string(id % 4) AS shop, id % 4 * 10 + id % 3 AS sales FROM range(400)")
        >>> config = {"data": {"label": "sales", "task": "regression"}, "train": {"epochs": 3}}
        >>> run = jobs.train(frame, "run", config)
        >>> low, high = run.predict({"shop": ["0", "3"]})
        >>> bool(low < high)
        True
    """
    job = Job(folder_at(out), master, workers, Console(progress), own_process=False, should_stop=stop_rule(callbacks))
    with frames_as_views(config) as tables:
        return job.run(source, tables, resume, init_from)


@dataclass(frozen=True)
class Job:
    """Where and how one call of `train` runs.

    `own_process` means that nothing else runs in this process, so the job may stop its JVM and tune its allocator.
    """

    folder: Folder
    master: str | None
    workers: int
    console: Console
    own_process: bool
    should_stop: StopRule | None = None

    def run(
        self, source: DataSource | None, given: ConfigLike, resume: bool, init_from: Run | str | os.PathLike[str] | None
    ) -> Run:
        """Check the config, lock the output folder, prepare the data if needed, and train.

        The folder is new, or holds this job to resume, or is left from a job that failed before its first checkpoint.
        In the last case, its prepared data is reused if this job would prepare the same, and is otherwise replaced.
        """
        require("train")
        folder = self.folder
        is_retry = has_failed_early(folder)
        is_resumed = resume and not is_retry and folder.exists(StartedRecord.FILE)
        is_new = not is_resumed and not is_retry
        if is_new:
            check_unused(folder)
        parent = None if init_from is None else stored_run(init_from)
        data, config = _resolve_data_and_config(source, given, parent)
        self._check(config)
        resumed_record = _stored_start(folder, data) if is_resumed else None
        config = _with_defaults(config, resumed_record)
        record = _started_record(data, config, parent)
        if resumed_record:
            check_same(resumed_record.identity, record.identity, folder.shown)

        with contextlib.ExitStack() as stack:
            stack.enter_context(claim_folder(folder, unless=lambda: has_work(folder)) if is_new else exclusive(folder))
            stack.enter_context(keeping_data(folder, self.console))
            stack.callback(self.console.clear)
            replaces_data = is_retry and not isinstance(data, Prepared) and holds_other_data(folder, record)
            if is_new:
                write_record(folder, record)
            elif is_retry and not replaces_data:
                adopt(folder, record, config)

            runner = stack.enter_context(self._runner(data, config))
            data_folder = data.folder if isinstance(data, Prepared) else folder.child(DATA)
            environment = runner.check(folder, reads_remotely=not data_folder.local, console=self.console)
            if not isinstance(data, Prepared):
                is_source_unchanged = is_retry or _has_same_files(resumed_record, record)
                new_record = record if replaces_data else None
                data = self._prepare(data, config, parent, is_source_unchanged, new_record)
            elif self.workers == 1:
                report_to_yarn()
            # This comes after the ETL, because until then a failed job's folder keeps that job's record.
            started = self._with_environment(resumed_record or record, environment)
            self._train_unless_finished(runner, data, config, parent, started)
            if data.folder.root != folder.path(DATA):
                discard_other_data(folder, data)
        return Run(folder)

    def _check(self, config: Config) -> None:
        """Reject an invalid config or number of workers before Spark starts, and warn of unused [model] keys."""
        from ._training.hardware import check_workers

        check_config(config)
        check_workers(config.train.lanes, self.workers)
        if ignored := ignored_keys(config.model):
            self.console.warn(f"{config.model.name} has no use for [model] {', '.join(ignored)}.")

    def _runner(
        self, data: DataSource | Prepared, config: Config
    ) -> contextlib.AbstractContextManager[ThisProcess | Cluster]:
        from ._distributed.runner import runner_for
        from ._training.hardware import set_up

        if self.workers == 1:
            set_up(config.train, allocator=self.own_process)
        return runner_for(config.train, self.workers, self.master, [data, *config.data.other_sources])

    def _train_unless_finished(
        self,
        runner: ThisProcess | Cluster,
        data: Prepared,
        config: Config,
        parent: StoredRun | None,
        started: StartedRecord,
    ) -> None:
        from ._tasks.training import train_run

        folder = self.folder
        if is_finished(folder):
            check_same(open_run(folder).record.identity, data.identity, folder.shown)
            self.console.say(f"{folder.shown} is finished already")
            return
        if parent:
            warn_of_new_rows(parent, data, self.console)
        config = self._store_data_defaults(config, data, started)
        work = functools.partial(train_run, data.folder, folder, config, parent.folder if parent else None)
        runner.run(work, folder, self.console, self.should_stop, is_done=lambda: is_finished(folder))

    def _with_environment(self, started: StartedRecord, environment: Environment) -> StartedRecord:
        """Store the environment in the job's record, or warn if a resumed job started in another one."""
        if started.environment is None:
            started = dataclasses.replace(started, environment=environment)
            write_record(self.folder, started)
        elif started.environment != environment:
            self.console.warn(
                f"the run began with {started.environment}, so its bits may differ from an unbroken run's."
            )
        return started

    def _store_data_defaults(self, config: Config, data: Prepared, started: StartedRecord) -> Config:
        """Fill in the defaults that depend on the data, and store them for a job that resumes this one."""
        from ._tasks.defaults import with_chosen_model, with_data_defaults

        if started.may_choose:
            config = with_chosen_model(config, data, self.console)
        config = with_data_defaults(config, data)
        tables = started.config | {title: config.tables[title] for title in ("model", "optimizer", "train")}
        settled = dataclasses.replace(started, config=tables, may_choose=False)
        if settled != started:
            write_record(self.folder, settled)
        return config

    def _prepare(
        self,
        source: DataSource,
        config: Config,
        parent: StoredRun | None,
        is_source_unchanged: bool,
        new_record: StartedRecord | None,
    ) -> Prepared:
        """Return the job's prepared data, and run the ETL if the folder has none that can be reused.

        Unless the source is known to be unchanged, a resumed job prepares it again and compares the two results.
        `new_record` is this job's record if its data is to replace that of a failed job.
        """
        data_folder = self.folder.child(DATA)
        has_data = is_prepared(data_folder)
        if has_data and not new_record and (is_source_unchanged or not _is_comparable(open_prepared(data_folder))):
            if self.workers == 1:
                report_to_yarn()
            return open_prepared(data_folder)
        etl_folder = self.folder.child(DATA_AGAIN) if has_data else data_folder
        with preparing_in(etl_folder):
            master = self.master if self.workers == 1 else None  # With workers, a session is already running.
            prepare_into(source, etl_folder, config, parent, master, self.console)
            if has_data and not new_record:
                _check_same_rows(open_prepared(data_folder), open_prepared(etl_folder), self.folder.shown)
        if new_record:
            replace_data(self.folder, new_record)
        discard_prepared(self.folder.child(DATA_AGAIN))
        if self.own_process and self.workers == 1:
            end_jvm()
        return open_prepared(data_folder)


def _resolve_data_and_config(
    source: DataSource | None, given: ConfigLike, parent: StoredRun | None
) -> tuple[DataSource | Prepared, Config]:
    """Return the job's data, and its config merged with those of the prepared data and the parent run."""
    user_config = merged_layers(given)
    configured_path = user_config.get("data", {}).get("path")
    prepared = _open_if_prepared(configured_path if source is None else source)
    if prepared:
        user_config = config_for(prepared, user_config).given
    if parent:
        config = inherited_config(parent, user_config, prepared)
    else:
        config = read_config(user_config, defaults=prepared.record.config if prepared else None)
    return prepared or checked_source(source, config), config


def _open_if_prepared(source: DataSource | None) -> Prepared | None:
    """Open `source` if it is a folder of prepared data, and otherwise return None."""
    if not isinstance(source, str | os.PathLike) or is_sql(os.fspath(source)):
        return None
    try:
        folder = folder_at(source)
        check_not_half_prepared(folder)
        holds_prepared_data = is_prepared(folder)
    except OSError:  # Spark may know a file system, or have credentials, that pyarrow lacks.
        return None
    return open_prepared(folder) if holds_prepared_data else None


def _stored_start(folder: Folder, data: DataSource | Prepared) -> StartedRecord:
    """Read the record that the job to resume wrote when it started, with its config's defaults filled in."""
    from ._tasks.defaults import with_etl_choices, with_static_defaults

    data_folder = data.folder if isinstance(data, Prepared) else folder.child(DATA)
    started = read_record(folder, StartedRecord, data_folder)
    config = with_static_defaults(read_config(started.given, defaults=started.config))
    if is_prepared(data_folder):  # The resuming config may name what the ETL chose, as `run.config` does.
        config = with_etl_choices(config, read_record(data_folder, PreparedRecord))
    return dataclasses.replace(started, config=config.tables)


def _with_defaults(config: Config, resumed: StartedRecord | None) -> Config:
    """Fill in the config's defaults. A resumed job keeps the defaults that it started with."""
    from ._tasks.defaults import with_static_defaults

    if resumed:
        config = config.with_defaults(resumed_tables(config, resumed.config, resumed.given))
    return with_static_defaults(config)


def _started_record(data: DataSource | Prepared, config: Config, parent: StoredRun | None) -> StartedRecord:
    parent_sha256 = parent.metrics["weights_sha256"] if parent else None
    files = None if isinstance(data, Prepared) else fingerprint(data, config)
    return StartedRecord(config.tables, config.given, parent_sha256, files, may_choose=parent is None)


def _has_same_files(resumed: StartedRecord | None, record: StartedRecord) -> bool:
    """Return whether a resumed job reads local files that haven't changed since it started."""
    return resumed is not None and record.files is not None and resumed.files == record.files


def _is_comparable(stored: Prepared) -> bool:
    """Return whether `_check_same_rows` can compare this stored data with a new result of the ETL."""
    return stored.record.method == ETL_METHOD or stored.record.input_rows is not None


def _check_same_rows(stored: Prepared, fresh: Prepared, where: str) -> None:
    """Refuse to resume on other data. If the ETL has changed since, only the number of rows can be compared."""
    if stored.record.method == fresh.record.method:
        check_same(stored.identity, fresh.identity, where)
    else:
        key = "the number of rows"
        check_same({key: stored.record.input_rows}, {key: fresh.record.input_rows}, where)
