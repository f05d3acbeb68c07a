"""JAX models, and a training step that gives the same bits on any number of cores or devices."""

from ._deepfm import DeepFM
from ._embedding import Embedding
from ._fields import Bag
from ._losses import binary_loss
from ._metrics import auc, log_loss, pr_auc
from ._optimizers import grouped, optimizer
from ._runtime import configure
from ._state import TrainState
from ._trainer import Trainer
from ._weights import from_bytes, to_chunks, weights_sha256

__all__ = [
    "Bag",
    "DeepFM",
    "Embedding",
    "TrainState",
    "Trainer",
    "auc",
    "binary_loss",
    "configure",
    "from_bytes",
    "grouped",
    "log_loss",
    "optimizer",
    "pr_auc",
    "to_chunks",
    "weights_sha256",
]
