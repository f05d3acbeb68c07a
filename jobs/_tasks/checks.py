"""Reject a config whose sections contradict each other. Only a complete config has to pass these checks."""

from __future__ import annotations

from .._assembly.architectures import uses_setting
from .._base.errors import JobError, is_installed
from .._config.config import Config
from .registry import target_of


def check_config(config: Config) -> None:
    data = config.data
    model = config.model
    last_widths = (*model.hidden[-1:], *model.second_hidden[-1:])
    if uses_setting(model, "second_hidden") and any(width % model.heads for width in last_widths):
        raise JobError(f"[model] heads = {model.heads} must divide the last widths of hidden and second_hidden.")
    if uses_setting(model, "blocks") and model.embedding_dim % model.heads:
        raise JobError(f"[model] heads = {model.heads} must divide embedding_dim = {model.embedding_dim}.")
    if not data.events and (config.split.last is not None or model.name == "sasrec"):
        raise JobError(
            f"{'sasrec' if model.name == 'sasrec' else '[split] last'} needs a log. Name its columns with --events, or "
            'under [data], as in events = { user = "user_id", item = "item_id", time = "at" }.'
        )
    target_of(config).check_config(config)
    if config.train.sampled_negatives and not target_of(config).retrieves:
        raise JobError(f"[train] sampled_negatives is for two_tower and sasrec, not {model.name}. Leave it out.")
    if "" in (*data.every_label, data.weight, data.group):
        raise JobError("a label, the weight or the group has an empty name. Name its column.")
    for label in data.every_label.keys() & {data.weight, data.group}:
        raise JobError(f"the label {label!r} can't be the weight or the group too. Change one.")
    # The optimizers need JAX, which an install for `prepare` alone may lack.
    if config.given.get("optimizer") and is_installed("train"):
        from .._assembly.optimizer import check_optimizer

        check_optimizer(config.optimizer)
