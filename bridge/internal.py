"""Private names of the bridge that `tensorspan.jobs` uses, besides those in `_base`. They may change at any time."""

from ._arrow.dictionary import DictionaryColumn, dictionary_encoded, in_chunks
from ._arrow.lists import bytes_of, decoded, is_string, unnested
from ._arrow.ragged import Ragged, concatenated_ranges, offsets_of
from ._arrow.schema import REFUSED, is_list, ml_kind
from ._base.cache import Cache, DataFile, cache_at
from ._base.storage import Folder
from ._convert.layout import Column as OutputColumn
from ._convert.spec import Spec
from ._datasets.manifest import NAME as MANIFEST
from ._datasets.order import BatchRows, EpochOrder
from ._datasets.ranked import RANKED, RankedWriter
from ._exchange.packed import (
    REPORT,
    PackedRows,
    concat_packed,
    each_bucket,
    group_pairs,
    pair_keys,
    range_partition,
    records,
    report,
)
from ._exchange.pipeline import ShufflePipeline, collect_reports
from ._exchange.start import pipeline_from_items
from ._map_batches import map_arrow_batches
from ._sources.opening import feature_source
from ._sources.route import Task
from .features._batches import encoded_batches, to_arrow
from .features._categories import categories_of, value_keys
from .features._coverage import COVERAGE_COUNTS, CoverageCounter
from .features._fit import check_references, fit_chunks, unfitted_encoder
from .features._in_spark import check_columns
from .features._inputs import as_doubles
from .features._kinds.base import Encoder, Feature, columns_of
from .features._kinds.categorical import FIRST_ID, MISSING, UNSEEN, Categorical
from .features._kinds.keys import mix
from .features._kinds.vector_rows import holds_vectors, vector_keys, vector_sizes
from .features._records import LocalRows, column_batches
from .features._registry import Definition, from_definition, to_definition
from .features._statistics import ChunkStep

__all__ = [
    "COVERAGE_COUNTS",
    "FIRST_ID",
    "MANIFEST",
    "MISSING",
    "RANKED",
    "REFUSED",
    "REPORT",
    "UNSEEN",
    "BatchRows",
    "Cache",
    "Categorical",
    "ChunkStep",
    "CoverageCounter",
    "DataFile",
    "Definition",
    "DictionaryColumn",
    "Encoder",
    "EpochOrder",
    "Feature",
    "LocalRows",
    "OutputColumn",
    "PackedRows",
    "Ragged",
    "RankedWriter",
    "ShufflePipeline",
    "Spec",
    "Task",
    "as_doubles",
    "bytes_of",
    "cache_at",
    "categories_of",
    "check_columns",
    "check_references",
    "check_shared",
    "collect_reports",
    "column_batches",
    "columns_of",
    "concat_packed",
    "concatenated_ranges",
    "decoded",
    "dictionary_encoded",
    "each_bucket",
    "encoded_batches",
    "feature_source",
    "fit_chunks",
    "from_definition",
    "group_pairs",
    "holds_vectors",
    "in_chunks",
    "is_list",
    "is_string",
    "map_arrow_batches",
    "mix",
    "ml_kind",
    "offsets_of",
    "pair_keys",
    "pipeline_from_items",
    "range_partition",
    "records",
    "report",
    "to_arrow",
    "to_definition",
    "unfitted_encoder",
    "unnested",
    "value_keys",
    "vector_keys",
    "vector_sizes",
]

check_shared = Folder.check_shared
