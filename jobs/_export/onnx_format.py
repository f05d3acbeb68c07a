"""Export a run as one ONNX graph, from the raw columns to what `predict` gives."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tensorspan import models
from tensorspan.bridge._base.onnx_graph import TEXT, Graph, Shape, Value

from .._assembly.targets.multiclass import PROBABILITY, Multiclass
from .._assembly.targets.target import PREDICTION, Target
from .._base.errors import JobError
from .._inference.scorer import Scorer
from . import load_onnx
from .jaxpr import Translator

FORMAT = "tensorspan.onnx"
VERSION = 1
MAX_CHECKED_ERROR = (
    1e-4  # This leaves room for the rounding of float32 on extreme cells. A wrong id is off by far more.
)
CHECKED_ROWS = 128
CHECKED_CELLS = 1 << 22  # There are fewer rows if vectors are very wide.
ODD_SHARE = 0.1  # the share of missing, unseen and extreme cells in the rows that are checked


def write_onnx(scorer: Scorer, folder: Path) -> None:
    """Write the model, its schema and a loader into a local folder, and check the model against the run."""
    graph = Graph()
    features, inputs = scorer.run.transform._add_to_graph(graph)
    results = _results(scorer.target, _model_outputs(graph, scorer, features))
    for name in results.keys() & inputs.keys():
        raise JobError(f"the run reads a column {name!r}, and ONNX needs that name for a result. Rename the column.")
    graph.save(folder / "model.onnx", results)

    target = scorer.target
    classes = {
        label: part.class_list and list(map(_as_json, part.class_list)) for label, part in target.by_label.items()
    }
    schema = {
        "format": FORMAT,
        "version": VERSION,
        "inputs": inputs,
        "outputs": {name: {"dtype": _dtype_name(value), "shape": shape} for name, (value, shape) in results.items()},
        "classes": target.join_labels(classes),
        "weights_sha256": scorer.run.metrics["weights_sha256"],
    }
    (folder / "schema.json").write_text(json.dumps(schema, indent=1))
    (folder / "load.py").write_text(inspect.getsource(load_onnx))
    _check(scorer, folder)


def _model_outputs(graph: Graph, scorer: Scorer, features: Mapping[str, Value]) -> Value:
    """Add the model. Its weights are arguments of the traced function, so that no table is copied."""
    inputs = scorer.target.inputs
    model = scorer.model_on_file
    weights = models.parameters(model)

    def forward(weights: dict[str, jax.Array], stored: dict[str, Any]) -> jax.Array:
        return models.with_parameters(model, weights)(inputs.batch(stored, jnp))

    examples = inputs.pack(scorer.run.transform.apply([]))
    stored = {key: graph.concatenate([features[name] for name in names], 1) for key, names in inputs.outputs.items()}
    sizes = {"batch": next(iter(stored.values())).shape(end=1)}
    sizes |= {width: stored[key].shape(1) for key, width in inputs.variable_keys.items()}
    symbols = dict(zip(sizes, jax.export.symbolic_shape(", ".join(sizes)), strict=True))
    shapes = {}
    for key, example in examples.items():
        width = symbols[inputs.variable_keys[key]] if key in inputs.variable_keys else math.prod(example.shape[1:])
        shapes[key] = jax.ShapeDtypeStruct((symbols["batch"], width), example.dtype)
    weight_shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in weights.items()}
    jaxpr = jax.make_jaxpr(forward)(weight_shapes, shapes)

    constants = {name: graph.constant(array) for name, array in weights.items()}
    arguments = jax.tree.leaves((constants, {key: value.astype(shapes[key].dtype) for key, value in stored.items()}))
    (outputs,) = Translator(graph, sizes).call(jaxpr, arguments)
    return outputs


def _results(target: Target, outputs: Value) -> dict[str, tuple[Value, Shape]]:
    """Apply each label's link, in float64, and return the results with their shapes, by the names of `predict`."""
    outputs = outputs.astype(np.float64)
    results: dict[str, tuple[Value, Shape]] = {}
    for label, part, (columns,) in target.split_outputs(np.arange(target.outputs or 1)[None]):
        suffix = f"_{label}" if label else ""
        own = outputs.op("Gather", columns, axis=1) if label else outputs
        if isinstance(part, Multiclass):
            likeliest = own.op("ArgMax", dtype=np.int64, axis=1, keepdims=0)
            classes = _classes(part.class_values)
            results[PREDICTION + suffix] = outputs.graph.constant(classes).op("Gather", likeliest), ["batch"]
            results[PROBABILITY + suffix] = own.op("Softmax", axis=1), ["batch", part.outputs]
        else:
            values = own * part.link.scale + part.link.shift
            results[PREDICTION + suffix] = values.op("Sigmoid") if part.link.sigmoid else values, ["batch"]
    return results


def _classes(values: pa.Array) -> np.ndarray:
    """Return the classes as numbers or booleans if they are such, and otherwise as text."""
    if pa.types.is_integer(values.type):
        return values.to_numpy().astype(np.int64)
    if pa.types.is_floating(values.type) or pa.types.is_boolean(values.type):
        return values.to_numpy(zero_copy_only=False)
    return np.array(list(map(_as_json, values.to_pylist())), TEXT)


def _as_json(value: object) -> object:
    return value if isinstance(value, str | int | float) else str(value)


def _dtype_name(value: Value) -> str:
    return "string" if value.dtype == TEXT else value.dtype.name


def _check(scorer: Scorer, folder: Path) -> None:
    """Compare ONNX Runtime with the run on made-up rows. A number may be off by a share of its label's scale."""
    transform = scorer.run.transform
    cells = sum(column.size or 1 for column in transform._raw_columns().values())
    records = transform._example_records(min(CHECKED_ROWS, math.ceil(CHECKED_CELLS / cells)), ODD_SHARE)
    expected = scorer.predict(records)
    found = load_onnx.load(folder)(records)
    for label, part in scorer.target.by_label.items():
        name = (PROBABILITY if isinstance(part, Multiclass) else PREDICTION) + (f"_{label}" if label else "")
        wanted = expected[name]
        scale = np.maximum(abs(wanted - part.link.shift), part.link.scale) if not part.link.sigmoid else 1
        error = float((abs(found[name] - wanted) / scale).max())
        if not error <= MAX_CHECKED_ERROR:
            raise JobError(
                f"the ONNX model's {name} differs from the run's by {error:.1e}, so it was not written. Upgrade "
                'onnxruntime, or export with the format "jax".'
            )
