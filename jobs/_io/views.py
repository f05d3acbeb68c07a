"""Let a config name DataFrames as its side tables. A config holds only JSON, so each becomes a temporary view."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator

from tensorspan.bridge._base.spark import is_dataframe

from .._base.errors import JobError
from .._config.config import ConfigLike, ConfigTables, merged_layers

SIDE_TABLES = ("items", "users")


@contextlib.contextmanager
def frames_as_views(config: ConfigLike) -> Iterator[ConfigTables]:
    """Give the config, with the name of a view in place of each DataFrame under [data]."""
    tables = merged_layers(config)
    data = tables.get("data", {})
    with contextlib.ExitStack() as stack:
        for key in SIDE_TABLES:
            source = data.get(key)
            if is_dataframe(source):
                view = f"tensorspan_{key}_{uuid.uuid4().hex}"
                source.createTempView(view)
                stack.callback(source.sparkSession.catalog.dropTempView, view)
                data[key] = f"table:{view}"
            elif source is not None and not isinstance(source, str | os.PathLike):
                raise JobError(
                    f"[data] {key} must be a path, table:NAME, sql:QUERY or a Spark DataFrame, not a "
                    f"{type(source).__name__}. Pass it through spark.createDataFrame."
                )
        yield tables
