"""Spark DataFrames and Arrow streams to n-dimensional arrays: in memory, in batches, or stored."""

from . import features
from ._collect import to_jax, to_numpy
from ._dataset import Dataset, open
from ._errors import ConversionError, DatasetError
from ._materialize import materialize
from ._prefetch import prefetch
from ._spec import Tensor
from ._stream import stream
from ._to_spark import to_spark

__all__ = [
    "ConversionError",
    "Dataset",
    "DatasetError",
    "Tensor",
    "features",
    "materialize",
    "open",
    "prefetch",
    "stream",
    "to_jax",
    "to_numpy",
    "to_spark",
]
