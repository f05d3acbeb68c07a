"""`--workers`: through spark-submit on a standalone cluster, and from Python in the suite's own session."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from clicks import CONFIG as CLICKS
from clicks import tensorspan
from servers import standalone
from support import QUICK_START, child_environment, run_python, wait_for

from tensorspan import jobs
from tensorspan.jobs._distributed.supervisor import worker_environment

slow = pytest.mark.slow
TAG = uuid.uuid4().hex  # in the environment of every process of this cluster
TRAIN = {"batch_size": 64, "epochs": 4, "patience": 0, "plateau_factor": 0.5, "checkpoint_steps": 10}
RESULTS = ("weights_sha256", "history", "valid", "test", "importance", "popular", "parent")


class Job(NamedTuple):
    config: Path
    run: jobs.Run


@pytest.fixture(scope="module")
def master(spark, tmp_path_factory):
    """Two machines of two cores. One claims to have another version of optax."""
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "other" / "optax-0.0.1.dist-info").mkdir(parents=True)
    (folder / "other" / "optax-0.0.1.dist-info" / "METADATA").write_text("Name: optax\nVersion: 0.0.1\n")
    with standalone(folder, [{"CLUSTER": TAG}, {"CLUSTER": TAG, "PYTHONPATH": str(folder / "other")}]) as url:
        yield url


@pytest.fixture(scope="module")
def job(trained, tmp_path_factory):
    """A TOML file with the whole config of a job on `clicks.csv`, and the run that one process makes of it."""
    folder = tmp_path_factory.mktemp("alone")
    tables = {
        "data": CLICKS["data"],
        **{f'features."{name}"': feature for name, feature in CLICKS["features"].items()},
        "model": CLICKS["model"] | {"batch_norm": True},
        "optimizer": CLICKS["optimizer"],
        "train": TRAIN,  # This comes last, so that a test can append keys to it.
    }
    lines = []
    for title, table in tables.items():
        lines += [f"[{title}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    (folder / "job.toml").write_text("\n".join(lines) + "\n")
    return Job(folder / "job.toml", jobs.train(trained / "run" / "data", folder / "run", folder / "job.toml"))


@contextlib.contextmanager
def submitted(master, folder, *arguments, **settings):
    """The running job, whose output goes to `folder / "log"`. Afterwards no worker may be left."""
    scripts = Path(sys.executable).parent
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 4,
        "spark.log.level": "ERROR",
        "spark.executor.extraJavaOptions": QUICK_START,
        "spark.pyspark.driver.python": sys.executable,
    } | settings
    command = [scripts / "spark-submit", "--master", master, *(f"--conf={k}={v}" for k, v in settings.items())]
    command += [scripts / "tensorspan-submit.py", *arguments]
    with open(folder / "log", "w") as log:
        options = {"stdout": log, "stderr": log, "env": child_environment(), "cwd": folder, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield process
        wait_for(lambda: not workers(), "the workers to end", 30)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def workers():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "tensorspan.jobs._distributed.worker" in process.cmdline() and process.environ().get("CLUSTER") == TAG:
                found.append(process)
    return found


def await_step(process, run, step):
    def reached():
        assert process.poll() is None, (run.parent / "log").read_text()[-5000:]
        return any(int(path.stem[5:]) >= step for path in run.glob("checkpoints/step-*.json"))

    wait_for(reached, f"step {step}", 300)


def await_restart(process, run):
    """Wait until the restarted workers have written a checkpoint of their own."""
    log = run.parent / "log"
    wait_for(lambda: process.poll() is not None or "resuming" in log.read_text(), "the restart", 300)
    resumed = re.search(r"resuming after step (\d+)", log.read_text())
    assert resumed, log.read_text()[-5000:]
    await_step(process, run, int(resumed[1]) + 10)


def results(run):
    return {key: run.metrics.get(key) for key in RESULTS}


@slow
@pytest.mark.filterwarnings("ignore:the run began with")  # One machine has the other optax.
@pytest.mark.extended
def test_a_submitted_job_loses_a_worker_and_its_driver_and_resumes_to_one_workers_bits(master, trained, job, tmp_path):
    run = tmp_path / "run"
    gpus = {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 1}
    arguments = ["train", trained / "clicks.csv", "--config", job.config, "--out=run", "--workers=2"]
    with submitted(master, tmp_path, *arguments, **gpus) as process:
        await_step(process, run, 10)
        first, second = workers()
        assert first.environ()["CUDA_VISIBLE_DEVICES"] == second.environ()["CUDA_VISIBLE_DEVICES"] == "5"
        sockets = first.net_connections() + second.net_connections()
        second.kill()
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        await_restart(process, run)
        os.killpg(process.pid, signal.SIGKILL)
    log = (tmp_path / "log").read_text()
    assert "in 2 workers" in log and log.count("Restarting from the last checkpoint") == 1
    assert "warning: worker 0 has optax" in log and "0.0.1" in log
    assert "the GPU 5, and it will train on the CPU" in log
    assert not (run / "run.json").exists()
    assert results(jobs.train(trained / "clicks.csv", run, job.config, resume=True)) == results(job.run)


@slow
@pytest.mark.extended
def test_a_stuck_one_of_four_workers_with_two_devices_each_restarts_the_job_to_the_same_bits(
    master, trained, job, tmp_path
):
    (tmp_path / "job.toml").write_text(job.config.read_text() + "worker_timeout = 60")
    arguments = ["train", trained / "run" / "data", "--config=job.toml", "--out=run", "--workers=4"]
    with submitted(master, tmp_path, *arguments, **{"spark.executorEnv.JAX_NUM_CPU_DEVICES": 2}) as process:
        await_step(process, tmp_path / "run", 10)
        workers()[0].suspend()
        assert process.wait(600) == 0, (tmp_path / "log").read_text()[-5000:]
    log = (tmp_path / "log").read_text()
    assert "made no progress" in log and "resuming after step" in log and "on 8 x CPU" in log
    assert results(jobs.load(tmp_path / "run")) == results(job.run)


@slow
@pytest.mark.extended
def test_the_default_job_on_a_small_table_has_the_same_bits_on_one_two_and_four_workers(spark, master, tmp_path):
    columns = "pmod(hash(id), 300) AS user_id, id % 70 AS shop_id, sqrt(id) AS price, hash(id % 70, id % 3) > 0 AS y"
    spark.sql(f"SELECT {columns} FROM range(4000)").repartition(3).write.parquet(str(tmp_path / "rows"))
    alone = jobs.train(tmp_path / "rows", tmp_path / "1", {"data": {"label": "y"}, "train": {"epochs": 2}})
    assert alone.config["model"]["name"] == "tabm" and "shop_id.user_id.mean" in alone.transform.features
    for count in (2, 4):
        with submitted(
            master, tmp_path, "train", "rows", "--label=y", "--epochs=2", f"--out={count}", f"--workers={count}"
        ) as process:
            assert process.wait(600) == 0, (tmp_path / "log").read_text()[-5000:]
        assert results(jobs.load(tmp_path / str(count))) == results(alone)


@slow
@pytest.mark.extended
def test_dynamic_allocation_and_predictions_that_the_driver_can_not_see_are_refused(master, trained, tmp_path):
    """/proc/self/cwd is another folder in each process."""
    code = f"""
        import os, sys
        from support import start_spark
        from tensorspan.jobs._cli import main

        os.chdir({str(tmp_path)!r})
        sys.stderr = sys.stdout
        start_spark({master!r}, {{"spark.dynamicAllocation.enabled": "true", "spark.cores.max": "1"}})
        run, rows = {str(trained / "run")!r}, {str(trained / "clicks.csv")!r}
        assert main(["train", rows, "--label=clicked", "--out=run", "--workers=2"]) == 2
        for out in ("scores", "scores.csv"):
            assert main(["predict", run, rows, "--out", "/proc/self/cwd/" + out]) == 2
    """
    printed = run_python(code).stdout
    assert "spark.dynamicAllocation.enabled=false" in printed
    assert printed.count("scored 3,000 rows, and the driver finds 0") == 2
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(("run", "scores"))]


def refusal(trained, tmp_path, capsys, out="run", workers=2, **train):
    """Return the error of a job that ends before its ETL, and leaves nothing behind."""
    config = {"data": {"label": "clicked"}, "train": train}
    with pytest.raises(jobs.JobError) as raised:
        jobs.train(trained / "clicks.csv", tmp_path / out, config, workers=workers, progress=True)
    assert "reading" not in capsys.readouterr().out and not (tmp_path / "run").exists()
    return str(raised.value)


def test_too_few_task_slots_are_refused(spark, trained, tmp_path, capsys):
    assert "2 task slot(s). Use fewer workers" in refusal(trained, tmp_path, capsys, workers=8)


@slow
@pytest.mark.extended
def test_workers_with_unfit_devices_or_without_a_shared_folder_are_refused(
    spark, trained, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(spark.sparkContext.environment, "JAX_NUM_CPU_DEVICES", "3")
    assert "6 devices can't share 8 lanes" in refusal(trained, tmp_path, capsys)
    monkeypatch.chdir(tmp_path)  # The workers stay in another folder.
    assert "doesn't share" in refusal(trained, tmp_path, capsys, out="/proc/self/cwd/run")


@slow
def test_workers_that_lack_the_package_are_refused(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    with pytest.raises(jobs.JobError, match=r"worker 0 on 127\.0\.0\.1 lacks tensorspan, jax.*--archives"):
        jobs.train(connect.range(9), tmp_path, {"data": {"label": "id"}}, workers=2)


@slow
def test_workers_that_make_no_progress_are_stopped(spark, trained, tmp_path, capsys, monkeypatch):
    (tmp_path / "slow" / "optax").mkdir(parents=True)
    (tmp_path / "slow" / "optax" / "__init__.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.setitem(spark.sparkContext.environment, "PYTHONPATH", str(tmp_path / "slow"))
    assert "made no progress for worker_timeout = 2 seconds" in refusal(trained, tmp_path, capsys, worker_timeout=2)


@slow
def test_a_warm_start_with_several_labels_and_callbacks_is_the_same_on_two_workers(spark, several, tmp_path, capsys):
    seen = {1: [], 2: []}
    runs = {}
    for count, epochs in seen.items():
        options = {"init_from": several / "run", "workers": count, "progress": True}
        callbacks = [epochs.append, lambda epoch: epoch["epoch"] == 2]
        runs[count] = jobs.train(several / "run" / "data", tmp_path / str(count), callbacks=callbacks, **options)
        assert "epoch 2/3" in capsys.readouterr().out
    assert results(runs[2]) == results(runs[1])
    assert seen[2] == seen[1] and len(seen[2]) == 2
    assert not (tmp_path / "2" / "workers").exists()


@slow
@pytest.mark.parametrize("model", ["sasrec", pytest.param("two_tower", marks=pytest.mark.extended)])
@pytest.mark.extended
def test_events_with_sharded_tables_train_on_two_workers_that_share_an_object_store(
    spark, on_events, s3_server, tmp_path, model
):
    config = {"model": {"name": model}, "train": {"epochs": 1, "sampled_negatives": 9, "embedding_updates": "sparse"}}
    alone = jobs.train(on_events / "run" / "data", tmp_path, config)
    on_workers = jobs.train(on_events / "run" / "data", s3_server.uri(f"workers-{model}"), config, workers=2)
    assert results(on_workers) == results(alone)


@slow
@pytest.mark.extended
def test_a_loss_that_turns_nan_on_workers_is_not_tried_again(spark, trained, tmp_path, recwarn):
    with pytest.raises(jobs.JobError, match="the loss turned NaN"):
        jobs.train(trained / "run" / "data", tmp_path, {"optimizer": {"learning_rate": 1e30}}, workers=2)
    assert not [warning for warning in recwarn if "Restarting" in str(warning.message)]


@pytest.mark.parametrize(("count", "message"), [(3, "3 devices can't share 8 lanes"), (0, "at least 1")])
def test_an_impossible_number_of_workers_is_refused(trained, tmp_path, capsys, count, message):
    assert message in refusal(trained, tmp_path, capsys, workers=count)


def test_a_missing_device_is_refused_before_spark_starts(trained, tmp_path):
    arguments = ["train", trained / "clicks.csv", "--label=clicked", "--out", tmp_path / "run", "--device=tpu"]
    done = tensorspan(*arguments, JAX_PLATFORMS="cpu")
    assert done.returncode == 2 and "tensorspan[tpu]" in done.stderr
    assert not done.stdout and not (tmp_path / "run").exists()


def test_a_tasks_gpus_count_among_those_that_its_executor_sees():
    def visible(inherited, gpus):
        return worker_environment(inherited, gpus).get("CUDA_VISIBLE_DEVICES")

    assert visible({}, ["2", "3"]) == "2,3" and visible({}, []) is None and visible({}, ["GPU-ab"]) == "GPU-ab"
    assert visible({"CUDA_VISIBLE_DEVICES": "4,6"}, ["1"]) == "6"
