"""Load the exported model in this folder. Every export has a copy of this file, which needs only JAX.

predict = runpy.run_path("served/load.py")["load"]()
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np


def load(folder: Path = Path(__file__).parent) -> Callable[[Mapping[str, np.ndarray]], Any]:
    """Return a function from the inputs that schema.json lists to predictions: a NumPy array, or a dict of them."""
    writer = json.loads((folder / "schema.json").read_text())["jax"]
    program = bytearray((folder / "model.jax").read_bytes())
    try:
        model = jax.export.deserialize(program)
        model.mlir_module()  # Parse the module now, so that an error comes here and not at the first call.
    except Exception as error:
        raise RuntimeError(
            f"JAX {jax.__version__} can't load the model in {folder}, which JAX {writer} wrote. An export lasts for "
            "six months of later versions, and three weeks of earlier ones. `tensorspan export` on the run renews it."
        ) from error
    with np.load(folder / "weights.npz") as weights:
        on_device = jax.device_put(dict(weights))

    def predict(inputs: Mapping[str, np.ndarray]) -> Any:
        # Without x64, any arithmetic on a JAX array would round a regression's float64 to float32.
        return jax.device_get(model.call(on_device, inputs))

    return predict
