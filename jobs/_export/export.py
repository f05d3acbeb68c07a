"""Export a run in one of the formats. A failed export leaves nothing behind."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from tensorspan.bridge._base.storage import Folder, folder_at

from .._artifacts.output import check_unused, claim_folder
from .._base.errors import JobError, require

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

Format = Literal["jax", "onnx", "mlflow"]
LAST_FILES = ("schema.json", "MLmodel")  # These mark an export as complete.


def export(scorer: Callable[[], Scorer], folder: Folder, format: Format) -> None:
    """Build the export in a temporary folder, where its libraries can write and check it, and copy it to `folder`."""
    write = _writer(format)
    check_unused(folder)
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "export")
        local.mkdir()
        write(scorer(), local)
        with claim_folder(folder):
            _copy(folder_at(local), folder)


def _copy(source: Folder, folder: Folder) -> None:
    names = sorted(source.files(), key=LAST_FILES.__contains__)
    try:
        for name in names:
            folder.copy_from(source, name)
            folder.sync(name)
    except BaseException:
        with contextlib.suppress(OSError):  # Don't hide the original error.
            for entry in source.list():
                folder.discard(entry.base_name, folder=not entry.is_file)
        raise


def _writer(format: Format) -> Callable[[Scorer, Path], None]:
    if format not in get_args(Format):
        raise JobError(f"format is 'jax', 'onnx' or 'mlflow', not {format!r}.")
    require("train")
    if format == "jax":
        from .jax_format import write_jax

        return write_jax
    require(format)
    if format == "onnx":
        from .onnx_format import write_onnx

        return write_onnx
    from .mlflow_format import write_mlflow

    return write_mlflow
