"""The manual's command for YARN, on Hadoop's own mini cluster."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pyspark
import pytest
from clicks import click_table
from support import QUICK_START, TESTS, child_environment, settings, wait_for

from tensorspan import bridge, jobs
from tensorspan.bridge import features
from tensorspan.bridge._base.storage import folder_at

pytestmark = pytest.mark.slow

SCRIPTS = Path(sys.executable).parent
CONFIG = "[data]\ndrop = ['row']\n[train]\nbatch_size = 16\nepochs = 4\npatience = 0\ncheckpoint_steps = 20"


def on_hdfs(hadoop, path):
    return f"webhdfs://{hadoop.settings['dfs.namenode.http-address']}{path}"


@pytest.fixture
def gateway(hadoop, tmp_path):
    """The variables of a machine that submits jobs from `tmp_path`. Its `env` leads to the tests' own Python."""
    binaries = tmp_path / "env" / "bin"
    binaries.mkdir(parents=True)
    (binaries / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (binaries / "python").chmod(0o755)
    (binaries / "tensorspan-submit.py").write_text((SCRIPTS / "tensorspan-submit.py").read_text())
    with tarfile.open(tmp_path / "env.tar.gz", "w:gz") as archive:
        archive.add(binaries, "bin")
    defaults = {
        "spark.yarn.jars": f"local:{Path(pyspark.__file__).parent}/jars/*",
        "spark.yarn.appMasterEnv.SPARK_LOCAL_IP": "127.0.0.1",
        "spark.executorEnv.SPARK_LOCAL_IP": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": QUICK_START,
        "spark.executor.extraJavaOptions": QUICK_START,
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 4,
    }
    (tmp_path / "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in defaults.items()))
    (tmp_path / "job.toml").write_text(CONFIG)
    path = f"{SCRIPTS}:{os.environ['PATH']}"
    return child_environment(HADOOP_CONF_DIR=str(hadoop.conf), SPARK_CONF_DIR=str(tmp_path), PATH=path)


def manuals_command(workers):
    (command,) = re.findall(r"^# YARN\n(.*?)\n\n", (TESTS.parent / "docs/clusters.md").read_text(), re.M | re.S)
    sized = command.replace(" 8 ", f" {workers} ")
    return sized.replace("--archives", "--files job.toml --archives") + " --config job.toml"


@contextlib.contextmanager
def submitted(command, folder, environment, hadoop):
    """The block runs beside the job, which must then succeed."""
    with open(folder / "log", "w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(command, shell=True, cwd=folder, env=environment, **options)
    try:
        yield process
        assert process.wait(600) == 0, (folder / "log").read_text()[-2000:] + drivers_output(hadoop)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def drivers_output(hadoop):
    return "".join(path.read_text() for path in sorted(hadoop.conf.parent.glob("**/container_*_000001/stdout")))


@pytest.mark.extended
def test_the_manuals_command_trains_loses_its_driver_and_resumes(hadoop, gateway, tmp_path):
    text = pa.BufferOutputStream()
    pyarrow.csv.write_csv(click_table(), text)
    folder_at(on_hdfs(hadoop, "/data/clicks")).publish("monday.csv", text.getvalue().to_pybytes())
    (tmp_path / "clicks.csv").write_bytes(text.getvalue())
    (tmp_path / "alone.toml").write_text(CONFIG.replace("[data]", "[data]\nlabel = 'clicked'"))
    expected = jobs.train(tmp_path / "clicks.csv", tmp_path / "alone", tmp_path / "alone.toml")

    run = folder_at(on_hdfs(hadoop, "/runs/first"))
    with submitted(manuals_command(workers=2), tmp_path, gateway, hadoop) as process:
        wait_for(lambda: process.poll() is not None or len(run.list("checkpoints")) > 2, "a checkpoint", 400)
        for container in hadoop.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if container.cmdline()[1:2] == ["tensorspan-submit.py"]:
                    container.kill()
    assert "resuming after step" in drivers_output(hadoop)
    assert jobs.load(run.shown).metrics["weights_sha256"] == expected.metrics["weights_sha256"]

    without_spark = manuals_command(workers=1).replace("/data/clicks", "/runs/first/data")
    with submitted(without_spark, tmp_path, gateway, hadoop):
        pass
    assert "finished already" in drivers_output(hadoop)


@pytest.mark.extended
def test_input_that_needs_repair_reaches_executors_through_a_remote_out(hadoop, gateway, tmp_path):
    (tmp_path / "saved.csv").write_text("city,y\n" + "köln,1\nrome,0\nrome,1\n" * 100, encoding="utf-16")
    submit = f"spark-submit --master yarn --num-executors 1 --conf spark.driver.host=127.0.0.1 {SCRIPTS}/"
    command = submit + "tensorspan-submit.py prepare saved.csv --label y --out hdfs:///prepared"
    with submitted(command, tmp_path, gateway, hadoop) as process:
        prepared = folder_at(on_hdfs(hadoop, "/prepared"))

        def has_scratch():
            return any(entry.base_name.startswith(".tensorspan-scratch-") for entry in prepared.list())

        wait_for(lambda: process.poll() is not None or has_scratch(), "the repaired copy", 400)
        assert has_scratch()
    assert not has_scratch()
    transform = features.load(prepared.show("features"))
    assert sorted(transform.vocabulary("city")["value"].to_pylist()) == ["köln", "rome"]


@pytest.mark.extended
def test_parquet_files_on_hdfs_are_widened_like_local_ones(hadoop, spark, tmp_path):
    days = folder_at(on_hdfs(hadoop, "/data/days"))
    for name, type in (("monday", pa.int32()), ("tuesday", pa.int64())):
        with days.create(f"{name}.parquet") as file:
            pq.write_table(pa.table({"shop": pa.array([1, 2, 3] * 50, type), "y": [0, 1] * 75}), file)
    with settings(spark, **{"dfs.namenode.http-address": hadoop.settings["dfs.namenode.http-address"]}):
        jobs.prepare(hadoop.settings["fs.defaultFS"] + "/data/days", tmp_path / "prepared", {"data": {"label": "y"}})
    assert sum(len(bridge.open(tmp_path / "prepared" / name)) for name in ("train", "valid", "test")) == 300
