"""Real servers for the tests, on loopback."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import socketserver
import subprocess
import sysconfig
import threading
import venv
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
import pyarrow.fs
import pytest
from support import QUICK_START, TESTS, TOOLS, child_environment, free_port, listening, wait_for

HADOOPS_KEYS = "hadoops-key", "a-secret-for-no-log"  # the S3 server takes these, besides the environment's
LIMITED_KEYS = "limited-key", "limited-secret"  # these reach only what is below bucket/limited/run/


@contextlib.contextmanager
def running(command, folder, ports, host="127.0.0.1", **options):
    with open(folder / "server.log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True, **options)
    try:
        wait_for(lambda: process.poll() is not None or all(listening(port, host) for port in ports), command[0])
        assert process.poll() is None, (folder / "server.log").read_text()[-3000:]
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def bare_python(folder, packages):
    """An interpreter that has only those installed packages whose folder starts with one of `packages`."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if packages(entry.name):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def python_without_tensorspan(folder):
    """An interpreter with what pyspark needs, the decoders of images and text, and no more."""
    needed = (
        "numpy",
        "pyarrow",
        "pandas",
        "dateutil",
        "six",
        "pytz",
        "tzdata",
        "PIL",
        "pillow",
        "cykooz",
        "tokenizers",
    )
    return bare_python(folder, lambda name: name.startswith(needed))


@contextlib.contextmanager
def connect_session(folder, changes=None, python=None):
    import pyspark
    from pyspark.sql.connect.session import SparkSession

    python = python or python_without_tensorspan(folder / "python")
    port = free_port()
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.maxResultSize": "64m",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 4,
    } | (changes or {})
    command = [
        str(Path(pyspark.__file__).parent / "bin" / "spark-submit"),
        *("--master", "local[2,3]", "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
        *(f"--conf={key}={value}" for key, value in settings.items()),
        "spark-internal",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PYSPARK_PYTHON": str(python), "SPARK_HOME": str(Path(pyspark.__file__).parent)}
    with running(command, folder, [port], env=environment):
        session = SparkSession(f"sc://127.0.0.1:{port}")
        # With this variable, pyspark's functions would build Connect columns for the classic session too.
        os.environ.pop("SPARK_CONNECT_MODE_ENABLED", None)
        yield session
        session.stop()


@contextlib.contextmanager
def standalone(folder, environments):
    """A master, and a worker of two cores and one declared GPU for each of `environments`. Yields its URL.

    To Spark, a worker whose SPARK_LOCAL_IP is 127.0.0.2 is on another machine.
    """
    import pyspark

    home, port = Path(pyspark.__file__).parent, free_port()
    (folder / "gpus.json").write_text(
        json.dumps([{"id": {"componentName": "spark.worker", "resourceName": "gpu"}, "addresses": ["5"]}])
    )
    options = f"{QUICK_START} -Dspark.master.rest.enabled=false -Dspark.worker.resourcesFile={folder}/gpus.json"
    common = child_environment(SPARK_HOME=str(home), SPARK_DAEMON_MEMORY="256m", SPARK_DAEMON_JAVA_OPTS=options)

    def daemon(name, kind, port, *arguments, **environment):
        (folder / name).mkdir()
        host = environment.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        command = [home / "bin" / "spark-class", f"org.apache.spark.deploy.{kind.lower()}.{kind}", "--host", host]
        command += ["--port", port, "--webui-port", free_port(), *arguments]
        return running(list(map(str, command)), folder / name, [port], host, env=common | environment)

    with contextlib.ExitStack() as stack:
        stack.enter_context(daemon("master", "Master", port))
        for index, environment in enumerate(environments):
            arguments = [
                "--cores",
                2,
                "--memory",
                "2g",
                "--work-dir",
                folder / f"work-{index}",
                f"spark://127.0.0.1:{port}",
            ]
            stack.enter_context(daemon(f"worker-{index}", "Worker", free_port(), *arguments, **environment))
        yield f"spark://127.0.0.1:{port}"


class S3(NamedTuple):
    port: int

    def uri(self, path, port=None):
        return f"s3://bucket/{path}?endpoint_override=127.0.0.1:{port or self.port}&scheme=http&region=us-east-1"

    def filesystem(self, port=None, **options):
        address = f"127.0.0.1:{port or self.port}"
        return pyarrow.fs.S3FileSystem(endpoint_override=address, scheme="http", region="us-east-1", **options)


@contextlib.contextmanager
def seaweedfs(folder):
    weed = shutil.which("weed") or shutil.which("weed", path=TOOLS / "s3" / "bin")
    if not weed:
        pytest.skip("needs SeaweedFS: run `make s3`")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    keys = [{"accessKey": key, "secretKey": secret} for key, secret in (("test", "test"), HADOOPS_KEYS)]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "List", "Tagging", "Write"]}
    limited = {
        "name": "limited",
        "credentials": [{"accessKey": LIMITED_KEYS[0], "secretKey": LIMITED_KEYS[1]}],
        "actions": [f"{action}:bucket/limited/run/*" for action in ("Read", "List", "Write")],
    }
    (folder / "keys.json").write_text(json.dumps({"identities": [identity, limited]}))
    command = [
        *(weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=64"),
        *("-volume.minFreeSpace=100MiB", "-s3.domainName=localhost", f"-s3.config={folder / 'keys.json'}"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with running(command, folder, ports.values()):
        server = S3(ports["s3.port"])

        def writable():
            with contextlib.suppress(OSError):
                filesystem = server.filesystem(allow_bucket_creation=True)
                filesystem.create_dir("bucket")
                with filesystem.open_output_stream("bucket/ready") as file:
                    return file.write(b"1")

        wait_for(writable, "the S3 server")
        yield server


BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes on to a port. It counts those that come back, notes HTTP requests, and can cut connections.

    It answers 503 itself to each PUT of a path that has `busy_for` in it.
    """

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target = target
        self.port = self.server_address[1]
        self.downloaded = 0
        self.cuts = 0
        self.requests = []
        self.busy_for = None

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.target)) as server, contextlib.suppress(OSError):

            def upload():
                with contextlib.suppress(OSError):
                    while data := client.recv(1 << 16):
                        if request := re.match(rb"([A-Z]+) (/\S*) HTTP/1", data):
                            self.requests.append((request[1].decode(), request[2].decode()))
                            if self.busy_for and request[1] == b"PUT" and self.busy_for in request[2].decode():
                                client.sendall(BUSY)
                                break
                        server.sendall(data)
                    server.shutdown(socket.SHUT_RDWR)

            threading.Thread(target=upload, daemon=True).start()
            while data := server.recv(1 << 16):
                if self.cuts and len(data) > 5000:
                    self.cuts -= 1
                    return
                self.downloaded += len(data)
                client.sendall(data)


@contextlib.contextmanager
def relayed(port):
    with Relay(port) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class Hadoop(NamedTuple):
    conf: Path
    settings: dict
    process: psutil.Process


@contextlib.contextmanager
def mini_cluster(folder):
    """Hadoop's own single-node HDFS and YARN."""
    import pyspark

    jars = Path(pyspark.__file__).parent / "jars"
    (client,) = jars.glob("hadoop-client-api-*.jar")
    if not (TOOLS / "hadoop" / client.name.replace("-api-", "-minicluster-")).exists():
        pytest.skip(f"needs the mini cluster for {client.name}: run `make hadoop`")
    shared = ("hadoop-client", "slf4j", "log4j", "jcl-over", "jakarta.activation", "jakarta.xml", "snappy")
    class_path = [TOOLS / "hadoop" / "*", *(jar for jar in jars.iterdir() if jar.name.startswith(shared))]
    command = [
        *(f"{os.environ['JAVA_HOME']}/bin/java", "-Xmx1g", "-XX:TieredStopAtLevel=1"),
        *("--add-opens", "java.base/java.lang=ALL-UNNAMED", "-cp", ":".join(map(str, class_path))),
        str(TESTS / "MiniCluster.java"),
    ]
    site = folder / "conf" / "core-site.xml"
    with running(command, folder, [], env=child_environment()) as process:
        wait_for(lambda: site.exists() or process.poll() is not None, "Hadoop", 300)
        assert site.exists(), (folder / "server.log").read_text()[-3000:]
        properties = ElementTree.parse(site).iter("property")
        settings = {entry.findtext("name"): entry.findtext("value") for entry in properties}
        cluster = Hadoop(site.parent, settings, psutil.Process(process.pid))
        try:
            yield cluster
        finally:
            for container in cluster.process.children(recursive=True):  # each has a process group of its own
                with contextlib.suppress(psutil.Error):
                    container.kill()
