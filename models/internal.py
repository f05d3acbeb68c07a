"""What `tensorspan.jobs` needs of the models, besides the public names. Users get no promise on these."""

from ._architectures.body import Body, body_class
from ._nn.batch_norm import has_batch_norm
from ._nn.names import map_named
from ._nn.types import Batch, Loss, Model, PyTree
from ._optim.optimizers import Rate, change_rates
from ._optim.rules import RULES
from ._step.runtime import compiler_options, on_host
from ._step.step import PRECISIONS
from ._step.trainer import StepInputs, check_lanes

__all__ = [
    "PRECISIONS",
    "RULES",
    "Batch",
    "Body",
    "Loss",
    "Model",
    "PyTree",
    "Rate",
    "StepInputs",
    "body_class",
    "change_rates",
    "check_lanes",
    "compiler_options",
    "has_batch_norm",
    "map_named",
    "on_host",
]
