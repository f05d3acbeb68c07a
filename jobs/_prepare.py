"""`prepare`: data in, a folder that trains without Spark out."""

from __future__ import annotations

import os
from typing import Any

from tensorspan.bridge._base.progress import spark_progress
from tensorspan.bridge._base.storage import Folder, folder_at, json_sha256
from tensorspan.bridge._sources.source import is_dataframe

from ._base.console import Console
from ._base.errors import JobError
from ._config.config import Config, ConfigLike, decisive, read_config
from ._config.settings import MODELS
from ._reading import files as _files
from ._reading.session import spark_for
from ._run import Run, load
from ._store.output import check_unused, claimed, scratch_in
from ._store.prepared import Prepared, same_feature


def prepare(
    source: Any,
    out: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    init_from: str | os.PathLike[str] | None = None,
    master: str | None = None,
    progress: bool | None = None,
) -> None:
    """Read, split, fit features and store the train, valid and test sets in the new folder `out`.

    `source` is a Spark DataFrame, a file, a folder, a glob, `table:NAME`, `sql:QUERY`, or None for the config's
    `[data] path`. `config` is a TOML path or a dict. `init_from` is a run whose features are extended instead.
    The active Spark session is used, or else one is started on `master`. Raises `JobError`, or the bridge's errors.
    """
    folder, earlier = folder_at(out), None if init_from is None else load(init_from)
    settings = inherited(earlier, config, None) if earlier else read_config(config)
    check_unused(folder)
    source = checked_source(source, settings)
    with claimed(folder):
        prepare_into(source, folder, settings, earlier, master, Console(progress))


def inherited(earlier: Run, given: ConfigLike, prepared: Prepared | None) -> Config:
    """The earlier run's config, less where its rows came from, with `given` on top. Features and model must match."""
    before, new, where = earlier._about["config"], read_config(given), earlier._folder.shown
    kept = ("label", "positive", "task", "weight", "group", "missing", "date_format")
    data = {key: value for key, value in before["data"].items() if key in kept}
    split = (
        {} if new.given.get("split") or new.data.valid or "time" in before.get("split", {}) else before.get("split", {})
    )
    config = read_config(before | {"data": data, "split": split, "features": {}}, new.given)
    old, now = (decisive({"model": c.model, "data": c.data}) for c in (earlier._config, config))
    shaping = [key for key in MODELS[config.model.name] if key not in ("dropout", "temperature", "recall_at")]
    for key in ("[data] label", "[data] task", "[model] name", *(f"[model] {key}" for key in shaping)):
        if old[key] != now[key]:
            raise JobError(
                f"{where} has {key} = {old[key]!r}, so a run from it can't have {now[key]!r}. Leave that out."
            )
    for name, entry in new.given["features"].items():
        if not same_feature(name, stored := earlier._about["data"]["features"].get(name), entry):
            raise JobError(
                f"feature {name!r} is {entry}, and in {where} {stored or 'absent'}. A run from it keeps its features."
            )
    if prepared and (changed := prepared.transform._departure_from(earlier.transform)):
        raise JobError(
            f"the prepared feature {changed!r} doesn't continue {where}'s. Prepare the data with --init-from too."
        )
    return config


def fingerprint(source: Any, config: Config) -> str | None:
    """Changes when the local files that a job reads do. None if it reads anything else."""
    given = [source, config.data.valid, config.data.test, *(getattr(f, "file", None) for f in config.features.values())]
    paths = [os.fspath(path) if isinstance(path, str | os.PathLike) else "sql:" for path in given if path is not None]
    if source is None or any(path.startswith(("table:", "sql:")) or _files.is_remote(path) for path in paths):
        return None
    listed = [
        [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in _files.list_files(path)[1]]
        for path in paths
    ]
    return json_sha256([listed, config.data.valid, config.data.test])


def checked_source(source: Any, config: Config) -> Any:
    """Refuse what is wrong before Spark starts."""
    source = config.data.path if source is None else source
    if source is None:
        raise JobError("no data was given. Name it, or set path under [data] in the config.")
    for data in (source, config.data.valid, config.data.test):
        check_exists(data)
    config.check()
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


def prepare_into(
    source: Any, folder: Folder, config: Config, earlier: Run | None, master: str | None, console: Console
) -> None:
    console.say(f"reading {'the DataFrame' if is_dataframe(source) else source}")
    folder.make("")
    with (
        spark_for([source, config.data.valid, config.data.test], master) as spark,
        scratch_in(folder) as scratch,
        spark_progress("preparing", spark, console.shows),
    ):
        from ._etl.etl import run_etl

        run_etl(spark, source, folder, scratch, config, earlier, console)
