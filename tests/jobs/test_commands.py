"""The `tensorspan` command, mostly in processes of its own."""

import importlib.util
import json
import logging
import os
import pty
import re
import shutil
import signal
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
from tensorspan.jobs._cli import main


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


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs a command in this process, less its process-wide settings, and gives its status, output and errors."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "disable", lambda: None)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def test_mistakes_that_need_no_spark_exit_with_2_and_one_message(trained, run_here, tmp_path):
    data, out = trained / "clicks.csv", tmp_path / "run"
    (tmp_path / "empty.csv").touch()
    before = (trained / "run" / "metrics.json").read_bytes()
    mistakes = {
        "Did you mean 'clicks.csv'": ["train", trained / "click.csv", "--label", "y", "--out", out],
        "is empty": ["train", tmp_path / "empty.csv", "--label", "y", "--out", out],
        "--label": ["train", data, "--out", out],
        "--then-by goes with --events": ["prepare", data, "--then-by", "row", "--out", out],
        "holds an earlier run": ["train", data, "--label", "clicked", "--out", trained / "run"],
        "no finished run": ["predict", tmp_path, data, "--out", out],
    }
    for message, arguments in mistakes.items():
        status, _, errors = run_here(*arguments)
        assert status == 2 and errors.startswith("tensorspan: error: ") and message in errors
        assert len(errors.splitlines()) <= 2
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
@pytest.mark.extended
def test_moved_prepared_data_trains_to_the_same_bits_without_java_or_pyspark(trained, tmp_path):
    shutil.copytree(trained / "run" / "data", tmp_path / "moved")
    python = without(tmp_path, ("pyspark", "py4j", "pandas"))
    printed = succeed(
        "train", "moved", "--out", "run", python=python, cwd=tmp_path, PATH="", JAVA_HOME="", JAX_NUM_CPU_DEVICES="2"
    )
    assert "on 2 x CPU" in printed and "epoch 3/3" in printed and "\r" not in printed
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
@pytest.mark.extended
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


def test_inspect(trained, run_here, tmp_path):
    assert metrics(trained / "run")["weights_sha256"] in run_here("inspect", trained / "run", "--verify")[1]
    assert run_here("inspect", trained / "run" / "data")[1].count("digest") == 3
    (name,) = bridge.materialize(click_table(), tmp_path, {"é": bridge.Tensor("row"), "tags": bridge.Tensor()}).files
    printed = succeed("inspect", tmp_path, "--verify", PYTHONIOENCODING="ascii")
    assert "3,000 rows, 1 files" in printed and "tags          uint8  (3000, 5)" in printed
    (tmp_path / name).write_bytes(b"")
    status, _, errors = run_here("inspect", tmp_path, "--verify")
    assert status == 2 and name in errors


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


def train_on_bank_file(real_data, out, *arguments, **options):
    file = real_data / "bank-additional-full.csv.gz"
    return succeed("train", file, "--label", "y", "--drop", "duration", "--out", out, *arguments, **options)


@pytest.fixture(scope="module")
def bank_run(real_data, tmp_path_factory):
    """The folder of a run on the bank file as it is published, and what the command printed."""
    run = tmp_path_factory.mktemp("bank")
    return run, train_on_bank_file(real_data, run)


@pytest.mark.slow
def test_the_bank_file_as_published_matches_logistic_regression(bank_run):
    run, printed = bank_run
    assert "emp.var.rate" in printed and "duration" not in printed
    baseline = logistic_regression_auc(run, lambda name: not name.endswith((".bucket", ".value")))
    assert metrics(run)["test"]["auc"] > baseline - 0.005


@pytest.mark.slow
@pytest.mark.extended
def test_the_bank_file_trains_to_the_same_bits_on_one_core(bank_run, real_data, tmp_path):
    train_on_bank_file(real_data, tmp_path, "--master", "local[3]", prefix=["taskset", "-c", "0"])
    assert metrics(tmp_path)["weights_sha256"] == metrics(bank_run[0])["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_bank_file_is_prepared_to_the_same_bits_by_every_route(spark, real_data, tmp_path, kind):
    path = real_data / "bank-additional-full.csv.gz"
    if kind == "parquet":
        table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter=";"))
        path = tmp_path / "bank.parquet"
        pyarrow.parquet.write_table(table, path)
    digests = []
    for names in ("scan,bulk", "arrow"):
        with routes(spark, names):
            jobs.prepare(path, tmp_path / names, {"data": {"label": "y", "drop": ["duration"]}})
        digests.append([bridge.open(tmp_path / names / name).digest for name in ("train", "valid", "test")])
    assert digests[0] == digests[1]


@pytest.mark.slow
@pytest.mark.extended
def test_the_synthetic_log_beats_logistic_regression_and_predict_reproduces_its_auc(spark, tmp_path):
    spec = importlib.util.spec_from_file_location("demo", Path(__file__).parents[2] / "scripts" / "demo.py")
    spec.loader.exec_module(demo := importlib.util.module_from_spec(spec))
    train, test, run = tmp_path / "train.csv", tmp_path / "test.csv", tmp_path / "run"
    pyarrow.csv.write_csv(demo.click_log(100_000, 0)[0], train)
    pyarrow.csv.write_csv(demo.click_log(20_000, 1)[0], test)
    jobs.train(train, run, {"data": {"label": "clicked", "test": test}})
    auc = metrics(run)["test"]["auc"]
    assert auc > logistic_regression_auc(run, lambda name: True) + 0.05
    succeed("predict", "run", "test.csv", "--out", "scores.csv", "--keep", "clicked", cwd=tmp_path)
    scores = pyarrow.csv.read_csv(tmp_path / "scores.csv")
    assert roc_auc_score(scores["clicked"], scores["prediction"]) == pytest.approx(auc, abs=1e-6)


@pytest.mark.slow
@pytest.mark.extended
def test_a_table_that_one_command_writes_is_there_for_the_next(trained, tmp_path):
    succeed("predict", trained / "run", trained / "clicks.csv", "--out", "table:scores", cwd=tmp_path)
    query = "sql:SELECT * EXCEPT (prediction) FROM scores LIMIT 5"
    succeed("predict", trained / "run", query, "--out", "five.jsonl", cwd=tmp_path)
    assert len((tmp_path / "five.jsonl").read_text().splitlines()) == 5
