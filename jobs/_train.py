"""`train`: decide what a job has to do, from nothing, from prepared data, or from where it stopped."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from tensorspan.bridge._base.storage import Folder, folder_at

from ._base.console import Console
from ._base.errors import JobError, require
from ._config.config import Config, ConfigLike, decisive, read_config
from ._prepare import checked_source, fingerprint, inherited, prepare_into
from ._reading.session import end_jvm, spark_for
from ._run import Run, load
from ._store.output import CHECKPOINTS, PREPARED, RUN, STARTED, check_same, check_unused, claimed, exclusive
from ._store.prepared import Prepared, config_for, open_prepared

FORMAT, VERSION = "tensorspan.started", 1


def train(
    source: Any,
    out: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    workers: int = 1,
    resume: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    master: str | None = None,
    progress: bool | None = None,
) -> Run:
    """Prepare `source` as `prepare` does, unless it is a prepared folder, and train a model into the folder `out`.

    `out` must be new or empty, unless `resume` is to go on with the same job there. `init_from` is a run whose
    features, config, weights and optimizer state this one starts from. Several `workers` train on Spark's executors,
    to the same weights as one does in this process. With `progress`, which a notebook has by default, it prints
    what the command prints. Raises `JobError`, or the bridge's errors.
    """
    job = Job(folder_at(out), master, workers, Console(progress), own_process=False)
    return job.run(source, config, resume, init_from)


@dataclass(frozen=True)
class Job:
    """With `own_process`, nothing else lives in this process, so its JVM may be ended and its allocator tuned."""

    folder: Folder
    master: str | None
    workers: int
    console: Console
    own_process: bool

    def run(self, source: Any, given: ConfigLike, resume: bool, init_from: str | os.PathLike[str] | None) -> Run:
        require("train")
        folder, resumed = self.folder, resume and self.folder.exists(STARTED)
        if not resumed:
            check_unused(folder)
        earlier = None if init_from is None else load(init_from)
        config = read_config(given)
        prepared = _prepared_at(config.data.path if source is None else source)
        config = config_for(prepared, given) if prepared else config
        config = inherited(earlier, config.given, prepared) if earlier else config
        source = None if prepared else checked_source(source, config)
        self._check(config)
        identity = decisive(vars(config))
        identity["--init-from, by its weights,"] = earlier and earlier.metrics["weights_sha256"]
        started = {"format": FORMAT, "version": VERSION, "identity": identity, "files": fingerprint(source, config)}
        before = folder.read_json(STARTED, FORMAT, VERSION) if resumed else None
        if before:
            check_same(before["identity"], identity, folder.shown)

        with contextlib.ExitStack() as stack:
            stack.enter_context(exclusive(folder) if resumed else claimed(folder, unless=CHECKPOINTS))
            stack.callback(self.console.clear)
            if not before:
                folder.write_json(STARTED, started)
            environment, train_run = (self._here if self.workers == 1 else self._on_workers)(source, config, stack)
            if before and before.get("environment", environment) != environment:
                self.console.warn(
                    f"the run began with {before['environment']}, so its bits may differ from an unbroken run's."
                )
            if "environment" not in (before or started):
                folder.write_json(STARTED, (before or started) | {"environment": environment})
            unchanged = bool(before and started["files"] and before["files"] == started["files"])
            prepared = prepared or self._prepare(source, config, earlier, unchanged)
            if folder.exists(RUN):
                check_same(Run(folder)._about["identity"], prepared.identity, folder.shown)
                self.console.say(f"{folder.shown} is finished already")
            else:
                train_run(prepared, folder, config, earlier, self.console)
        return Run(folder)

    def _check(self, config: Config) -> None:
        """Refuse what is wrong before Spark starts."""
        from ._assembly.optimizer import build_optimizer
        from ._training.hardware import check_devices

        config.check()
        build_optimizer(config.optimizer, 1)
        if type(self.workers) is not int or self.workers < 1:
            raise JobError(f"workers must be a whole number, at least 1, not {self.workers!r}.")
        check_devices(config.train.lanes, self.workers)
        if ignored := config.model.ignored:
            self.console.warn(f"{config.model.name} has no use for [model] {', '.join(ignored)}.")

    def _here(self, source: Any, config: Config, stack: contextlib.ExitStack) -> tuple[dict[str, str], Any]:
        """What training will run on, and the function that does it."""
        from tensorspan import models

        from ._training.hardware import check_devices, devices_of, environment
        from ._training.training import train_run

        models.configure(allocator=self.own_process)
        check_devices(config.train.lanes, len(devices_of(config.train.device)))
        return environment(config.train.device), train_run

    def _on_workers(self, source: Any, config: Config, stack: contextlib.ExitStack) -> tuple[dict[str, str], Any]:
        spark = stack.enter_context(spark_for([source, config.data.valid, config.data.test], self.master, self.workers))
        from ._cluster.cluster import Cluster

        cluster = Cluster(spark, self.workers, config.train)
        return cluster.survey(self.folder, self.console), cluster.train_run

    def _prepare(self, source: Any, config: Config, earlier: Run | None, unchanged: bool) -> Prepared:
        """Unless the source is known to be `unchanged`, a resumed job prepares it again, to compare."""
        again = self.folder.exists(f"data/{PREPARED}")
        if not (again and unchanged):
            name = "data-again" if again else "data"
            self.folder.discard(name, folder=True)  # what a killed attempt left
            with claimed(self.folder.child(name)):
                master = self.master if self.workers == 1 else None  # the workers' session is running
                prepare_into(source, self.folder.child(name), config, earlier, master, self.console)
                if again:
                    old, new = (open_prepared(self.folder.child(part)).identity for part in ("data", name))
                    check_same(old, new, self.folder.shown)
            self.folder.discard("data-again", folder=True)
            if self.own_process and self.workers == 1:
                end_jvm()
        return open_prepared(self.folder.child("data"))


def _prepared_at(source: Any) -> Prepared | None:
    if not isinstance(source, str | os.PathLike) or os.fspath(source).startswith(("table:", "sql:")):
        return None
    try:
        folder = folder_at(source)
        found = folder.exists(PREPARED)
    except OSError:  # Spark may know a file system, or have credentials, that pyarrow lacks
        return None
    return open_prepared(folder) if found else None
