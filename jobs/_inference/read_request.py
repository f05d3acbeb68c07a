"""Read files and tables as a run read its training data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

from .._artifacts.records import ReadType
from .._artifacts.run import StoredRun
from .._base.console import Console
from .._config.config import read_config
from .._io.table import PassthroughColumns, ReadRequest

# How missing values, dates and totals are read carries over from training. The run's habits settle the rest.
CARRIED_OVER = ("missing", "date_format", "keep_totals")


def request_for(
    run: StoredRun,
    options: Mapping[str, object],
    wants: Mapping[str, ReadType],
    others: Literal["text"],
    scratch: str,
    console: Console,
    carried: PassthroughColumns | None = None,
) -> ReadRequest:
    """`options` are keys of [data], and `wants` is for columns that the features don't read."""
    learned = {key: getattr(run.config.data, key) for key in CARRIED_OVER}
    data = read_config({"data": learned}, {"data": options}).data
    data = dataclasses.replace(data, labels=run.config.data.every_label)
    columns = run.record.data.columns
    habits = run.record.data.habits
    return ReadRequest(data, scratch, console, tuple(columns), dict(wants) | columns, others, habits, carried=carried)
