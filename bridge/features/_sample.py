"""A bounded sample of numbers that doesn't depend on partitioning."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._convert.collect import collect
from .._convert.leaf import Defaults
from .._convert.plan import make_plan
from .._convert.spec import Tensor
from .._sources.opening import open_source
from ._kinds.base import Input, Sample
from ._spark_inputs import SparkInputs, number

SAMPLE_ROWS = 100_000


def draw(inputs: SparkInputs, groups: Sequence[Sequence[Input]]) -> list[Sample]:
    """A sample for each group of inputs, in one pass. It is exact up to 100,000 distinct rows.

    Equal rows have equal hashes, so the rows with the smallest hashes could all be the same. Instead distinct
    rows are counted, and drawn by priority, count / hash (Duffield, Lund and Thorup's priority sampling).
    """
    wanted = sorted({input for group in groups for input in group}, key=repr)
    names = {input: f"n{index}" for index, input in enumerate(wanted)}

    def finite(sql: str, type: object) -> str:
        return f"IF(abs({number(sql, type)}) < double('inf'), {number(sql, type)} + 0D, double('nan'))"

    columns = ", ".join(names.values())
    priority = f"count / (shiftrightunsigned(xxhash64({columns}), 11) + 1) * 9007199254740992D AS priority"
    distinct = inputs.frame.selectExpr(*(f"{inputs.mapped(i, finite)} AS {name}" for i, name in names.items()))
    ranked = distinct.groupBy(*names.values()).count().selectExpr("*", priority)
    top = ranked.orderBy(ranked["priority"].desc(), *names.values()).limit(SAMPLE_ROWS + 1)
    source = open_source(top, None)
    plan = make_plan(source.schema, {name: Tensor(ragged=True) for name in top.columns}, Defaults())
    arrays = collect(iter(source.read(plan.paths, whole=True)), plan)

    weights = arrays["count"].astype(np.float64)
    if len(weights) > SAMPLE_ROWS:
        weights = np.append(np.maximum(weights[:-1], arrays["priority"][-1]), 0)
    samples = []
    for group in groups:
        values = np.concatenate([arrays[names[input]] for input in group])
        repeats = [np.diff(arrays[f"{names[input]}_offsets"]) if input.multi else 1 for input in group]
        shares = np.concatenate([np.repeat(weights, count) for count in repeats])
        used = np.flatnonzero(~np.isnan(values) & (shares > 0))
        order = used[np.argsort(values[used], kind="stable")]
        samples.append(Sample(values[order], shares[order]))
    return samples
