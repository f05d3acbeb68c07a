"""Evaluate weights on the valid and test sets. All workers make the same calls."""

from __future__ import annotations

import copy
import functools
import math
from dataclasses import dataclass

from tensorspan import models
from tensorspan.bridge.features import Transform
from tensorspan.models.internal import PyTree

from .._artifacts.prepared import Prepared
from .._artifacts.run import Metrics
from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Scores
from .._assembly.parent_means import with_means_of
from .._assembly.targets.target import Target
from .._base.console import Console
from .importance import MIN_IMPORTANCE_ROWS, importances
from .process_group import ProcessGroup
from .sharded_map import EVALUATION_ROWS, for_each_row, for_one_batch

# A wider table gets no importances: each column costs a batch, and a wide table's batches cost more too.
MAX_IMPORTANCE_COLUMNS = 256


@dataclass(frozen=True)
class Evaluator:
    trainer: models.Trainer
    target: Target
    prepared: Prepared
    process_group: ProcessGroup
    console: Console

    def validate(self, params: PyTree) -> Scores:
        return self.target.score(self._observed(self.target, params, "valid"))

    def final_metrics(self, params: PyTree, valid: Scores) -> Metrics:
        """Return the final metrics, curves and importances for `metrics.json`.

        `valid` is what `validate` returned for these weights.
        """
        target = self.target
        observed = self._observed(target, params, self._last_set)
        details = target.score(observed, details=True)
        if self._last_set == "valid":
            valid, test = details, None
        else:
            test = details
            if any(part.metrics(details=True) != part.metrics() for part in target.parts):
                valid = target.score(self._observed(target, params, "valid"), details=True)
        return {"valid": valid, "test": test, "curves": target.curves(observed), "importance": self._importance(params)}

    def compare_with_parent(self, parent: Target, params: PyTree, metrics: Metrics) -> Metrics:
        """Return the entries of `metrics.json` that compare this run with its parent, on the same rows.

        `params` are the parent's weights, grown to this run's shapes.
        """
        as_parent = copy.deepcopy(self.target, {id(self.target.inputs): self.target.inputs})
        as_parent.predict_as(parent)
        scores = as_parent.score(
            self._observed(as_parent, params, self._last_set, parent.inputs.transform), details=True
        )
        cost = self.target.monitor.cost
        return {"parent": scores, "better_than_parent": cost(metrics[self._last_set]) < cost(scores)}

    @property
    def _last_set(self) -> str:
        return "test" if "test" in self.prepared.sets else "valid"

    def _observed(self, target: Target, params: PyTree, name: str, parent: Transform | None = None) -> Arrays:
        """Run the model on the set `name`, and return the per-row arrays that `target.score` takes.

        If a `parent` transform is given, the rows get its label means.
        """

        def observe(stored: Arrays) -> Arrays:
            if parent is not None:
                stored = with_means_of(parent, target.inputs, stored)
            return target.observe(functools.partial(self.trainer.predict, params), stored)

        rows = for_each_row(
            observe, self.prepared.sets[name], target.config.train.lanes, self.process_group, self.console
        )
        target.check_rows(rows)
        return target.with_ranks(rows)

    def _importance(self, params: PyTree) -> dict[str, float] | None:
        if len(self.prepared.transform.columns) > MAX_IMPORTANCE_COLUMNS:
            return None
        if len(self.prepared.sets["valid"]) < MIN_IMPORTANCE_ROWS:
            return None
        observe = functools.partial(self.target.observe, functools.partial(self.trainer.predict, params))
        rows = self.prepared.sets["valid"][:EVALUATION_ROWS]
        by_column = importances(self.target, rows, lambda mixed: for_one_batch(observe, mixed, self.process_group))
        return by_column if all(map(math.isfinite, by_column.values())) else None
