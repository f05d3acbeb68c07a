"""Which address a worker listens on, and which GPU a worker or a scoring task gets."""

import socket

import jax
import pytest

from tensorspan import jobs
from tensorspan.jobs._config.config import read_config
from tensorspan.jobs._distributed.distributed import check_tls
from tensorspan.jobs._distributed.gpus import check_gpus_not_shared
from tensorspan.jobs._distributed.supervisor import FAILURE_MARKER, network_for, own_address
from tensorspan.jobs._inference.device import scoring_device


@pytest.mark.parametrize(
    ("executor", "network", "expected"),
    [
        ("127.0.0.1:4040", None, (socket.AF_INET, "127.0.0.1")),
        ("localhost", None, (socket.AF_INET, "127.0.0.1")),
        ("[::1]:4040", None, (socket.AF_INET6, "::1")),
        ("[0:0:0:0:0:0:0:1]:4040", None, (socket.AF_INET6, "::1")),
        ("[::1]:4040", "127.0.0.0/8", (socket.AF_INET, "127.0.0.1")),
    ],
)
def test_a_workers_address(executor, network, expected):
    assert own_address(executor, network) == expected


@pytest.mark.parametrize(
    ("executors", "listen", "secured_by", "expected"),
    [
        (["a:1", "b:1"], None, None, None),
        (["a:1", "b:1"], "10.1.0.0/16", "spark.authenticate", "10.1.0.0/16"),
        (["a:1", "a:2"], None, "spark.authenticate", "127.0.0.0/8"),
    ],
)
def test_the_network_of_workers(executors, listen, secured_by, expected):
    assert network_for(executors, listen, secured_by) == expected


def test_where_spark_authenticates_workers_on_two_machines_are_refused_without_listen():
    with pytest.raises(RuntimeError) as raised:
        network_for(["a:1", "b:1"], None, "spark.authenticate")
    message = bytes.fromhex(str(raised.value).removeprefix(FAILURE_MARKER)).decode()
    assert "spark.authenticate = true, and the workers on a and b" in message and "[train] listen" in message


def test_listen_takes_a_network():
    with pytest.raises(jobs.JobError, match=r"listen = 'eth0' is not a network address\. Write it as 10"):
        read_config({"train": {"listen": "eth0"}})


def reports(*changes):
    usual = {"platform": "gpu", "host": "a", "executor": "a:1", "gpus": [], "visible": [], "devices": 2}
    return [usual | {"rank": rank} | change for rank, change in enumerate(changes)]


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({}, {"executor": "a:2"}, "0"),
        ({"gpus": ["1"]}, {"gpus": ["1"]}, "1"),  # half a GPU for each task
        ({"visible": ["2", "3"]}, {"visible": ["3", "4"]}, "3"),
        ({}, {"host": "b"}, None),
        ({"gpus": ["0"]}, {"gpus": ["1"]}, None),
        ({"gpus": ["0"]}, {"gpus": ["0"], "executor": "a:2"}, None),
        ({"platform": "cpu"}, {"platform": "cpu"}, None),
    ],
)
def test_workers_that_would_share_a_gpu_are_refused(first, second, shared):
    if shared is None:
        assert check_gpus_not_shared(reports(first, second)) is None
        return
    with pytest.raises(jobs.JobError, match=rf"workers 0 and 1 on a would share GPU {shared}\. .*gpu\.amount=1"):
        check_gpus_not_shared(reports(first, second))


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="needs a machine without a TPU")
def test_a_device_that_is_asked_for_must_be_there_and_the_runs_own_need_not(trained):
    assert scoring_device(None, "tpu") == jax.local_devices()[0]
    with pytest.raises(jobs.JobError, match="JAX finds no tpu here"):
        jobs.load(trained / "run", device="tpu").predict({})


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "tpu", reason="needs a machine without a TPU")
@pytest.mark.extended
def test_a_device_that_is_asked_for_must_be_on_the_executors(trained, spark):
    frame = spark.read.csv(str(trained / "clicks.csv"), header=True, inferSchema=True)
    with pytest.raises(Exception, match="JAX finds no tpu here"):
        jobs.load(trained / "run", device="tpu").predict(frame.limit(1)).collect()


def test_certificates_that_jax_would_ignore_are_refused(monkeypatch):
    monkeypatch.setenv("JAX_MTLS_CA_FILE", "authority.pem")
    if "jax_mtls_ca_file" in jax.config.values:
        assert check_tls() is None
        return
    with pytest.raises(jobs.JobError, match="has no TLS"):
        check_tls()
