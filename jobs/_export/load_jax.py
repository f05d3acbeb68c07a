"""Load the exported model in this folder. Every JAX export has a copy of this file, which needs only JAX.

predict = runpy.run_path("served/load.py")["load"]()
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

BATCH_SIZES = (1, 8, 32, 128, 512, 4096)  # Batches are padded to one of these sizes, so that few programs are compiled.
MIN_WIDTH = 8


def load(folder: Path = Path(__file__).parent) -> Model:
    """Return a function from the inputs that schema.json lists to predictions: a NumPy array, or a dict of them."""
    return Model(Path(folder))


class Model:
    def __init__(self, folder: Path) -> None:
        schema = json.loads((folder / "schema.json").read_text())
        try:
            exported = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
            exported.mlir_module()  # Parse the module now, so that an error comes here and not at the first call.
        except Exception as error:
            raise RuntimeError(
                f"JAX {jax.__version__} can't load the model in {folder}, which JAX {schema['jax']} wrote. An export "
                "lasts for six months of later versions, and three weeks of earlier ones. `tensorspan export` on the "
                "run renews it."
            ) from error
        with np.load(folder / "weights.npz") as weights:
            self._weights = jax.device_put(dict(weights))
        self._program = jax.jit(exported.call)
        self._inputs = schema["inputs"]
        self._min_width = MIN_WIDTH

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Any:
        (rows,) = {len(array) for array in inputs.values()}
        outputs = []
        for start in range(0, max(rows, 1), BATCH_SIZES[-1]):
            part = {name: self._padded(name, array[start : start + BATCH_SIZES[-1]]) for name, array in inputs.items()}
            outputs.append(self._program(self._weights, part))
        # Without x64, any arithmetic on a JAX array would round a regression's float64 to float32.
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *jax.device_get(outputs))

    def warm_up(self, longest_list: int = 32) -> None:
        """Compile now for any number of rows, with lists of up to `longest_list` values."""
        self._min_width = max(self._min_width, longest_list)
        for rows in BATCH_SIZES:
            zeros = {}
            for name, entry in self._inputs.items():
                row_shape = [0 if isinstance(size, str) else size for size in entry["shape"][1:]]
                zeros[name] = np.zeros((rows, *row_shape), entry["dtype"])
            self(zeros)

    def _padded(self, name: str, array: np.ndarray) -> np.ndarray:
        """Pad the rows with zeros up to the next batch size, and lists of no fixed length up to a power of two."""
        shape = [next(size for size in BATCH_SIZES if size >= len(array)), *array.shape[1:]]
        if array.ndim == 2 and isinstance(self._inputs[name]["shape"][1], str):
            shape[1] = 1 << (max(shape[1], self._min_width) - 1).bit_length()
        if tuple(shape) == array.shape:
            return array
        return np.pad(array, [(0, size - own) for size, own in zip(shape, array.shape, strict=True)])
