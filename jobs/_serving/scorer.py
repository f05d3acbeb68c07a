"""Score rows in this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tensorspan import models
from tensorspan.bridge.features import Transform
from tensorspan.bridge.features._records import column_batches
from tensorspan.models._step.runtime import compiler_options
from tensorspan.models._step.step import PRECISIONS

from .._assembly.inputs import Inputs
from .._assembly.link import Link
from .._assembly.model import build_model
from .._config.config import Config

SIZES = (1, 32, 512, 4096)  # batches are padded to these, so that there are few programs to compile


class Scorer:
    def __init__(self, config: Config, transform: Transform, link: Link, weights: bytes) -> None:
        self._transform, self._link, self._inputs = transform, link, Inputs(transform)
        self.model = models.from_bytes(eqx.filter_eval_shape(build_model, config, self._inputs), weights)
        self._forward = jax.jit(forward, static_argnums=2, compiler_options=compiler_options(jax.local_devices()[0]))

    def predict(self, source: Any) -> np.ndarray:
        return self._link(self._outputs(source, None).astype(np.float64))

    def vectors(self, source: Any, columns: Sequence[str], tower: int) -> np.ndarray:
        """The source needs only the `columns` that this tower reads."""
        transform, parts = self._transform, []
        for arrays in column_batches(source, columns, transform._multi_columns):
            nothing = [None] * len(arrays[0])
            parts.append(
                self._outputs(
                    dict.fromkeys(transform.columns, nothing) | dict(zip(columns, arrays, strict=True)), tower
                )
            )
        return np.concatenate(parts)

    def _outputs(self, source: Any, tower: int | None) -> np.ndarray:
        batch, outputs = self._inputs.batch(self._inputs.pack(self._transform.apply(source))), []
        for start in range(0, max(len(batch["ids"]), 1), SIZES[-1]):
            rows = min(len(batch["ids"]) - start, SIZES[-1])
            size = next(size for size in SIZES if size >= rows)
            part = {
                key: _padded(x[start : start + rows], size, key not in ("ids", "numbers")) for key, x in batch.items()
            }
            outputs.append(np.asarray(self._forward(self.model, part, tower))[:rows])
        return np.concatenate(outputs)


def forward(model: Any, batch: Any, tower: int | None = None) -> jax.Array:
    with jax.default_matmul_precision(PRECISIONS["float32"]):
        return model(batch) if tower is None else model.towers(batch)[tower]


def _padded(array: np.ndarray, rows: int, is_bag: bool) -> np.ndarray:
    shape = (rows, 1 << max(array.shape[1] - 1, 7).bit_length() if is_bag else array.shape[1])
    if shape == array.shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
