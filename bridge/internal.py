"""What `tensorspan.jobs` needs of the bridge, besides the public names and `_base`. Users get no promise on these."""

from ._arrow.coded import Coded, coded, in_chunks
from ._arrow.lists import bytes_of, decoded, is_string, unnested
from ._arrow.ragged import Ragged, offsets_of, ranges
from ._arrow.schema import REFUSED, is_list, ml_kind
from ._convert.layout import Column as OutputColumn
from ._convert.spec import Spec
from ._datasets.cache import Cache, cache_at
from ._datasets.manifest import NAME as MANIFEST
from ._datasets.manifest import DataFile
from ._datasets.order import Order, Picked
from ._datasets.ranked import RANKED, RankedWriter
from ._datasets.write import check_shared
from ._exchange.flow import Flow, reports_of
from ._exchange.packed import (
    REPORT,
    Packed,
    each_bucket,
    equal_pairs,
    joined,
    pair_keys,
    records,
    report,
    spread,
)
from ._exchange.start import flow_over
from ._sources.opening import columns_added, feature_source
from ._sources.route import Task
from .features._batches import encoded_batches, to_arrow
from .features._categories import categories_of, value_keys
from .features._fit import check_references, fit_chunks, unfitted
from .features._gaps import GAP_COUNTS, GapCounter
from .features._in_spark import check_columns
from .features._inputs import as_doubles
from .features._kinds.base import Encoder, Feature, columns_of
from .features._kinds.categorical import FIRST, MISSING, UNSEEN, Categorical
from .features._kinds.keys import mix
from .features._kinds.vector_rows import holds_vectors, vector_keys, vector_sizes
from .features._records import LocalRows, column_batches
from .features._registry import Definition, from_definition, to_definition
from .features._statistics import ChunkStep

__all__ = [
    "FIRST",
    "GAP_COUNTS",
    "MANIFEST",
    "MISSING",
    "RANKED",
    "REFUSED",
    "REPORT",
    "UNSEEN",
    "Cache",
    "Categorical",
    "ChunkStep",
    "Coded",
    "DataFile",
    "Definition",
    "Encoder",
    "Feature",
    "Flow",
    "GapCounter",
    "LocalRows",
    "Order",
    "OutputColumn",
    "Packed",
    "Picked",
    "Ragged",
    "RankedWriter",
    "Spec",
    "Task",
    "as_doubles",
    "bytes_of",
    "cache_at",
    "categories_of",
    "check_columns",
    "check_references",
    "check_shared",
    "coded",
    "column_batches",
    "columns_added",
    "columns_of",
    "decoded",
    "each_bucket",
    "encoded_batches",
    "equal_pairs",
    "feature_source",
    "fit_chunks",
    "flow_over",
    "from_definition",
    "holds_vectors",
    "in_chunks",
    "is_list",
    "is_string",
    "joined",
    "mix",
    "ml_kind",
    "offsets_of",
    "pair_keys",
    "ranges",
    "records",
    "report",
    "reports_of",
    "spread",
    "to_arrow",
    "to_definition",
    "unfitted",
    "unnested",
    "value_keys",
    "vector_keys",
    "vector_sizes",
]
