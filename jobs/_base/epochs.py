"""Call the user's callbacks after each epoch, and combine their answers into one decision to stop."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from .errors import JobError

Epoch = dict[str, Any]  # JSON values: `epoch`, `steps`, `train_loss`, `valid` and `best`
Callback = Callable[[Epoch], object]
StopRule = Callable[[Epoch], bool]


def stop_rule(callbacks: Sequence[Callback]) -> StopRule | None:
    """Return a function that calls every callback and tells whether any wants to stop, or None without callbacks.

    It remembers each epoch's answer, so the callbacks run once for an epoch even if restarted workers ask again.
    """
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise JobError(f"callbacks must be a list of functions of one argument, not {callbacks!r}.")
    for callback in callbacks:
        if isinstance(callback, type):
            raise JobError(f"callbacks has the class {callback.__name__}. Make one first: {callback.__name__}(...).")
    answers: dict[int, bool] = {}

    def stops(epoch: Epoch) -> bool:
        if epoch["epoch"] not in answers:
            results = [callback(copy.deepcopy(epoch)) for callback in callbacks]
            answers[epoch["epoch"]] = any(results)
        return answers[epoch["epoch"]]

    return stops if callbacks else None
