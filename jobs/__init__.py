"""Run whole jobs: read, prepare, train and predict. Spark and JAX are imported only by the steps that need them."""

from ._base.errors import JobError
from ._fit import fit
from ._fitted import Fitted
from ._prepare import prepare
from ._run import Run, load
from ._train import train

__all__ = ["Fitted", "JobError", "Run", "fit", "load", "prepare", "train"]
