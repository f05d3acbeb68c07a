"""The private names that `tensorspan.jobs` imports from the upper layers of the bridge. They may change at will."""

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
    "UNSEEN",
    "ArrowEncoder",
    "BatchRows",
    "Categorical",
    "CoverageCounter",
    "Definition",
    "EpochOrder",
    "Feature",
    "LocalRows",
    "RankedWriter",
    "Spec",
    "Task",
    "check_references",
    "column_batches",
    "columns_of",
    "feature_source",
    "fit_chunks",
    "from_definition",
    "map_arrow_batches",
    "to_definition",
    "unfitted_encoder",
]
