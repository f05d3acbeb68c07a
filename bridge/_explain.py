"""Which way out of Spark a call takes."""

from __future__ import annotations

from ._convert.leaf import Defaults
from ._convert.plan import make_plan
from ._convert.spec import Spec
from ._sources.opening import open_source
from ._sources.source import Explanation, Rows


def explain(source: Rows, spec: Spec = None) -> Explanation:
    """The route that `to_numpy`, `to_jax`, `stream` and `materialize` take for this source and spec.

    The result's `route` is `"scan"`, `"bulk"` or `"arrow"`, and its `reason` has a line for each faster route
    that was passed over. It reads Spark's plan and the footers of Parquet files, and no rows. The session's setting
    `spark.tensorspan.routes`, such as `"bulk,arrow"`, limits the routes. Raises `ConversionError`.

    Examples:
        >>> bridge.explain(spark.range(3))
        Explanation(route='bulk', reason='Not scan: the plan has the step RangeExec.')
    """
    opened = open_source(source, spec)
    plan = make_plan(opened.schema, spec, Defaults())
    return opened.explain(plan.paths)
