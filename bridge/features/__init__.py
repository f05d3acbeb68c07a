"""Feature transforms, which are fitted on Spark and give identical results with Spark or without it.

Examples:
    >>> features.fit(spark.range(3), {"id": features.Vocabulary()}).apply({"id": [2, 7]})["id"].tolist()
    [5, 2]
"""

from .._base.errors import FeatureError
from ._fit import fit
from ._kinds.bucketized import Bucketized
from ._kinds.crossed import Crossed
from ._kinds.hashed import Hashed
from ._kinds.identity import Identity
from ._kinds.label_mean import LabelMean
from ._kinds.numeric import Numeric
from ._kinds.piecewise import Piecewise
from ._kinds.vector import Vector
from ._kinds.vocabulary import Vocabulary
from ._transform import Transform, load

__all__ = [
    "Bucketized",
    "Crossed",
    "FeatureError",
    "Hashed",
    "Identity",
    "LabelMean",
    "Numeric",
    "Piecewise",
    "Transform",
    "Vector",
    "Vocabulary",
    "fit",
    "load",
]
