"""Fill in the settings whose default depends on the optimizer, on the task or on the prepared data."""

from __future__ import annotations

from .._artifacts.prepared import Prepared
from .._artifacts.records import PreparedRecord
from .._assembly.architectures import uses_setting
from .._assembly.optimizer import rule_defaults
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._training.job import batch_size_for
from .model_choice import TABM_BATCH_ROWS, TABM_EPOCH_STEPS, chosen_settings, described_choice, leaves_model_open
from .registry import task_of


def with_static_defaults(config: Config) -> Config:
    """Return the config with the defaults that need no data: the optimizer's own, and the metric to monitor."""
    tables = config.tables
    optimizer = tables["optimizer"]
    for table, rule in zip(optimizer["groups"].values(), config.optimizer.groups.values(), strict=True):
        table.update(rule_defaults(rule))
    optimizer.update(rule_defaults(config.optimizer))
    tables["train"]["monitor"] = config.train.monitor or task_of(config).target_class.default_monitor
    return config.with_defaults(tables)


def with_chosen_model(config: Config, prepared: Prepared, console: Console) -> Config:
    """Return the config with the model, and that model's defaults, that suit the data. Print what is chosen."""
    chosen = chosen_settings(config, prepared)
    config = config.with_defaults({title: table | chosen.get(title, {}) for title, table in config.tables.items()})
    if chosen or leaves_model_open(config):
        console.say(described_choice(config, prepared))
    return config


def with_data_defaults(config: Config, prepared: Prepared) -> Config:
    """Return the config with what the ETL decided, and with the defaults that follow from the size of the data."""
    task = task_of(config)
    tables = task.tables_with_etl_choices(prepared.record)
    if not task.can_refit(prepared):
        tables["train"]["refit"] = False
    tables["train"]["batch_size"] = _batch_size(len(prepared.sets["train"]), config)
    if config.train.sampled_negatives is None:
        tables["train"]["sampled_negatives"] = task.target_class.default_negatives(config, prepared.transform)
    if config.train.horizon is None:
        tables["train"]["horizon"] = task.default_horizon(prepared)
    return config.with_defaults(tables)


def with_etl_choices(config: Config, record: PreparedRecord) -> Config:
    """Return the config with the values that the ETL chose where it left them open, such as a split's cut-offs."""
    return config.with_defaults(task_of(config).tables_with_etl_choices(record))


def _batch_size(rows: int, config: Config) -> int:
    target = task_of(config).target_class
    lanes = config.train.lanes
    uses_batch_norm = config.model.batch_norm and uses_setting(config.model, "batch_norm")
    rows_interact = target.compares_rows or uses_batch_norm
    if config.model.name == "tabm":
        batch_size = batch_size_for(rows, config.train, rows_interact, TABM_BATCH_ROWS, TABM_EPOCH_STEPS)
    else:
        batch_size = batch_size_for(rows, config.train, rows_interact, target.most_batch_rows)
    if rows_interact and batch_size < 2 * lanes:
        raise JobError(f"this model needs two rows or more in each of {lanes} lanes. Raise batch_size.")
    return batch_size
