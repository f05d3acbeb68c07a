"""JAX models, and a training step that gives the same bits on any number of cores or devices."""

from ._deepfm import DeepFM
from ._embedding import Embedding
from ._fields import Bag
from ._losses import binary_loss
from ._metrics import auc, log_loss, pr_auc
from ._optimizers import optimizer
from ._runtime import configure
from ._trainer import Trainer, TrainState
from ._weights import weights_from_bytes, weights_sha256, weights_to_bytes

__all__ = [
    "Bag",
    "DeepFM",
    "Embedding",
    "TrainState",
    "Trainer",
    "auc",
    "binary_loss",
    "configure",
    "log_loss",
    "optimizer",
    "pr_auc",
    "weights_from_bytes",
    "weights_sha256",
    "weights_to_bytes",
]
