"""A standalone cluster whose driver and executors each have a network namespace and a local disk of their own."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pyspark
import pytest
from hosts import IPV6_NETWORK, hosts
from servers import running
from support import QUICK_START, child_environment, wait_for

from tensorspan import jobs

pytestmark = pytest.mark.slow

SCRIPTS = Path(sys.executable).parent
SPARK_HOME = Path(pyspark.__file__).parent
MASTER = "spark://10.77.0.1:7077"
ENCRYPTED = "--conf=spark.io.encryption.enabled=true"
CONFIG = """
[optimizer]
clip_norm = 0.05
[train]
batch_size = 256
epochs = 2
patience = 0
checkpoint_steps = 5
embedding_updates = "sparse"
"""


def environment_of(host):
    return child_environment(
        SPARK_HOME=str(SPARK_HOME),
        SPARK_LOCAL_IP=host.address,
        SPARK_LOCAL_HOSTNAME=host.address,
        SPARK_LOCAL_DIRS=str(host.disk),
        TMPDIR=str(host.disk),
        SPARK_DAEMON_MEMORY="256m",
        SPARK_DAEMON_JAVA_OPTS=f"{QUICK_START} -Dspark.master.rest.enabled=false",
    )


@contextlib.contextmanager
def daemon(host, folder, command, ready):
    folder.mkdir()
    with running(host.command(*command), folder, [], env=environment_of(host)) as process:
        wait_for(lambda: process.poll() is not None or ready in (folder / "server.log").read_text(), ready)
        assert process.poll() is None, (folder / "server.log").read_text()[-3000:]
        yield process


@pytest.fixture(scope="module")
def cluster(spark, tmp_path_factory):
    """The driver's host, which has the master too, and each other host with the process of its Spark worker."""
    folder = tmp_path_factory.mktemp("machines")
    launch = SPARK_HOME / "bin" / "spark-class"
    with hosts(folder, 3) as (first, *others), contextlib.ExitStack() as stack:
        master = [launch, "org.apache.spark.deploy.master.Master", "--host", first.address, "--port", 7077]
        stack.enter_context(daemon(first, folder / "master", master, "ALIVE"))
        workers = {}
        for host in others:
            command = [launch, "org.apache.spark.deploy.worker.Worker", "--host", host.address, "--cores", 4]
            command += ["--memory", "2g", "--work-dir", host.disk / "work", MASTER]
            process = stack.enter_context(daemon(host, folder / host.address, command, "Successfully registered"))
            workers[host] = psutil.Process(process.pid)
        yield first, workers


def spark_submit(host, *arguments):
    settings = {
        "spark.driver.host": host.address,
        "spark.ui.enabled": "false",
        "spark.executor.extraJavaOptions": QUICK_START,
        "spark.pyspark.python": sys.executable,
    }
    options = [f"--conf={key}={value}" for key, value in settings.items()]
    return [SCRIPTS / "spark-submit", "--master", MASTER, *options, *arguments]


@contextlib.contextmanager
def started(host, folder, command):
    with open(folder / "log", "w") as log:
        options = {"stdout": log, "stderr": log, "env": environment_of(host), "start_new_session": True}
        process = subprocess.Popen(host.command(*command), cwd=folder, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def alone(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    (folder / "job.toml").write_text(CONFIG)
    return jobs.train(trained / "run" / "data", folder / "run", folder / "job.toml").metrics["weights_sha256"]


def arguments(trained, workers):
    return ["train", trained / "run" / "data", "--config=job.toml", "--out=run", f"--workers={workers}"]


def hash_in(folder):
    return json.loads((folder / "run" / "metrics.json").read_text())["weights_sha256"]


SCRIPT = """
import pathlib, subprocess, sys, tomllib
from pyspark.sql import SparkSession
from tensorspan import jobs

data, own_disk, network, *namespaces = sys.argv[1:]
config = tomllib.loads(pathlib.Path("job.toml").read_text())
SparkSession.builder.getOrCreate()

def list_sockets(epoch):
    for namespace in namespaces:
        subprocess.run(["ip", "netns", "exec", namespace, "ss", "-Htln"], check=True)

for out, listen in [("run", None), ("run", "10.78.0.0/16"), (own_disk + "/run", network), ("run", network)]:
    try:
        config["train"]["listen"] = listen
        jobs.train(data, out, config, workers=2, callbacks=[list_sockets])
    except jobs.JobError as error:
        print("refused:", error, flush=True)
"""


@pytest.mark.extended
def test_workers_on_two_machines_train_only_with_a_network_and_a_disk_that_they_share(
    cluster, trained, alone, tmp_path
):
    """Spark encrypts here, so the workers need `listen`. One driver makes three wrong attempts, and a right one."""
    driver, workers = cluster
    (tmp_path / "job.toml").write_text(CONFIG)
    (tmp_path / "script.py").write_text(SCRIPT)
    options = [ENCRYPTED, "--executor-cores=1", "--total-executor-cores=2"]
    script = ["script.py", trained / "run" / "data", driver.disk, IPV6_NETWORK, *(host.namespace for host in workers)]
    with started(driver, tmp_path, spark_submit(driver, *options, *script)) as process:
        assert process.wait(600) == 0, (tmp_path / "log").read_text()[-5000:]
    log = (tmp_path / "log").read_text()
    no_network, wrong_network, own_disk = re.findall("refused: .*", log)
    assert "no authentication or encryption" in no_network
    assert "has no address in [train] listen" in wrong_network
    assert "doesn't share" in own_disk
    assert all(f"[{host.ipv6}]:" in log for host in workers)
    assert hash_in(tmp_path) == alone


@pytest.mark.skipif(pyspark.__version__ < "4", reason="pyspark 3.5 comes without the Connect server")
@pytest.mark.extended
def test_four_workers_train_through_spark_connect(cluster, trained, alone, tmp_path):
    driver, _ = cluster
    (tmp_path / "job.toml").write_text(CONFIG)
    server = spark_submit(
        driver,
        f"--conf=spark.connect.grpc.binding.address={driver.address}",
        "--conf=spark.scheduler.minRegisteredResourcesRatio=1",
        "--conf=spark.cores.max=8",
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"),
    )
    variables = f"SPARK_DAEMON_MEMORY=1g PYSPARK_PYTHON={shlex.quote(sys.executable)}"  # it runs the driver
    with_python = ["sh", "-c", f"{variables} exec " + shlex.join(map(str, server))]
    with daemon(driver, tmp_path / "server", with_python, "Spark Connect server started"):
        client = [SCRIPTS / "tensorspan", *arguments(trained, 4), f"--master=sc://{driver.address}:15002"]
        with started(driver, tmp_path, client) as process:
            assert process.wait(600) == 0, (tmp_path / "log").read_text()[-5000:]
    assert hash_in(tmp_path) == alone and "in 4 workers" in (tmp_path / "log").read_text()
