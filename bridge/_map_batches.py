"""Run a function of arrays on a DataFrame's executors, and add its results as columns."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ._base.errors import ConversionError, RowLocation
from ._base.spark import is_dataframe
from ._base.user_code import Pickled, once_per_process, pickle_for_tasks
from ._convert.layout import Arrays, check_batching
from ._convert.leaf import Defaults
from ._convert.plan import Plan, make_plan
from ._convert.rebatch import UnpaddedBatch, unpadded_batches
from ._convert.results import can_return, result_batch
from ._convert.spec import Spec
from ._sources.opening import feature_source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType

DDL_ADVICE = "Write it as 'score float, vector array<float>'."


def map_batches(
    df: DataFrame,
    function: Callable[..., Any],
    spec: Spec = None,
    *,
    returns: str | StructType,
    batch_size: int = 1024,
    setup: Callable[[], object] | None = None,
    fill: object = None,
    pad: object = None,
) -> DataFrame:
    """Apply a function to batches of arrays on the executors, and append its results as columns.

    It also works on Spark Connect and on streaming DataFrames.

    Args:
        df: The Spark DataFrame to read.
        function: Called as `function(batch)`, or as `function(state, batch)` if there is a `setup`. The batch has the
            arrays of `to_numpy`, always of shape `(batch_size, ...)`. A short batch is padded with zeros, and
            `batch["_valid"]` marks its real rows. The function returns a dict with an array of shape
            `(batch_size, ...)` for each column of `returns`.
        spec: The arrays of a batch: None for all columns, a list of column names, or a dict from output name to
            `Tensor`.
        returns: The new columns, as a `StructType` or in DDL, such as `"score float, vector array<float>"`.
        batch_size: The number of rows in every batch.
        setup: A function that runs once in each Python worker, for example to load a model. Its result is `state`.
        fill: The value that replaces nulls, in every column whose type it fits.
        pad: The value that short lists are padded with, in every column whose type it fits.

    Returns:
        A lazy DataFrame with the columns of `df`, and then those of `returns`. The rows, their order and the existing
        columns are unchanged.

    Raises:
        ConversionError: If the spec doesn't match `df`, or `returns` has a name that is taken or an unsupported type.
            An error in a value or a result appears only when Spark runs the DataFrame.
        TypeError: If `df` is not a Spark DataFrame, or `function` or `setup` is not callable.
        ValueError: If `batch_size` is not a positive integer.

    Examples:
        >>> def norm(batch):
        ...     return {"norm": np.linalg.norm(batch["x"], axis=1)}
        >>> frame = spark.sql("SELECT id, array(3 * id, 4 * id) AS x FROM range(1, 3)")
        >>> bridge.map_batches(frame, norm, ["x"], returns="norm float").collect()
        [Row(id=1, x=[3, 4], norm=5.0), Row(id=2, x=[6, 8], norm=10.0)]
    """
    if not is_dataframe(df):
        raise TypeError(f"map_batches needs a Spark DataFrame, not a {type(df).__name__}. For others, use stream.")
    if not callable(function) or not (setup is None or callable(setup)):
        raise TypeError("function and setup must be callable. Pass them without calling them.")
    from ._sources.append_columns import append_columns
    from ._sources.spark import SparkSource
    from ._sources.spark_types import arrow_schema

    check_batching(batch_size, "pad")
    source = SparkSource(df)
    plan = make_plan(source.schema, spec, Defaults(fill, pad))
    if any(output.name == "_valid" for output in plan.layout.outputs):
        raise ConversionError("map_batches adds the key '_valid', which a column has too. Give it another in the spec.")
    added = _parse_returns(df, returns)
    declared = arrow_schema(added, tensor_forms=False)
    _check_results(df.columns, added, declared)
    apply = functools.partial(_apply_to_arrays, plan, declared, int(batch_size))
    task = _PartitionTask(pickle_for_tasks((function, setup), df.sparkSession), apply)
    return append_columns(source, range(len(df.columns)), plan.paths, task, added).toDF(*df.columns, *added.names)


def map_arrow_batches(
    frame: DataFrame,
    kept: Sequence[int],
    read: Sequence[int],
    function: Callable[..., Iterator[pa.RecordBatch]],
    returns: StructType,
    *,
    setup: Callable[[], object] | None = None,
    setup_key: Hashable | None = None,
) -> DataFrame:
    """Do as `map_batches` does, for a function that takes and yields Arrow batches, as features need.

    Args:
        frame: The Spark DataFrame to read.
        kept: The positions of the columns that pass through. The result calls them `k<i>`.
        read: The positions of the columns that `function` gets.
        function: Called for each partition that has rows, as `function(batches, partition)`, or with `state` first if
            there is a `setup`. It yields the results for the same rows in the same order, in batches of any size.
        returns: The types of those results. The result calls them `r<i>`.
        setup: A function that runs once in each Python worker. Its result is `state`.
        setup_key: Calls that pass the same key share their `state`.
    """
    from ._sources.append_columns import append_columns

    task = _PartitionTask(pickle_for_tasks((function, setup), frame.sparkSession), _call, setup_key)
    return append_columns(feature_source(frame), kept, [(position,) for position in read], task, returns)


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


def _parse_returns(frame: DataFrame, returns: str | StructType) -> StructType:
    """Parse `returns` into a schema with Spark's own parser. Raises `ConversionError`."""
    from pyspark.errors import PySparkException

    try:
        parsed = frame.sparkSession.createDataFrame([], returns).schema
    except PySparkException as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConversionError(f"returns={returns!r} is not a list of columns: {cause}\n{DDL_ADVICE}") from None
    # Given a bare type such as "float", Spark makes up a column named "value".
    if not parsed.names or (parsed.names == ["value"] and "value" not in str(returns)):
        raise ConversionError(f"returns={returns!r} names no column. {DDL_ADVICE}")
    return parsed


def _check_results(columns: Sequence[str], added: StructType, declared: pa.Schema) -> None:
    """Raise `ConversionError` if a result's name is taken, or if no array can be converted to its type."""
    taken = {name.lower() for name in columns}
    for field, type in zip(added, declared.types, strict=True):
        if field.name.lower() in taken:
            raise ConversionError(f"there is a column {field.name!r} already. Give the result another name in returns.")
        if not can_return(type):
            raise ConversionError(
                f"returns declares {field.name!r} as {field.dataType.simpleString()}, which no array becomes. Declare "
                "numbers, booleans, times, text, bytes or arrays of those, and cast the column afterwards."
            )
        taken.add(field.name.lower())


@dataclass(frozen=True)
class _PartitionTask:
    """Loads a function and its state on an executor, and runs `apply(function, batches, partition)` on its GPU."""

    code: Pickled  # the function and its `setup`
    apply: Callable[..., Iterator[pa.RecordBatch]]
    setup_key: Hashable | None = None

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        context = TaskContext.get()
        assert context is not None
        gpus = context.resources()["gpu"].addresses if "gpu" in context.resources() else []
        remaining = filter(len, batches)
        first = next(remaining, None)
        if first is None:  # An empty partition skips `setup`, which may load a model.
            return
        with _on_gpu(gpus):
            function, setup = self.code.open_once()
            if setup is not None:
                state = once_per_process((self.setup_key or self.code.key, *gpus), setup)
                function = functools.partial(function, state)
            yield from self.apply(function, itertools.chain([first], remaining), context.partitionId())


def _apply_to_arrays(
    plan: Plan,
    declared: pa.Schema,
    batch_size: int,
    function: Callable[[Arrays], Any],
    batches: Iterable[pa.RecordBatch],
    partition: int,
) -> Iterator[pa.RecordBatch]:
    """Convert a partition to padded batches of arrays, call `function` on each, and convert its results to Arrow."""
    for batch in unpadded_batches(batches, plan, batch_size, partition):
        results = function(_round_up_widths(batch).arrays(plan.layout, batch_size))
        yield result_batch(results, declared, batch_size, batch.rows, RowLocation(batch.first_row, partition))


def _round_up_widths(batch: UnpaddedBatch) -> UnpaddedBatch:
    """Pad lists of varying length to a power of two, because JAX compiles a program for each new shape."""
    extents = dict(batch.extents)
    for (column, level), extent in batch.extents.items():
        if np.diff(batch.data[column].offsets[level]).min() < extent.length:
            extents[column, level] = extent._replace(length=1 << (extent.length - 1).bit_length())
    return batch._replace(extents=extents)


def _on_gpu(addresses: Sequence[str]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the GPU that Spark assigned to the task is JAX's default device.

    A numeric address is an index into the GPUs that the executor sees.
    """
    # With preallocation, one Python worker would take most of the memory of every GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not addresses or not importlib.util.find_spec("jax"):
        return contextlib.nullcontext()
    if not addresses[0].isdigit():
        os.environ["CUDA_VISIBLE_DEVICES"] = addresses[0]
        return contextlib.nullcontext()
    jax = importlib.import_module("jax")
    devices = jax.local_devices()
    if devices[0].platform != "gpu":
        return contextlib.nullcontext()
    if int(addresses[0]) >= len(devices):
        raise RuntimeError(
            f"Spark assigned GPU {addresses[0]}, and JAX sees only {len(devices)}. Let the executor's discovery script "
            "and CUDA_VISIBLE_DEVICES agree."
        )
    return jax.default_device(devices[int(addresses[0])])
