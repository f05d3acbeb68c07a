"""Export a run's model as StableHLO, for a process that has JAX but not tensorspan."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import io
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tensorspan import models
from tensorspan.bridge._base.storage import Folder
from tensorspan.models.internal import Body

from .._artifacts.output import claim_folder
from .._artifacts.records import Classes
from .._artifacts.run import FEATURES, StoredRun
from .._assembly.targets.multi_task import MultiTask
from .._assembly.targets.registry import stored_target
from .._assembly.targets.regression import Regression
from .._assembly.targets.target import Target
from . import load
from .scorer import forward

FORMAT = "tensorspan.export"
VERSION = 2
PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: StoredRun, model: Body, folder: Folder) -> None:
    """Write the program, its weights, its features, its schema and a loader into `folder`.

    The weights are arguments of the program, because its constants can't exceed 2 GiB.
    """
    target = stored_target(run)
    inputs = target.inputs
    schema = _input_schema(run)
    weights = models.parameters(model)
    free = [name for name, entry in schema.items() if _is_free(entry["shape"][-1])]

    def predict(weights: dict[str, jax.Array], features: dict[str, Any]) -> Any:
        # JAX can't trace a scan over a width that may be 0, and one more column of padding changes no result.
        features = features | {name: jnp.pad(features[name], [(0, 0), (0, 1)]) for name in free}
        batch = inputs.batch(inputs.pack(features, jnp), jnp)
        return _values(target, forward(models.with_parameters(model, weights), batch))

    scope = jax.export.SymbolicScope()
    shapes = {
        name: jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(", ".join(map(_size, entry["shape"])), scope=scope), entry["dtype"]
        )
        for name, entry in schema.items()
    }
    with claim_folder(folder), _without_source_paths():
        exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(weights, shapes)
        folder.publish("model.jax", bytes(exported.serialize()))
        folder.publish("load.py", inspect.getsource(load).encode())
        with folder.create("weights.npz") as file:
            np.savez(_Unseekable(file), **dict[str, Any](weights))
        run.transform.save(folder.path(FEATURES), filesystem=folder.fs)
        about = {
            "format": FORMAT,
            "version": VERSION,
            "inputs": schema,
            **_output_schema(target),
            "platforms": PLATFORMS,
            "weights_sha256": run.metrics["weights_sha256"],
            "jax": jax.__version__,
        }
        folder.write_json("schema.json", about)


def _values(target: Target, outputs: jax.Array) -> Any:
    """Turn the model's outputs into predictions. A float64 result doesn't need x64 in the export's caller."""
    if isinstance(target, MultiTask):
        return {label: _values(part, part_outputs) for label, part, part_outputs in target._each(outputs)}
    if not _is_precise(target):
        return target.values(outputs, jnp)
    with jax.enable_x64(True):
        return target.values(outputs.astype(jnp.float64), jnp)


def _is_precise(target: Target) -> bool:
    """Return whether predictions need float64. A regression's may be near 1.7e9, where float32 has steps of 128."""
    return isinstance(target, Regression)


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keep the paths of local source files, which JAX records for each operation, out of the StableHLO."""
    before = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)


def _output_schema(target: Target) -> dict[str, Any]:
    """Describe the export's `output` and `classes`. With several labels, each entry is a dict by label."""
    if labels := target.config.data.labels:
        own = dict(zip(labels, map(_output_schema, target.parts), strict=True))
        return {key: {label: own[label][key] for label in labels} for key in ("output", "classes")}
    shape = ["batch"] if target.outputs is None else ["batch", target.outputs]
    classes = dataclasses.asdict(target.classes) if isinstance(target.classes, Classes) else target.classes
    dtype = "float64" if _is_precise(target) else "float32"
    return {"output": {"dtype": dtype, "shape": shape, "meaning": target.meaning}, "classes": classes}


def _input_schema(run: StoredRun) -> dict[str, Any]:
    """Describe the dtype and shape of each key of `transform.apply`. A width that varies by batch gets a name."""
    layout = run.transform._layout
    multi = sorted(run.transform.multi)
    schema = {}
    widths = {key: f"width{index}" for index, name in enumerate(multi) for key in (name, f"{name}_weights")}
    for output, example in zip(layout.outputs, run.transform.apply([]).values(), strict=True):
        has_variable_width = output.name in widths and layout.columns[output.columns[0]].widths == (None,)
        schema[output.name] = {
            "dtype": str(example.dtype),
            "shape": ["batch", *([widths[output.name]] if has_variable_width else example.shape[1:])],
        }
    return schema


def _is_free(size: int | str) -> bool:
    """Return whether a size in the input schema is the name of a variable width."""
    return str(size).startswith("width")


def _size(size: int | str) -> str:
    # JAX's symbolic sizes are at least 1, but all lists of a batch may be empty.
    return f"{size} - 1" if _is_free(size) else str(size)


class _Unseekable(io.RawIOBase):
    """A write-only view of a file, through which `np.savez` writes its archive without seeking."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        return int(self._file.write(data))
