"""Report which route out of Spark a conversion takes, and why."""

from __future__ import annotations

from ._convert.leaf import Defaults
from ._convert.plan import make_plan
from ._convert.spec import Spec
from ._sources.opening import open_source
from ._sources.source import Explanation, Rows


def explain(source: Rows, spec: Spec = None) -> Explanation:
    """Report the route that `to_numpy`, `to_jax`, `stream` and `materialize` take for this source and spec.

    It reads Spark's plan and the footers of Parquet files. On a large cluster it also samples some rows, to see how
    many the filters keep. The session's setting `spark.tensorspan.routes`, such as `"bulk,arrow"`, limits the routes.

    Args:
        source: A Spark DataFrame, or any object with `__arrow_c_stream__`.
        spec: The arrays to make: None for all columns, a list of column names, or a dict from output name to `Tensor`.

    Returns:
        A named tuple. Its `route` is `"scan"`, `"bulk"` or `"arrow"`, and its `reason` has a line for each faster route
        that was skipped. A last line may say how the route reads the rows.

    Raises:
        ConversionError: If the spec doesn't match the source, or no allowed route can read it.
        TypeError: If `source` is neither a DataFrame nor an Arrow stream.

    Examples:
        >>> bridge.explain(spark.range(3))
        Explanation(route='bulk', reason='Not scan: the plan has the step RangeExec.')
    """
    opened = open_source(source, spec)
    plan = make_plan(opened.schema, spec, Defaults())
    return opened.explain(plan.paths)
