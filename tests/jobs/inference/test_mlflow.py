"""A run as an MLflow model."""

import json
import os
import sys
import urllib.request

import numpy as np
import pytest
from clicks import click_table
from outcomes import outcome_table
from servers import bare_python, running
from support import child_environment, free_port

from tensorspan import jobs


@pytest.fixture(scope="module")
def moved(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    jobs.load(trained / "run").export(folder / "exported", format="mlflow")
    return (folder / "exported").rename(folder / "moved")


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """MLflow puts a model's code first on the path, and forgets the modules of that name."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    modules = dict(sys.modules)
    yield
    sys.modules.update({name: module for name, module in modules.items() if name.startswith("tensorspan")})


def test_the_model_has_a_signature_an_example_and_requirements_and_no_pickle_or_rows(moved):
    import mlflow

    model = mlflow.models.Model.load(moved)
    assert {"city", "price", "best tag"} < set(model.signature.inputs.input_names())
    assert len(model.load_input_example(str(moved))) == 3 and "jax==" in (moved / "requirements.txt").read_text()
    assert not [path for path in moved.rglob("*") if path.suffix in (".pkl", ".pickle", ".npz")]
    assert not (moved / "artifacts" / "run" / "data").exists()


def test_the_model_can_be_logged_registered_and_loaded(several, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/registry.db")
    run, rows = jobs.load(several / "run"), outcome_table(9).to_pandas()
    run.export("served", format="mlflow")
    with mlflow.start_run() as active:
        mlflow.log_artifacts("served", "model")
    mlflow.MlflowClient().create_registered_model("outcomes")
    mlflow.MlflowClient().create_model_version("outcomes", f"{active.info.artifact_uri}/model", active.info.run_id)
    found = mlflow.pyfunc.load_model("models:/outcomes/1").predict(rows)
    assert {name: found[name].tolist() for name in found} == {k: v.tolist() for k, v in run.predict(rows).items()}


@pytest.mark.slow
def test_a_server_without_tensorspan_answers_with_the_runs_scores(trained, moved, tmp_path):
    python = bare_python(tmp_path / "python", lambda name: "tensorspan" not in name)
    for script in ("mlflow", "uvicorn"):  # MLflow starts these by name.
        python.with_name(script).write_text(f'#!/bin/sh\nexec "{python}" -m {script} "$@"\n')
        python.with_name(script).chmod(0o755)
    port = free_port()
    command = ["mlflow", "models", "serve", "-m", moved, "--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
    environment = child_environment(PATH=f"{python.parent}:{os.environ['PATH']}", PYTHONPATH="")
    records = click_table()[:60].to_pylist()
    records[0]["hour"] = None
    body = json.dumps({"dataframe_records": records}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
    with running(command, tmp_path, [port], env=environment):
        answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60))
    found = [row["prediction"] for row in answer["predictions"]]
    np.testing.assert_allclose(found, jobs.load(trained / "run").predict(records), rtol=1e-6)


@pytest.mark.slow
def test_spark_udf_gives_the_runs_scores(trained, moved, spark):
    import mlflow
    from pyspark.sql import functions as F

    run, rows = jobs.load(trained / "run"), click_table()[:200]
    frame = spark.createDataFrame(rows.to_pylist()).coalesce(1)
    score = mlflow.pyfunc.spark_udf(spark, str(moved), env_manager="local")
    found = frame.select("row", score(F.struct(*map(frame.__getitem__, run.transform.columns))).alias("score"))
    np.testing.assert_allclose([row.score for row in found.orderBy("row").collect()], run.predict(rows), rtol=1e-5)
