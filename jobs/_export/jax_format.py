"""Export a run's model as StableHLO, for a process that has JAX but not tensorspan."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorspan import models
from tensorspan.bridge._base.storage import folder_at

from .._artifacts.records import Classes
from .._artifacts.run import FEATURES
from .._assembly.inputs import Inputs
from .._assembly.targets.target import Target
from .._inference.scorer import Scorer
from . import load_jax

FORMAT = "tensorspan.export"
VERSION = 2
PLATFORMS = ("cpu", "cuda", "tpu")


def write_jax(scorer: Scorer, folder: Path) -> None:
    """Write the program, its weights, its features, its schema and a loader into a local folder.

    The weights are arguments of the program, because its constants can't exceed 2 GiB.
    """
    run = scorer.run
    model = scorer.model_on_file
    target = scorer.target
    inputs = target.inputs
    schema = _input_schema(inputs)
    weights = models.parameters(model)

    def predict(weights: dict[str, jax.Array], features: dict[str, Any]) -> Any:
        # JAX can't trace a scan over a width that may be 0, and one more column of padding changes no result.
        features = features | {name: jnp.pad(features[name], [(0, 0), (0, 1)]) for name in inputs.variable_widths}
        batch = inputs.batch(inputs.pack(features, jnp), jnp)
        with jax.default_matmul_precision("highest"):
            outputs = models.with_parameters(model, weights)(batch)
        return target.join_labels({label: _values(part, own) for label, part, own in target.split_outputs(outputs)})

    scope = jax.export.SymbolicScope()
    shapes = {}
    for name, entry in schema.items():
        shape = jax.export.symbolic_shape(", ".join(map(_symbolic_size, entry["shape"])), scope=scope)
        shapes[name] = jax.ShapeDtypeStruct(shape, entry["dtype"])
    with _without_source_paths():
        exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(weights, shapes)
    (folder / "model.jax").write_bytes(exported.serialize())
    (folder / "load.py").write_text(inspect.getsource(load_jax))
    np.savez(folder / "weights.npz", **dict[str, Any](weights))
    run.transform.save(folder / FEATURES)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "inputs": schema,
        **_output_schema(target),
        "platforms": PLATFORMS,
        "weights_sha256": run.metrics["weights_sha256"],
        "jax": jax.__version__,
    }
    folder_at(folder).write_json("schema.json", description)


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


def _input_schema(inputs: Inputs) -> dict[str, Any]:
    """Describe the dtype and shape of each key of `transform.apply`. A width that varies by batch gets a name."""
    schema = {}
    for name, example in inputs.transform.apply([]).items():
        row_shape = [inputs.variable_widths[name]] if name in inputs.variable_widths else example.shape[1:]
        schema[str(name)] = {"dtype": str(example.dtype), "shape": ["batch", *row_shape]}
    return schema


def _symbolic_size(size: int | str) -> str:
    # JAX's symbolic sizes are at least 1, but all lists of a batch may be empty.
    return f"{size} - 1" if str(size).startswith("width") else str(size)
