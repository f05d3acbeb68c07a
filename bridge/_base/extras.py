"""Import the libraries that only an extra installs."""

from __future__ import annotations

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import a module. Raises an `ImportError` that names the extra of tensorspan which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {error.name}, which is not installed. Run: pip install 'tensorspan[{extra}]', "
            "also on Spark's executors if they convert."
        ) from None
