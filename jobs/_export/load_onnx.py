"""Score records with the ONNX model in this folder. Every ONNX export has a copy of this file.

It needs only onnxruntime. All that it does is to lay values out as schema.json says, which any language can do.

predict = runpy.run_path("served/load.py")["load"]()
"""

from __future__ import annotations

import datetime
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Records = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def load(folder: Path = Path(__file__).parent) -> Callable[[Records], dict[str, np.ndarray]]:
    """Return a function from a record, or a list of records, to the model's results by name."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise ONNX Runtime reports its use to Microsoft.
    import onnxruntime

    schema = json.loads(Path(folder, "schema.json").read_text())
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), providers=["CPUExecutionProvider"])
    names = list(schema["outputs"])

    def predict(records: Records) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, to_inputs(schema, records)), strict=True))

    return predict


def to_inputs(schema: Mapping[str, Any], records: Records) -> dict[str, np.ndarray]:
    """Lay records out as the model's inputs. Raises `ValueError` for an absent column or a value of a wrong type."""
    rows = [records] if isinstance(records, Mapping) else records
    inputs: dict[str, np.ndarray] = {}
    for name, entry in schema["inputs"].items():
        if "of" in entry:  # This input comes with its column.
            continue
        try:
            inputs |= _column(name, entry, [row[name] for row in rows])
        except KeyError:
            raise ValueError(f"a record has no column {name!r}. Pass None for a missing value.") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"column {name!r} can't be read: {error}") from None
    return inputs


def _column(name: str, entry: Mapping[str, Any], cells: list[Any]) -> dict[str, np.ndarray]:
    dtype = object if entry["dtype"] == "string" else np.float64
    if len(entry["shape"]) == 1:
        return {name: np.array([_value(entry, cell) for cell in cells], dtype)}
    lists = [_list(entry, cell) for cell in cells]
    beside = {}
    if entry["kind"] == "sparse vector":
        indices = [np.flatnonzero(np.array(vector, np.float64)) for vector in lists]
        lists = [[vector[index] for index in own] for vector, own in zip(lists, indices, strict=True)]
        beside[f"{name}_indices"] = _padded(indices, None, 0, np.int64)
    if entry["kind"] != "vector":
        beside[f"{name}_lengths"] = np.array(list(map(len, lists)), np.int64)
    values = [[_value(entry, item) for item in items] for items in lists]
    width = entry["size"] if entry["kind"] == "vector" else None
    return {name: _padded(values, width, _value(entry, None), dtype), **beside}


def _list(entry: Mapping[str, Any], cell: Any) -> list[Any]:
    if isinstance(cell, str):
        raise TypeError(f"it holds the text {cell!r}. Give a list.")
    items = [] if _is_missing(cell) else list(cell)
    if items and len(items) != entry.get("size", len(items)):
        raise ValueError(f"it has a vector of {len(items)} values. Give {entry['size']}.")
    return items


def _padded(rows: Sequence[Any], width: int | None, fill: Any, dtype: Any) -> np.ndarray:
    padded = np.full((len(rows), width or max(map(len, rows), default=0)), fill, dtype)
    for row, values in zip(padded, rows, strict=True):
        row[: len(values)] = values
    return padded


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float | datetime.date) and cell != cell)


def _value(entry: Mapping[str, Any], cell: Any) -> str | float:
    """Convert one cell to what the graph's input takes. `entry` is that input's entry in the schema."""
    kind = entry["kind"]
    if _is_missing(cell):
        return entry["missing"] if entry["dtype"] == "string" else math.nan
    if kind == "time":
        return _seconds(cell, entry["has_zone"])
    if entry["dtype"] != "string":
        if isinstance(cell, str):
            raise TypeError(f"it holds the text {cell!r}. Give a number.")
        return float(cell)
    if isinstance(cell, str):
        return cell
    if type(cell) is datetime.date or (kind == "digits" and isinstance(cell, int | np.integer)):
        return str(cell)
    raise TypeError(f"it holds {cell!r}. Give it as text, since a number may have lost digits or leading zeros.")


def _seconds(time: Any, has_zone: bool) -> float:
    if isinstance(time, str) or type(time) is datetime.date:
        time = datetime.datetime.fromisoformat(str(time))
    if not isinstance(time, datetime.datetime):
        raise TypeError(f"it holds {time!r}. Give a date, a time or ISO text.")
    if (time.tzinfo is not None) != has_zone:
        raise ValueError(
            f"it holds {time}. Give times {'with' if has_zone else 'without'} a time zone, as in training."
        )
    return (time if has_zone else time.replace(tzinfo=datetime.timezone.utc)).timestamp()
