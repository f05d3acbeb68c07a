"""Convert Spark DataFrames and Arrow streams to n-dimensional arrays: in memory, in batches, or stored on disk."""

from . import features
from ._base.errors import ConversionError, DatasetError
from ._base.prefetch import prefetch
from ._collect import to_jax, to_numpy
from ._convert.spec import Image, Tensor, Tokens
from ._datasets.dataset import Dataset
from ._datasets.materialize import materialize
from ._datasets.mixing import mix
from ._datasets.opening import open
from ._explain import explain
from ._map_batches import map_batches
from ._stream import stream
from ._to_spark import to_spark

__all__ = [
    "ConversionError",
    "Dataset",
    "DatasetError",
    "Image",
    "Tensor",
    "Tokens",
    "explain",
    "features",
    "map_batches",
    "materialize",
    "mix",
    "open",
    "prefetch",
    "stream",
    "to_jax",
    "to_numpy",
    "to_spark",
]
