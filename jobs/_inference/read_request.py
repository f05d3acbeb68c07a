"""Read new files and tables in the way that a run read its training data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

from .._artifacts.records import ReadType
from .._artifacts.run import StoredRun
from .._base.console import Console
from .._config.config import read_config
from .._io.table import PassthroughColumns, ReadRequest

# These keys of [data] carry over from training. The file conventions that the run recorded decide the rest.
CARRIED_OVER = ("missing", "date_format", "keep_totals")


def request_for(
    run: StoredRun,
    options: Mapping[str, object],
    read_types: Mapping[str, ReadType],
    others: Literal["text"],
    scratch: str,
    console: Console,
    passthrough: PassthroughColumns | None = None,
) -> ReadRequest:
    """Build the request for `read_table`.

    `options` are keys of [data], and `read_types` says how to type the columns that the features don't read.
    """
    inherited = {key: getattr(run.config.data, key) for key in CARRIED_OVER}
    data = read_config({"data": inherited}, {"data": options}).data
    data = dataclasses.replace(data, labels=run.config.data.every_label)
    columns = run.record.data.columns
    csv_options = run.record.data.habits
    return ReadRequest(
        data, scratch, console, tuple(columns), dict(read_types) | columns, others, csv_options, carried=passthrough
    )
