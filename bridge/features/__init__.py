"""Feature transforms: fitted on Spark, applied on Spark or without it, with identical results."""

from ._fit import fit
from ._kinds import Bucketized, Crossed, FeatureError, Hashed, Identity, Numeric, Vocabulary
from ._transform import Transform, load

__all__ = [
    "Bucketized",
    "Crossed",
    "FeatureError",
    "Hashed",
    "Identity",
    "Numeric",
    "Transform",
    "Vocabulary",
    "fit",
    "load",
]
