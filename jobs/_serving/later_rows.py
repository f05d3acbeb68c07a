"""Read files and tables as a run read its training data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

from .._base.console import Console
from .._config.config import read_config
from .._reading.table import Carried, Request
from .._store.records import Want
from .._store.run import StoredRun

# How missing values, dates and totals are read carries over from training. The run's habits settle the rest.
CARRIED_OVER = ("missing", "date_format", "keep_totals")


def request_for(
    run: StoredRun,
    options: Mapping[str, object],
    wants: Mapping[str, Want],
    others: Literal["text"],
    scratch: str,
    console: Console,
    carried: Carried | None = None,
) -> Request:
    """`options` are keys of [data], and `wants` is for columns that the features don't read."""
    learned = {key: getattr(run.config.data, key) for key in CARRIED_OVER}
    data = read_config({"data": learned}, {"data": options}).data
    data = dataclasses.replace(data, labels=run.config.data.every_label)
    columns = run.record.data.columns
    habits = run.record.data.habits
    return Request(data, scratch, console, tuple(columns), dict(wants) | columns, others, habits, carried=carried)
