"""Reject a config whose sections contradict each other. Only a complete config has to pass these checks."""

from __future__ import annotations

from tensorspan.bridge.features import LabelMean

from .._assembly.architectures import uses_setting
from .._base.errors import JobError, is_installed
from .._config.config import Config
from .registry import task_of


def check_config(config: Config) -> None:
    """Raise `JobError` for keys that are valid by themselves, but contradict each other."""
    data = config.data
    model = config.model
    last_widths = (*model.hidden[-1:], *model.second_hidden[-1:])
    if uses_setting(model, "second_hidden") and any(width % model.heads for width in last_widths):
        raise JobError(f"[model] heads = {model.heads} must divide the last widths of hidden and second_hidden.")
    if uses_setting(model, "blocks") and model.embedding_dim % model.heads:
        raise JobError(f"[model] heads = {model.heads} must divide embedding_dim = {model.embedding_dim}.")
    if (data.items or data.users) and not data.events:
        raise JobError("[data] items and users are for a job on events. For any other, join them to its rows first.")
    task = task_of(config)
    task.check_config()
    if config.train.sampled_negatives and not task.target_class.retrieves:
        raise JobError(f"[train] sampled_negatives is for two_tower and sasrec, not {model.name}. Leave it out.")
    label_means = [name for name, feature in config.features.items() if isinstance(feature, LabelMean)]
    if label_means and (data.label is None or task.target_class.retrieves):
        raise JobError(
            f"feature {label_means[0]!r} is a label mean, which needs a job that predicts one label. Leave it out."
        )
    if config.train.logit_l2 and task.target_class.retrieves:
        raise JobError(f"[train] logit_l2 is for labels with classes, not for {model.name}. Leave it out.")
    if (config.train.horizon or 1) > 1 and not (data.events and model.name == "sasrec"):
        raise JobError("[train] horizon is for sasrec on events. Leave it out.")
    if "" in (*data.every_label, data.weight, data.group):
        raise JobError("a label, the weight or the group has an empty name. Name its column.")
    for label in data.every_label.keys() & {data.weight, data.group}:
        raise JobError(f"the label {label!r} can't be the weight or the group too. Change one.")
    # The optimizers need JAX, which an install for `prepare` alone may lack.
    if config.given.get("optimizer") and is_installed("train"):
        from .._assembly.optimizer import check_optimizer

        check_optimizer(config.optimizer)
