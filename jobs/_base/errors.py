"""The error for problems that a user can fix, and checks that optional dependencies are installed."""

from __future__ import annotations

import importlib.util

EXTRAS = {
    "spark": ("pyspark", "pandas"),
    "train": ("jax", "equinox", "optax", "safetensors"),
    "onnx": ("onnx", "onnxruntime"),
    "mlflow": ("mlflow", "pandas"),
    "tensorboard": ("tensorboard",),
}


class JobError(ValueError):
    """A job's input, config or output path is unusable. The message names the cause and the fix."""


def is_installed(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in EXTRAS[extra])


def require(extra: str) -> None:
    for module in EXTRAS[extra]:
        if importlib.util.find_spec(module) is None:
            raise JobError(f"this needs {module}, which is not installed. Run: pip install 'tensorspan[{extra}]'")
