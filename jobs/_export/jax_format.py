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
from .._assembly.targets.target import Target
from .._tasks.registry import stored_target
from . import load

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
    variable_width = [name for name, entry in schema.items() if _is_variable_width(entry["shape"][-1])]

    def predict(weights: dict[str, jax.Array], features: dict[str, Any]) -> Any:
        # JAX can't trace a scan over a width that may be 0, and one more column of padding changes no result.
        features = features | {name: jnp.pad(features[name], [(0, 0), (0, 1)]) for name in variable_width}
        batch = inputs.batch(inputs.pack(features, jnp), jnp)
        with jax.default_matmul_precision("highest"):
            outputs = models.with_parameters(model, weights)(batch)
        return target.join_labels({label: _values(part, own) for label, part, own in target.split_outputs(outputs)})

    scope = jax.export.SymbolicScope()
    shapes = {}
    for name, entry in schema.items():
        shape = jax.export.symbolic_shape(", ".join(map(_symbolic_size, entry["shape"])), scope=scope)
        shapes[name] = jax.ShapeDtypeStruct(shape, entry["dtype"])
    with claim_folder(folder), _without_source_paths():
        exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(weights, shapes)
        folder.publish("model.jax", bytes(exported.serialize()))
        folder.publish("load.py", inspect.getsource(load).encode())
        with folder.create("weights.npz") as file:
            np.savez(_Unseekable(file), **dict[str, Any](weights))
        run.transform.save(folder.path(FEATURES), filesystem=folder.fs)
        description = {
            "format": FORMAT,
            "version": VERSION,
            "inputs": schema,
            **_output_schema(target),
            "platforms": PLATFORMS,
            "weights_sha256": run.metrics["weights_sha256"],
            "jax": jax.__version__,
        }
        folder.write_json("schema.json", description)


def _values(part: Target, outputs: jax.Array) -> jax.Array:
    """Turn one label's outputs into predictions. A float64 result doesn't need x64 in the export's caller."""
    if part.export_dtype != "float64":
        return part.values(outputs, jnp)
    with jax.enable_x64(True):
        return part.values(outputs.astype(jnp.float64), jnp)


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
    outputs = {}
    classes = {}
    for label, part in target.by_label.items():
        shape = ["batch"] if part.outputs is None else ["batch", part.outputs]
        outputs[label] = {"dtype": part.export_dtype, "shape": shape, "meaning": part.meaning}
        classes[label] = dataclasses.asdict(part.classes) if isinstance(part.classes, Classes) else part.classes
    return {"output": target.join_labels(outputs), "classes": target.join_labels(classes)}


def _input_schema(run: StoredRun) -> dict[str, Any]:
    """Describe the dtype and shape of each key of `transform.apply`. A width that varies by batch gets a name."""
    layout = run.transform._layout
    multi = sorted(run.transform.multi)
    schema = {}
    widths = {key: f"width{index}" for index, name in enumerate(multi) for key in (name, f"{name}_weights")}
    for output, example in zip(layout.outputs, run.transform.apply([]).values(), strict=True):
        has_variable_width = output.name in widths and layout.columns[output.columns[0]].widths == (None,)
        row_shape = [widths[output.name]] if has_variable_width else example.shape[1:]
        schema[output.name] = {"dtype": str(example.dtype), "shape": ["batch", *row_shape]}
    return schema


def _is_variable_width(size: int | str) -> bool:
    """Return whether a size in the input schema is the name of a variable width."""
    return str(size).startswith("width")


def _symbolic_size(size: int | str) -> str:
    # JAX's symbolic sizes are at least 1, but all lists of a batch may be empty.
    return f"{size} - 1" if _is_variable_width(size) else str(size)


class _Unseekable(io.RawIOBase):
    """A write-only view of a file, through which `np.savez` writes its archive without seeking."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        return int(self._file.write(data))
