"""The private names that `tensorspan.jobs` imports from the upper layers of the bridge. They may change at will."""

from ._convert.layout import check_count, pad_rows
from ._convert.spec import Spec
from ._datasets.epoch import Epoch
from ._datasets.manifest import NAME as MANIFEST
from ._datasets.order import EpochOrder
from ._datasets.ranked import RankedWriter
from ._datasets.views.view import Reindexed, View, digest_of
from ._map_batches import map_arrow_batches
from ._sources.opening import feature_source
from ._sources.route import Task
from .features._batches import ArrowEncoder
from .features._coverage import COVERAGE_COUNTS, CoverageCounter
from .features._fit import check_references, fit_chunks, unfitted_encoder
from .features._kinds.base import Feature, columns_of
from .features._kinds.categorical import FIRST_ID, MISSING, UNSEEN, Categorical
from .features._kinds.label_mean import LABEL_UNITS, LabelSums, category_codes, no_label_sums
from .features._records import LocalRows, column_batches
from .features._registry import Definition, from_definition, to_definition

__all__ = [
    "COVERAGE_COUNTS",
    "FIRST_ID",
    "LABEL_UNITS",
    "MANIFEST",
    "MISSING",
    "UNSEEN",
    "ArrowEncoder",
    "Categorical",
    "CoverageCounter",
    "Definition",
    "Epoch",
    "EpochOrder",
    "Feature",
    "LabelSums",
    "LocalRows",
    "RankedWriter",
    "Reindexed",
    "Spec",
    "Task",
    "View",
    "category_codes",
    "check_count",
    "check_references",
    "column_batches",
    "columns_of",
    "digest_of",
    "feature_source",
    "fit_chunks",
    "from_definition",
    "map_arrow_batches",
    "no_label_sums",
    "pad_rows",
    "to_definition",
    "unfitted_encoder",
]
