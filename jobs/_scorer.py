"""Score rows in this process."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import numpy as np

from tensorspan import models
from tensorspan.bridge.features import Transform
from tensorspan.models._runtime import compiler_options

from ._config import Config
from ._inputs import Inputs
from ._model import build_model, corrected, probabilities

SIZES = (1, 32, 512, 4096)  # batches are padded to these, so that there are few programs to compile


class Scorer:
    def __init__(self, config: Config, transform: Transform, weights: bytes) -> None:
        self._config, self._transform, self._inputs = config, transform, Inputs(transform)
        self.model = models.from_bytes(eqx.filter_eval_shape(build_model, config, self._inputs), weights)
        self._forward = jax.jit(
            lambda model, batch: model(batch), compiler_options=compiler_options(jax.default_backend())
        )

    def predict(self, source: Any) -> np.ndarray:
        batch = self._inputs.batch(self._inputs.pack(self._transform.apply(source)))
        logits = [np.zeros(0, np.float32)]
        for start in range(0, len(batch["ids"]), SIZES[-1]):
            rows = min(len(batch["ids"]) - start, SIZES[-1])
            size = next(size for size in SIZES if size >= rows)
            part = {
                key: _padded(x[start : start + rows], size, key not in ("ids", "numbers")) for key, x in batch.items()
            }
            logits.append(np.asarray(self._forward(self.model, part))[:rows])
        return probabilities(corrected(np.concatenate(logits), self._config))


def _padded(array: np.ndarray, rows: int, is_bag: bool) -> np.ndarray:
    shape = (rows, 1 << max(array.shape[1] - 1, 7).bit_length() if is_bag else array.shape[1])
    if shape == array.shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
