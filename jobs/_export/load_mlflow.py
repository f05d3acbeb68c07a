"""The code of an MLflow model. Every MLflow export has a copy of this file, which MLflow runs to get the model."""

from __future__ import annotations

from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from tensorspan import jobs


class RunModel(PythonModel):
    """Scores a pandas frame with the run in the artifact `run`, and returns a frame with the columns of `predict`."""

    _skip_type_hint_validation = True  # The signature describes the input.

    def load_context(self, context: Any) -> None:
        self.run = jobs.load(context.artifacts["run"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        results = self.run.predict(model_input)
        if not isinstance(results, dict):
            results = {"prediction": results}
        columns = {name: array.tolist() if array.ndim > 1 else array for name, array in results.items()}
        return pd.DataFrame(columns, index=model_input.index)


set_model(RunModel())
