"""`--workers`, through spark-submit, on a standalone master whose executors are processes of their own."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from clicks import tensorspan
from servers import python_without_tensorspan, standalone
from support import QUICK_START, child_environment, wait_for

from tensorspan import jobs
from tensorspan.jobs._distributed.supervisor import worker_environment

slow = pytest.mark.slow
TAG = uuid.uuid4().hex  # in the environment of every process of this cluster
CONFIG = """
[model]
batch_norm = true
[train]
batch_size = 64
epochs = 4
patience = 0
plateau_factor = 0.5
checkpoint_steps = 10
"""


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
    """The arguments of a job, and the hash that one process gets from it."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "config.toml").write_text(CONFIG)
    alone = jobs.train(trained / "run" / "data", folder / "run", folder / "config.toml")
    return ["train", trained / "run" / "data", "--config", folder / "config.toml"], alone.metrics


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


def submit(master, folder, *arguments, status=0, **settings):
    with submitted(master, folder, *arguments, **settings) as process:
        assert process.wait(600) == status, (folder / "log").read_text()[-5000:]
    return (folder / "log").read_text()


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


def hash_of(run):
    return json.loads((run / "metrics.json").read_text())["weights_sha256"]


@slow
def test_one_submitted_job_does_the_etl_and_trains_on_four_workers_to_one_workers_bits(master, trained, job, tmp_path):
    from clicks import CONFIG as ETL

    features = "".join(
        f'"{name}".{key} = {json.dumps(x)}\n' for name, f in ETL["features"].items() for key, x in f.items()
    )
    model = "".join(f"{key} = {json.dumps(value)}\n" for key, value in ETL["model"].items())
    rest = f"shard_tables = true\n[optimizer]\nlearning_rate = 0.01\n[features]\n{features}"
    (tmp_path / "job.toml").write_text(CONFIG.replace("[model]\n", f"[model]\n{model}") + rest)
    flags = ["--label=clicked", "--drop=row", "--config=job.toml", "--out=run", "--workers=4"]
    log = submit(master, tmp_path, "train", trained / "clicks.csv", *flags)
    found = jobs.load(tmp_path / "run").metrics
    assert [found[key] for key in ("weights_sha256", "history", "test")] == [
        job[1][key] for key in ("weights_sha256", "history", "test")
    ]
    assert "in 4 workers" in log and "epoch 4/4" in log and not (tmp_path / "run" / "workers").exists()
    assert "warning: worker 0 has optax" in log and "0.0.1" in log


@slow
@pytest.mark.parametrize("model", ["sasrec", "two_tower"])
def test_events_with_sampled_negatives_train_on_two_workers_as_on_one(master, on_events, tmp_path, model):
    (tmp_path / "job.toml").write_text(
        f'model.name = "{model}"\ntrain = {{ epochs = 2, sampled_negatives = 9, embedding_updates = "sparse" }}'
    )
    submit(master, tmp_path, "train", on_events / "run" / "data", "--config=job.toml", "--out=run", "--workers=2")
    alone = jobs.train(on_events / "run" / "data", tmp_path / "alone", tmp_path / "job.toml")
    for key in ("weights_sha256", "history", "test", "popular"):
        assert jobs.load(tmp_path / "run").metrics[key] == alone.metrics[key], key


@slow
def test_several_labels_and_vectors_train_and_warm_start_on_two_workers_as_on_one(master, several, tmp_path):
    data = several / "run" / "data"
    submit(master, tmp_path, "train", data, "--out=run", "--workers=2")
    submit(master, tmp_path, "train", data, "--out=warm", "--workers=2", "--epochs=1", "--init-from=run")
    alone = jobs.train(data, tmp_path / "alone", {"train": {"epochs": 1}}, init_from=several / "run", progress=True)
    for found, expected in ((tmp_path / "run", jobs.load(several / "run")), (tmp_path / "warm", alone)):
        for key in ("weights_sha256", "valid", "test", "importance", "parent"):
            assert jobs.load(found).metrics.get(key) == expected.metrics.get(key), key


@slow
def test_a_killed_worker_and_a_stuck_one_restart_the_job_to_the_same_bits(master, job, tmp_path):
    (tmp_path / "job.toml").write_text(CONFIG + "worker_timeout = 40")
    with submitted(master, tmp_path, *job[0], "--config=job.toml", "--out=run", "--workers=2") as process:
        await_step(process, tmp_path / "run", 10)
        assert {
            c.laddr.ip.removeprefix("::ffff:") for w in workers() for c in w.net_connections() if c.status == "LISTEN"
        } == {"127.0.0.1"}
        workers()[-1].kill()
        wait_for(lambda: "resuming" in (tmp_path / "log").read_text(), "the restart", 300)
        resumed = re.search(r"resuming after step (\d+)", (tmp_path / "log").read_text())[1]
        await_step(process, tmp_path / "run", int(resumed) + 10)
        workers()[0].suspend()
        assert process.wait(600) == 0, (tmp_path / "log").read_text()[-5000:]
    log = (tmp_path / "log").read_text()
    assert log.count("Restarting from the last checkpoint") == log.count("resuming after step") == 2
    assert "made no progress" in log and hash_of(tmp_path / "run") == job[1]["weights_sha256"]


@slow
def test_a_killed_driver_leaves_no_worker_and_other_workers_resume_to_the_same_bits(master, job, tmp_path):
    gpus = {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 1}
    with submitted(master, tmp_path, *job[0], "--out=run", "--workers=2", **gpus) as process:
        await_step(process, tmp_path / "run", 20)
        assert [worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers()] == ["5", "5"]
        os.killpg(process.pid, signal.SIGKILL)
    assert "the GPU 5, and it will train on the CPU" in (tmp_path / "log").read_text()
    assert not (tmp_path / "run" / "run.json").exists()
    two_each = {"spark.executorEnv.JAX_NUM_CPU_DEVICES": 2}
    log = submit(master, tmp_path, *job[0], "--out=run", "--workers=4", "--resume", **two_each)
    assert "resuming after step" in log and "on 8 x CPU" in log
    assert hash_of(tmp_path / "run") == job[1]["weights_sha256"]


@slow
@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--workers=8", "--config=quick.toml"], {}, "task slot(s). Use fewer workers"),
        ([], {"spark.dynamicAllocation.enabled": "true"}, "spark.dynamicAllocation.enabled=false"),
        ([], {"spark.executorEnv.JAX_NUM_CPU_DEVICES": 3}, "6 devices can't share 8 lanes"),
        (["--out=/proc/self/cwd/run"], {}, "doesn't share"),  # each process has its own
        ([], {"spark.pyspark.python": "bare"}, "lacks tensorspan, jax"),
    ],
    ids=["slots", "dynamic", "devices", "path", "package"],
)
def test_an_unfit_cluster_is_refused_before_the_etl(master, trained, tmp_path, flags, settings, message):
    (tmp_path / "quick.toml").write_text("[train]\nworker_timeout = 3")
    if "spark.pyspark.python" in settings:
        settings = {"spark.pyspark.python": python_without_tensorspan(tmp_path / "python")}
    arguments = ["train", trained / "clicks.csv", "--label=clicked", "--out=run", "--workers=2", *flags]
    log = submit(master, tmp_path, *arguments, status=2, **settings)
    assert message in log and "\nreading" not in log and not (tmp_path / "run").exists()


@slow
@pytest.mark.parametrize("out", ["scores", "scores.csv"])
def test_predict_finds_out_that_the_executors_wrote_elsewhere(master, trained, tmp_path, out):
    arguments = ["predict", trained / "run", trained / "clicks.csv", "--out", f"/proc/self/cwd/{out}"]
    log = submit(master, tmp_path, *arguments, status=2, **{"spark.cores.max": 1})
    assert "scored 3,000 rows, and the driver finds 0" in log and not (tmp_path / out).exists()


@slow
def test_workers_share_an_object_store(job, spark, s3_server):
    run = jobs.train(job[0][1], s3_server.uri("workers"), job[0][3], workers=2)
    assert run.metrics["weights_sha256"] == job[1]["weights_sha256"]


@slow
def test_python_trains_on_workers_of_its_own_session(job, session, tmp_path, monkeypatch, capsys):
    if "connect" in type(session).__module__:  # that server's executors have no JAX
        monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
        with pytest.raises(jobs.JobError, match=r"worker 0 on 127\.0\.0\.1 lacks tensorspan.*--archives"):
            jobs.train(session.range(9), tmp_path, {"data": {"label": "id"}}, workers=2)
        return
    run = jobs.train(job[0][1], tmp_path / "run", job[0][3], workers=2, progress=True)
    assert run.metrics["weights_sha256"] == job[1]["weights_sha256"] and "epoch 2/4" in capsys.readouterr().out
    with pytest.raises(jobs.JobError, match="the loss turned NaN"):  # and no restart, which would warn
        jobs.train(job[0][1], tmp_path / "nan", {"optimizer": {"learning_rate": 1e30}}, workers=2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workers=3", "3 devices can't share 8 lanes"),
        ("--workers=0", "at least 1"),
        ("--device=tpu", "tensorspan[tpu]"),
    ],
)
def test_what_can_not_run_is_refused_before_spark_starts(trained, tmp_path, flag, message):
    done = tensorspan(
        "train", trained / "clicks.csv", "--label=clicked", "--out", tmp_path / "run", flag, JAX_PLATFORMS="cpu"
    )
    assert done.returncode == 2 and message in done.stderr and not done.stdout and not (tmp_path / "run").exists()


def test_a_tasks_gpus_count_among_those_that_its_executor_sees():
    def visible(inherited, gpus):
        return worker_environment(inherited, gpus).get("CUDA_VISIBLE_DEVICES")

    assert visible({}, ["2", "3"]) == "2,3" and visible({}, []) is None and visible({}, ["GPU-ab"]) == "GPU-ab"
    assert visible({"CUDA_VISIBLE_DEVICES": "4,6"}, ["1"]) == "6"
