"""The real command, in processes of its own."""

import importlib.util
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from clicks import click_table, tensorspan
from servers import bare_python
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from support import routes

from tensorspan import bridge, jobs
from tensorspan.jobs._assembly.inputs import Inputs


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def succeed(*arguments, **options):
    result = tensorspan(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refused(message, *arguments, **options):
    result = tensorspan(*arguments, **options)
    assert result.returncode == 2 and result.stderr.startswith("tensorspan: error: ") and message in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_mistakes_that_need_no_spark_exit_with_2_and_one_message(trained, tmp_path):
    data, out = trained / "clicks.csv", tmp_path / "run"
    (tmp_path / "empty.csv").touch()
    before = (trained / "run" / "metrics.json").read_bytes()
    refused("Did you mean 'clicks.csv'", "train", trained / "click.csv", "--label", "y", "--out", out)
    refused("is empty", "train", tmp_path / "empty.csv", "--label", "y", "--out", out)
    refused("--label", "train", data, "--out", out)
    refused("holds an earlier run", "train", data, "--label", "clicked", "--out", trained / "run")
    refused("no finished run", "predict", tmp_path, data, "--out", out)
    refused(
        "JDK, 17 or newer",
        "train",
        data,
        "--label",
        "clicked",
        "--out",
        out,
        python=without(tmp_path, "nothing"),
        PATH="",
        JAVA_HOME="",
    )
    assert not out.exists() and (trained / "run" / "metrics.json").read_bytes() == before


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("x,clicked\n1,0\n", "clickd", "Did you mean 'clicked'"),
        ("x,y\n1,0\n2,0\n", "y", "only one class"),
        ("x,y\n", "y", "is empty"),
    ],
)
def test_mistakes_in_the_data_are_named_and_leave_no_folder(spark, tmp_path, text, label, message):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(jobs.JobError, match=message):
        jobs.train(tmp_path / "in.csv", tmp_path / "run", {"data": {"label": label}})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_mistake_in_the_data_exits_with_2_and_one_message(tmp_path):
    (tmp_path / "in.csv").write_text("x,clicked\n1,0\n")
    refused("Did you mean 'clicked'", "train", tmp_path / "in.csv", "--label", "clickd", "--out", tmp_path / "run")


def without(folder, package):
    return bare_python(folder / "python", lambda name: not name.startswith(package))


@pytest.mark.slow
def test_moved_prepared_data_trains_to_the_same_bits_without_java_or_pyspark(trained, tmp_path):
    shutil.copytree(trained / "run" / "data", tmp_path / "moved")
    python = without(tmp_path, ("pyspark", "py4j", "pandas"))
    printed = succeed(
        "train", "moved", "--out", "run", python=python, cwd=tmp_path, PATH="", JAVA_HOME="", JAX_NUM_CPU_DEVICES="8"
    )
    assert "on 8 x CPU" in printed and "epoch 3/3" in printed and "\r" not in printed
    assert metrics(tmp_path / "run")["weights_sha256"] == metrics(trained / "run")["weights_sha256"]
    refused(
        "pip install 'tensorspan[spark]'",
        "train",
        trained / "clicks.csv",
        "--label",
        "y",
        "--out",
        tmp_path / "x",
        python=python,
    )


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(trained, tmp_path):
    import termios

    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [
        sys.executable,
        "-m",
        "tensorspan.jobs",
        "train",
        trained / "run" / "data",
        "--out",
        tmp_path,
        "--epochs",
        "1",
    ]
    subprocess.run(command, stderr=terminal, check=True, timeout=600)
    assert re.search(rb"epoch 1/1: +\d+%\|", os.read(reader, 4096))


def test_inspect(trained, tmp_path):
    assert metrics(trained / "run")["weights_sha256"] in succeed("inspect", trained / "run", "--verify")
    assert succeed("inspect", trained / "run" / "data").count("digest") == 3
    (name,) = bridge.materialize(click_table(), tmp_path, {"é": bridge.Tensor("row"), "tags": bridge.Tensor()}).files
    printed = succeed("inspect", tmp_path, "--verify", PYTHONIOENCODING="ascii")
    assert "3,000 rows, 1 files" in printed and "tags          uint8  (3000, 5)" in printed
    (tmp_path / name).write_bytes(b"")
    refused(name, "inspect", tmp_path, "--verify")


def logistic_regression_auc(run, plain):
    """On the run's own split: standardized numbers, and the categories that `plain` accepts, one-hot."""
    columns = [index for index, name in enumerate(Inputs(jobs.load(run).transform).fields) if plain(name)]
    train, test = (bridge.open(run / "data" / name)[:] for name in ("train", "test"))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32).fit(
        train["ids"][:, columns]
    )
    x, x_test = (np.hstack([encoder.transform(rows["ids"][:, columns]), rows["numbers"]]) for rows in (train, test))
    return roc_auc_score(
        test["label"], LogisticRegression(max_iter=2000).fit(x, train["label"]).decision_function(x_test)
    )


@pytest.mark.slow
def test_the_bank_file_as_published_and_on_one_core(real_data, tmp_path):
    arguments = ["train", real_data / "bank-additional-full.csv.gz", "--label", "y", "--drop", "duration", "--out"]
    printed = succeed(*arguments, tmp_path / "a")
    assert "emp.var.rate" in printed and "duration" not in printed
    baseline = logistic_regression_auc(tmp_path / "a", lambda name: not name.endswith((".bucket", ".value")))
    print(f"DeepFM {metrics(tmp_path / 'a')['test']['auc']:.4f}, logistic regression {baseline:.4f}")
    assert metrics(tmp_path / "a")["test"]["auc"] > baseline - 0.005
    succeed(*arguments, tmp_path / "b", "--master", "local[3]", prefix=["taskset", "-c", "0"])
    assert metrics(tmp_path / "a")["weights_sha256"] == metrics(tmp_path / "b")["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_bank_file_trains_to_the_same_bits_by_every_route(spark, real_data, tmp_path, kind):
    path = real_data / "bank-additional-full.csv.gz"
    if kind == "parquet":
        table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter=";"))
        path = tmp_path / "bank.parquet"
        pyarrow.parquet.write_table(table, path)
    hashes = set()
    for names in ("scan,bulk", "arrow"):
        with routes(spark, names):
            run = jobs.train(path, tmp_path / names, {"data": {"label": "y", "drop": ["duration"]}})
        hashes.add(run.metrics["weights_sha256"])
    assert len(hashes) == 1


@pytest.mark.slow
def test_the_synthetic_log_beats_logistic_regression_and_predict_reproduces_its_auc(tmp_path):
    spec = importlib.util.spec_from_file_location("demo", Path(__file__).parents[2] / "scripts" / "demo.py")
    spec.loader.exec_module(demo := importlib.util.module_from_spec(spec))
    pyarrow.csv.write_csv(demo.click_log(100_000, 0)[0], tmp_path / "train.csv")
    pyarrow.csv.write_csv(demo.click_log(20_000, 1)[0], tmp_path / "test.csv")
    succeed("train", "train.csv", "--label", "clicked", "--test", "test.csv", "--out", "run", cwd=tmp_path)
    auc, baseline = (
        metrics(tmp_path / "run")["test"]["auc"],
        logistic_regression_auc(tmp_path / "run", lambda name: True),
    )
    print(f"DeepFM {auc:.4f}, logistic regression {baseline:.4f}")
    assert auc > baseline + 0.05
    succeed("predict", "run", "test.csv", "--out", "scores.csv", "--keep", "clicked", cwd=tmp_path)
    scores = pyarrow.csv.read_csv(tmp_path / "scores.csv")
    assert roc_auc_score(scores["clicked"], scores["prediction"]) == pytest.approx(auc, abs=1e-6)
    succeed("predict", "run", "test.csv", "--out", "table:scores", cwd=tmp_path)
    succeed(
        "predict", "run", "sql:SELECT * EXCEPT (prediction) FROM scores LIMIT 5", "--out", "five.jsonl", cwd=tmp_path
    )
    assert len((tmp_path / "five.jsonl").read_text().splitlines()) == 5
