"""The private names that `tensorspan.jobs` imports from `models`. They may change in any release."""

from ._architectures.body import Body, body_class
from ._architectures.sasrec import all_positions_loss
from ._nn.batch_norm import has_batch_norm
from ._nn.embedding import declared_tables, with_vectors, without_tables
from ._nn.lazy_array import LazyArray, block_rows, is_one_block
from ._nn.losses import constant_model, with_logit_l2
from ._nn.metrics import ScoreCounts, ranks_among, total_log_loss
from ._nn.names import map_named, named_arrays
from ._nn.sampled import sampled_rows_loss
from ._nn.table_init import lazy_tables, on_host
from ._nn.types import Array, Batch, Loss, Model, PyTree
from ._optim.averaging import averaged_params, averaging, restarted_from_average
from ._optim.optimizers import Rate, change_rates
from ._optim.rules import RULES
from ._state.weights import check_alike, views_of, with_arrays
from ._step.lookups import check_batch_ids, checked_batch
from ._step.portable import described_processor, is_portable, is_portable_by_default
from ._step.predictor import Predictor
from ._step.runtime import compiler_options
from ._step.search import ItemSearch, TopItems
from ._step.step import PRECISIONS
from ._step.traces import Traces
from ._step.trainer import StepInputs, check_lanes

__all__ = [
    "PRECISIONS",
    "RULES",
    "Array",
    "Batch",
    "Body",
    "ItemSearch",
    "LazyArray",
    "Loss",
    "Model",
    "Predictor",
    "PyTree",
    "Rate",
    "ScoreCounts",
    "StepInputs",
    "TopItems",
    "Traces",
    "all_positions_loss",
    "averaged_params",
    "averaging",
    "block_rows",
    "body_class",
    "change_rates",
    "check_alike",
    "check_batch_ids",
    "check_lanes",
    "checked_batch",
    "compiler_options",
    "constant_model",
    "declared_tables",
    "described_processor",
    "has_batch_norm",
    "is_one_block",
    "is_portable",
    "is_portable_by_default",
    "lazy_tables",
    "map_named",
    "named_arrays",
    "on_host",
    "ranks_among",
    "restarted_from_average",
    "sampled_rows_loss",
    "total_log_loss",
    "views_of",
    "with_arrays",
    "with_logit_l2",
    "with_vectors",
    "without_tables",
]
