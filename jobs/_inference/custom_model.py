"""Score batches with a user's own model, on an executor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from tensorspan.bridge import ConversionError
from tensorspan.models.internal import Batch, Model, check_batch_ids, checked_batch, compiler_options

from .._assembly.inputs import Arrays
from .scorer import forward

Scoring = Callable[[Arrays], Any]


def jitted(model: Model, function: Callable[[Any, Batch], Any] | None) -> Scoring:
    """Put the model on the device, and return a function that checks a batch and runs the jitted model on it."""
    arrays, rest = eqx.partition(model, eqx.is_array)
    on_device = jax.device_put(arrays)
    program = jax.jit(
        lambda weights, batch: forward(eqx.combine(weights, rest), batch, function),
        compiler_options=compiler_options(jax.local_devices()[0]),
    )

    def scoring(batch: Arrays) -> Any:
        for name, array in batch.items():
            if array.dtype.kind not in "biuf":
                raise ConversionError(f"{name!r} is no number, so JAX can't take it. Name the model's columns in spec.")
        check_batch_ids(model, checked_batch(batch, lanes=1))
        return jax.device_get(program(on_device, batch))

    return scoring


def score(scoring: Scoring, batch: Arrays) -> Any:
    return scoring(batch)
