"""Score batches with a user's own model, on an executor or in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tensorspan.bridge import ConversionError, Dataset
from tensorspan.bridge._base.errors import suggestion
from tensorspan.bridge.internal import Spec, check_count, pad_rows
from tensorspan.models.internal import Batch, Predictor, PyTree

from .._assembly.inputs import Arrays
from .._base.errors import JobError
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


def score_locally(scoring: Scoring, source: object, spec: Spec, batch_size: int) -> Any:
    """Score a dataset or a dict of arrays in padded batches, and return the outputs for its real rows."""
    check_count("batch_size", batch_size)
    if isinstance(source, Dataset):
        keys = _chosen_keys(source.schema, spec)
        for key in keys:
            if source.schema[key][1][0] is None:
                raise JobError(f"{key!r} is ragged, and the model needs one shape. Pad it, or leave it out of spec.")
        if not len(source):
            return score_locally(scoring, source[:], keys, batch_size)
        batches: Iterator[Arrays] = source.batches(batch_size, last="pad")
    elif isinstance(source, Mapping):
        keys = _chosen_keys(source, spec)
        batches = _padded_batches({key: np.asarray(source[key]) for key in keys}, batch_size)
    else:
        raise JobError(
            f"predict takes a Spark DataFrame, a Dataset or a dict of arrays, not a {type(source).__name__}. "
            "Convert it with bridge.to_numpy."
        )

    def real_outputs(batch: Arrays) -> Any:
        outputs = scoring({key: batch[key] for key in (*keys, "_valid")})
        for output in jax.tree.leaves(outputs):
            if np.shape(output)[:1] != (batch_size,):
                raise JobError(
                    f"the model returned the shape {np.shape(output)} for {batch_size} rows. Return a value for each."
                )
        return jax.tree.map(lambda output: output[batch["_valid"]], outputs)

    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(real_outputs, batches))


def _chosen_keys(known: Mapping[str, object], spec: Spec) -> list[str]:
    if isinstance(spec, Mapping):
        raise JobError("these rows are arrays already, so spec is a list of their keys, and not a dict.")
    keys = [spec] if isinstance(spec, str) else list(spec or known)
    for key in keys:
        if key not in known:
            raise JobError(f"the rows have no key {key!r}. {suggestion(key, known)}")
    # A padded list's lengths come with it, as they do from a DataFrame.
    return keys + [f"{key}_lengths" for key in keys if f"{key}_lengths" in known.keys() - keys]


def _padded_batches(arrays: Arrays, batch_size: int) -> Iterator[Arrays]:
    """Yield at least one batch, so that the outputs for no rows have their shapes too."""
    sizes = {array.shape[:1] for array in arrays.values()}
    if len(sizes) != 1 or sizes == {()}:
        shapes = {key: array.shape for key, array in arrays.items()}
        raise JobError(f"the arrays have the shapes {shapes}. Give each a first axis, with the same number of rows.")
    ((rows,),) = sizes
    arrays.pop("_valid", None)
    for start in range(0, max(rows, 1), batch_size):
        batch = {key: array[start : start + batch_size] for key, array in arrays.items()}
        yield pad_rows(batch, min(rows - start, batch_size), batch_size, ragged_outputs=())
