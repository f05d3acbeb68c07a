"""`train`: decide what a job has to do, from nothing, from prepared data, or from where it stopped."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from tensorspan.bridge._storage import Folder, folder_at

from ._config import Config, ConfigLike, decisive, read_config
from ._console import Console
from ._errors import require
from ._output import CHECKPOINTS, PREPARED, RUN, STARTED, check_same, check_unused, claimed
from ._prepare import checked_source, fingerprint, inherited, prepare_into
from ._prepared import Prepared, config_for, open_prepared
from ._run import Run, load
from ._session import end_jvm

FORMAT, VERSION = "tensorspan.started", 1


def train(
    source: Any,
    out: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    resume: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    master: str | None = None,
    progress: bool = False,
) -> Run:
    """Prepare `source` as `prepare` does, unless it is a prepared folder, and train a model into the folder `out`.

    `out` must be new or empty, unless `resume` is to go on with the same job there. `init_from` is a run whose
    features, config, weights and optimizer state this one starts from. With `progress`, it prints what the
    command prints. Raises `JobError`, or the bridge's errors.
    """
    return Job(folder_at(out), master, Console(progress), own_process=False).run(source, config, resume, init_from)


@dataclass(frozen=True)
class Job:
    """With `own_process`, nothing else lives in this process, so its JVM may be ended and its allocator tuned."""

    folder: Folder
    master: str | None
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

        from tensorspan import models

        from ._optimizer import build_optimizer
        from ._training import environment, train_run

        models.configure(allocator=False)
        build_optimizer(config.optimizer, 1)  # a wrong option is refused before Spark starts
        identity = decisive(vars(config)) | {
            "--init-from, by its weights,": earlier and earlier.metrics["weights_sha256"]
        }
        started = {
            "format": FORMAT,
            "version": VERSION,
            "identity": identity,
            "files": fingerprint(source, config),
        }
        before = folder.read_json(STARTED, FORMAT, VERSION) if resumed else None
        if before:
            check_same(before["identity"], identity, folder.shown)
            if before["environment"] != environment():
                self.console.warn(
                    f"the run began with {before['environment']}, so its bits may differ from an unbroken run's."
                )
        with contextlib.nullcontext() if resumed else claimed(folder, unless=CHECKPOINTS):
            if not resumed:
                folder.write_json(STARTED, started | {"environment": environment()})
            unchanged = bool(before and started["files"] and before["files"] == started["files"])
            prepared = prepared or self._prepare(source, config, earlier, unchanged)
            if folder.exists(RUN):
                check_same(Run(folder)._about["identity"], prepared.identity, folder.shown)
                self.console.say(f"{folder.shown} is finished already")
            else:
                models.configure(allocator=self.own_process)
                train_run(prepared, folder, config, earlier, self.console)
        return Run(folder)

    def _prepare(self, source: Any, config: Config, earlier: Run | None, unchanged: bool) -> Prepared:
        """Unless the source is known to be `unchanged`, a resumed job prepares it again, to compare."""
        again = self.folder.exists(f"data/{PREPARED}")
        if not (again and unchanged):
            name = "data-again" if again else "data"
            self.folder.discard(name, folder=True)  # what a killed attempt left
            with claimed(self.folder.child(name)):
                prepare_into(source, self.folder.child(name), config, earlier, self.master, self.console)
                if again:
                    old, new = (open_prepared(self.folder.child(part)).identity for part in ("data", name))
                    check_same(old, new, self.folder.shown)
            self.folder.discard("data-again", folder=True)
            if self.own_process:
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
