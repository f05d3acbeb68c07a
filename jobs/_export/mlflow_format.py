"""Export a run as an MLflow pyfunc model, defined by code and not by a pickle."""

from __future__ import annotations

import datetime
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensorspan import bridge, models
from tensorspan.bridge._base.storage import folder_at

from .._artifacts.records import RunRecord
from .._artifacts.run import FEATURES, METRICS, WEIGHTS, StoredRun
from .._inference.scorer import Scorer

EXAMPLE_ROWS = 3
OTHER_REQUIREMENTS = ("mlflow-skinny", "pandas", "jaxlib")


def write_mlflow(scorer: Scorer, folder: Path) -> None:
    """Write the model into a local folder. It has its own copy of tensorspan, and of the run's files for scoring."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # tensorspan must cause no telemetry.
    import mlflow

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        run, code, model = (Path(scratch, name) for name in ("run", "tensorspan", "model.py"))
        _copy_run(scorer.run, run)
        _copy_package(code)
        shutil.copyfile(Path(__file__).with_name("load_mlflow.py"), model)
        mlflow.pyfunc.save_model(
            folder,
            python_model=model,
            artifacts={"run": str(run)},
            code_paths=[str(code)],
            signature=_signature(scorer),
            input_example=_input_example(scorer.run),
            pip_requirements=_requirements(),
        )


def _copy_run(run: StoredRun, path: Path) -> None:
    """Copy what scoring needs. The run's rows, histories and checkpoints stay behind."""
    features = [f"{FEATURES}/{name}" for name in run.folder.child(FEATURES).files()]
    for name in (RunRecord.FILE, METRICS, WEIGHTS, *features):
        folder_at(path).copy_from(run.folder, name)


def _copy_package(path: Path) -> None:
    for package in (Path(bridge.__file__).parent, Path(models.__file__).parent, Path(__file__).parents[1]):
        shutil.copytree(package, path / package.name, ignore=shutil.ignore_patterns("__pycache__"))


def _requirements() -> list[str]:
    """Pin the installed versions of the packages that scoring needs."""
    from packaging.requirements import Requirement

    declared = map(Requirement, metadata.requires("tensorspan") or [])
    names = [needed.name for needed in declared if not needed.marker or needed.marker.evaluate({"extra": "train"})]
    return [f"{name}=={metadata.version(name)}" for name in sorted({*names, *OTHER_REQUIREMENTS})]


def _signature(scorer: Scorer) -> Any:
    """Describe the columns. MLflow would cut a fraction off for `long` and refuse a null, so most types are `any`."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType

    inputs: list[Any] = []
    for name, column in scorer.run.transform._raw_columns().items():
        type = None if column.is_list else {"text": "string", "float": "double"}.get(column.kind)
        inputs.append(ColSpec(type or AnyType(), name))
    outputs: list[Any] = [ColSpec(_result_type(field.type), field.name) for field in scorer.target.result_schema]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _result_type(type: pa.DataType) -> Any:
    from mlflow.types import DataType
    from mlflow.types.schema import Array

    if pa.types.is_fixed_size_list(type):
        return Array(DataType.double)
    if pa.types.is_integer(type):
        return DataType.long
    if pa.types.is_floating(type):
        return DataType.double
    if pa.types.is_temporal(type):
        return DataType.datetime
    return DataType.boolean if pa.types.is_boolean(type) else DataType.string


def _input_example(run: StoredRun) -> Any:
    """Make up a few rows from the features' known values, so that the example shows no row of the training data."""
    import pandas as pd

    def as_json(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(as_json, value))
        return value.isoformat() if isinstance(value, datetime.date) else value

    records = run.transform._example_records(EXAMPLE_ROWS, odd_share=0)
    return pd.DataFrame([{name: as_json(value) for name, value in record.items()} for record in records])
