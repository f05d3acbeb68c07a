"""JAX layers and models, and a training step that gives the same bits on any number of cores or devices."""

import importlib.util

for _module in ("jax", "equinox", "optax", "safetensors"):
    if importlib.util.find_spec(_module) is None:
        raise ModuleNotFoundError(
            f"tensorspan.models needs {_module}, which is not installed. Run: pip install 'tensorspan[train]'",
            name=_module,
        )

from ._architectures.dcnv2 import DCNv2
from ._architectures.deepfm import DeepFM
from ._architectures.din import DIN
from ._architectures.fields import Bag, FieldSpec, Side
from ._architectures.finalmlp import FinalMLP
from ._architectures.fm import FM
from ._architectures.lr import LR
from ._architectures.mmoe import MMoE
from ._architectures.sasrec import SASRec
from ._architectures.tabm import TabM
from ._architectures.two_tower import TwoTower
from ._architectures.wide_deep import WideDeep
from ._architectures.xdeepfm import XDeepFM
from ._nn.embedding import Embedding
from ._nn.layers import MLP
from ._nn.losses import binary_loss, in_batch_loss, mean_over_members, multiclass_loss, squared_loss
from ._nn.metrics import auc, group_auc, log_loss, pr_auc, recall_at
from ._nn.pooling import AttentionPool, pool
from ._nn.recurrent import Recurrent
from ._optim.optimizers import grouped, optimizer
from ._state.parameters import parameters, with_parameters
from ._state.state import TrainState
from ._state.weights import from_bytes, to_chunks, weights_sha256
from ._step.runtime import apply_defaults as _apply_defaults
from ._step.runtime import configure
from ._step.trainer import Trainer

# XLA reads its settings when JAX starts, and initializing a model's weights already starts it.
_apply_defaults()

__all__ = [
    "DIN",
    "FM",
    "LR",
    "MLP",
    "AttentionPool",
    "Bag",
    "DCNv2",
    "DeepFM",
    "Embedding",
    "FieldSpec",
    "FinalMLP",
    "MMoE",
    "Recurrent",
    "SASRec",
    "Side",
    "TabM",
    "TrainState",
    "Trainer",
    "TwoTower",
    "WideDeep",
    "XDeepFM",
    "auc",
    "binary_loss",
    "configure",
    "from_bytes",
    "group_auc",
    "grouped",
    "in_batch_loss",
    "log_loss",
    "mean_over_members",
    "multiclass_loss",
    "optimizer",
    "parameters",
    "pool",
    "pr_auc",
    "recall_at",
    "squared_loss",
    "to_chunks",
    "weights_sha256",
    "with_parameters",
]
