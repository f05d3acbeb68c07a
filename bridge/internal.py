"""Private names of the bridge that `tensorspan.jobs` uses, besides those in `_base`. They may change at any time."""

from ._arrow.categories import categories_of, value_keys
from ._arrow.dictionary import DictionaryColumn, dictionary_encoded, in_chunks
from ._arrow.lists import bytes_of, decoded, is_string, unnested
from ._arrow.numbers import as_doubles
from ._arrow.ragged import Ragged, concatenated_ranges, offsets_of
from ._arrow.schema import REFUSED, is_list, ml_kind
from ._base.cache import Cache, DataFile, cache_at
from ._base.hashing import mix
from ._base.storage import Folder
from ._convert.spec import Spec
from ._datasets.manifest import NAME as MANIFEST
from ._datasets.order import BatchRows, EpochOrder
from ._datasets.ranked import RankedWriter
from ._map_batches import map_arrow_batches
from ._sources.opening import feature_source
from ._sources.route import Task
from .features._batches import ArrowEncoder
from .features._coverage import COVERAGE_COUNTS, CoverageCounter
from .features._fit import check_references, fit_chunks, unfitted_encoder
from .features._kinds.base import Feature, columns_of
from .features._kinds.categorical import FIRST_ID, MISSING, UNSEEN, Categorical
from .features._records import LocalRows, column_batches
from .features._registry import Definition, from_definition, to_definition

__all__ = [
    "COVERAGE_COUNTS",
    "FIRST_ID",
    "MANIFEST",
    "MISSING",
    "REFUSED",
    "UNSEEN",
    "ArrowEncoder",
    "BatchRows",
    "Cache",
    "Categorical",
    "CoverageCounter",
    "DataFile",
    "Definition",
    "DictionaryColumn",
    "EpochOrder",
    "Feature",
    "LocalRows",
    "Ragged",
    "RankedWriter",
    "Spec",
    "Task",
    "as_doubles",
    "bytes_of",
    "cache_at",
    "categories_of",
    "check_references",
    "check_shared",
    "column_batches",
    "columns_of",
    "concatenated_ranges",
    "decoded",
    "dictionary_encoded",
    "feature_source",
    "fit_chunks",
    "from_definition",
    "in_chunks",
    "is_list",
    "is_string",
    "map_arrow_batches",
    "mix",
    "ml_kind",
    "offsets_of",
    "to_definition",
    "unfitted_encoder",
    "unnested",
    "value_keys",
]

check_shared = Folder.check_shared
