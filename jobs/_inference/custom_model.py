"""Score batches with a user's own model, on an executor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorspan.bridge import ConversionError
from tensorspan.models.internal import Batch, Predictor, PyTree

from .._assembly.inputs import Arrays
from .device import scoring_device

Scoring = Callable[[Arrays], Any]


def jitted(model: PyTree, function: Callable[[Any, Batch], Any] | None) -> Scoring:
    """Put the model on the device, and return a function that checks a batch and runs the jitted model on it."""
    predictor = Predictor(model, scoring_device("auto", "auto"), tables_on_host=False)
    if function is not None:
        function = functools.partial(function)  # jit needs a hash, which a user's callable may lack.

    def scoring(batch: Arrays) -> Any:
        for name, array in batch.items():
            if array.dtype.kind not in "biuf":
                raise ConversionError(
                    f"{name!r} is not a number, so JAX can't take it. Name the model's columns in spec."
                )
        return predictor(batch, function)

    return scoring


def score(scoring: Scoring, batch: Arrays) -> Any:
    return scoring(batch)
