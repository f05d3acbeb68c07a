"""The columns of a row that aren't features: its label, its weight and its group."""

from __future__ import annotations

from pyspark.sql import Column
from pyspark.sql import functions as F

from .._assembly.targets.registry import target_of
from .._base.console import Console
from .._config.config import Config
from .._reading.finite import check_numbers
from .._reading.table import Table
from .._store.records import Classes, Want
from .profile import value_key


def target_wants(config: Config) -> dict[str, Want]:
    """How files must read these columns. The group's may be a feature's too, so it is left to that."""
    wants: dict[str, Want] = {}
    if config.data.weight:
        wants[config.data.weight] = "number"
    if config.data.label:
        wants[config.data.label] = target_of(config).label_want
    return wants


def check_target(table: Table, config: Config, console: Console, known: Classes | None = None) -> Classes | None:
    """Check every label and weight, and return the label's classes. `known` are those of the training data."""
    if config.data.weight:
        check_numbers(table, config.data.weight, "weight", least=0)
    return target_of(config).check_labels(table, config.data, console, known)


def target_columns(table: Table, config: Config, classes: Classes | None) -> dict[str, Column]:
    """`label`, a boolean or a double; and if the config has them, `weight`, a double, and `group`, a 64-bit key."""
    data = config.data
    columns = {"label": target_of(config).label_column(table, data, classes)}
    if data.weight:
        columns["weight"] = F.col(table.column(data.weight, "for the weight")).cast("double")
    if data.group:
        key = value_key(table.column(data.group, "for the group"), table.arrow_types[data.group])
        columns["group"] = F.expr(f"coalesce({key}, 0L)")
    return {name: column.alias(name) for name, column in columns.items()}


def target_dtypes(config: Config) -> dict[str, str]:
    """Those columns' dtypes in prepared data."""
    dtypes = {"label": target_of(config).label_dtype}
    if config.data.weight:
        dtypes["weight"] = "float32"
    if config.data.group:
        dtypes["group"] = "int64"
    return dtypes
