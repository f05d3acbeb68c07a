"""Give a warm start's rows the label means that its parent would compute, so that the two can be compared."""

from __future__ import annotations

import numpy as np

from tensorspan.bridge.features import Transform
from tensorspan.bridge.internal import category_codes

from .inputs import Arrays, Inputs


def with_means_of(parent: Transform, inputs: Inputs, stored: Arrays) -> Arrays:
    """Return rows of prepared data with the label means of `parent`, a transform that theirs has extended."""
    if not parent._label_means:
        return stored
    numbers = stored["numbers"].copy()
    for name, feature in parent._label_means.items():
        codes = category_codes([_parent_ids(parent, inputs, stored, other) for other in feature.columns])
        numbers[:, inputs.spans[name]] = feature._outputs(parent._fitted[name].totals_of(codes))
    return stored | {"numbers": numbers}


def _parent_ids(parent: Transform, inputs: Inputs, stored: Arrays, name: str) -> np.ndarray:
    ids = inputs.stored_ids(stored, name).ravel().copy()
    is_added = ids >= parent.sizes[name]
    if is_added.any():
        ids[is_added] = inputs.transform._earlier_ids(inputs.owners[name], parent)[ids[is_added] - parent.sizes[name]]
    return ids
