"""The barrier task, which starts a worker process and reports how it ended.

`jax.distributed` can start only once in a process, and Spark reuses its Python workers, so each task starts a new
process. This module is pickled by value and imports nothing from tensorspan, so it can report that an executor lacks
the package.
"""

from __future__ import annotations

import contextlib
import importlib.util
import ipaddress
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

FAILURE_MARKER = "tensorspan-worker:"
REQUIRED_PACKAGES = ("tensorspan", "jax", "equinox", "optax", "safetensors")
LOG_BYTES = 2000
LOOPBACK = "127.0.0.0/8"


def supervise(
    read_command: Callable[[], bytes], listen: str | None, secured_by: str | None, batches: object
) -> Iterator[pa.RecordBatch]:
    """Agree on a coordinator with the other tasks, run a worker, and yield its report as one row of JSON.

    `read_command` returns the pickled function that the worker calls with its `WorkerAddress`.
    """
    from pyspark import BarrierTaskContext

    context = BarrierTaskContext.get()
    rank = context.partitionId()
    tasks = context.getTaskInfos()
    executor = tasks[rank].address
    network = network_for([task.address for task in tasks], listen, secured_by)
    family, host = own_address(executor, network)
    with socket.create_server((host, 0), family=family) as probe:  # reserves the port until all have one
        url_host = f"[{host}]" if family == socket.AF_INET6 else host
        coordinator = context.allGather(f"{url_host}:{probe.getsockname()[1]}")[0]
    gpus = context.resources()["gpu"].addresses if "gpu" in context.resources() else []
    address = {"rank": rank, "size": len(tasks), "host": host, "coordinator": coordinator}
    report: dict[str, Any] = address | {"python": sys.executable, "executor": executor}
    report["missing"] = [name for name in REQUIRED_PACKAGES if importlib.util.find_spec(name) is None]
    if not report["missing"]:
        report |= _run_worker(read_command(), address, worker_environment(os.environ, gpus))
    yield pa.record_batch([pa.array([json.dumps(report | {"gpus": list(gpus)})])], names=["report"])


def network_for(executors: Sequence[str], listen: str | None, secured_by: str | None) -> str | None:
    """Choose the network that the workers listen on. None means that each uses its executor's address.

    `secured_by` names the setting with which Spark protects its own traffic, if there is one. Workers can't protect
    theirs, so they must then stay on one machine's loopback interface, unless `listen` names a network.
    """
    if listen is not None or secured_by is None:
        return listen
    machines = sorted(set(map(_host_name, executors)))
    if len(machines) > 1:
        raise _failure(
            f"Spark has {secured_by} = true, and the workers on {machines[0]} and {machines[1]} would exchange rows "
            "and gradients with no authentication or encryption. Name a network that you trust, as in "
            '[train] listen = "10.1.0.0/16", or train without workers.'
        )
    return LOOPBACK


def _host_name(executor: str) -> str:
    return re.sub(r"(?<!:):\d+$", "", executor).strip("[]")


def own_address(executor: str, network: str | None) -> tuple[socket.AddressFamily, str]:
    """Return this machine's address in `network` or, without one, that of `executor`, which is Spark's `host:port`."""
    name = _host_name(executor)
    if network is None:
        family, *_, address = min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM), key=lambda found: found[0])
        return family, str(address[0])
    subnet = ipaddress.ip_network(network, strict=False)
    family = socket.AF_INET6 if subnet.version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect((str(next(iter(subnet.hosts()))), 1))  # this sends nothing, and only picks the route
        host = probe.getsockname()[0]
        if ipaddress.ip_address(host) in subnet:
            return family, host
    raise _failure(f"the executor on {name} has no address in [train] listen = {network!r}. Name one that all have.")


def worker_environment(inherited: Mapping[str, str], gpus: Sequence[str]) -> dict[str, str]:
    """Build the worker's environment, with this process's import path and only the GPUs that Spark assigned."""
    environment = dict(inherited, PYTHONPATH=os.pathsep.join(sys.path))
    if gpus:  # Spark's GPU addresses are indices into the GPUs that the executor sees
        visible = filter(None, inherited.get("CUDA_VISIBLE_DEVICES", "").split(","))
        name_by_address = {str(index): name for index, name in enumerate(visible)}
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(name_by_address.get(gpu, gpu) for gpu in gpus)
    return environment


def _run_worker(pickled_command: bytes, address: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    """Run `pickled_command` in a new worker process, and return its result. A failure raises its cause."""
    with tempfile.TemporaryDirectory(prefix="tensorspan-") as folder, open(Path(folder, "log"), "w+b") as log:
        result = Path(folder, "result")
        command = [sys.executable, "-m", "tensorspan.jobs._distributed.worker", str(result)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, bufsize=0
        ) as child:
            try:
                assert child.stdin is not None
                # The pipe stays open, so that end-of-file tells the worker that this process has died.
                with open(child.stdin.fileno(), "wb", closefd=False) as pipe:
                    pickle.dump((pickled_command, address), pipe)
                child.wait()
            except BrokenPipeError:
                child.wait()
            finally:
                child.kill()
        if child.returncode == 0:
            return dict(json.loads(result.read_text()))
        log.seek(0)
        text = log.read().decode(errors="replace")
    print(text, file=sys.stderr)  # into the executor's log
    outcome = f"was killed by signal {-child.returncode}" if child.returncode < 0 else f"exited with {child.returncode}"
    last_line = text[-LOG_BYTES:].strip().rpartition("\n")[2]
    message = f"worker {address['rank']} on {address['host']} {outcome}"
    if last_line and child.returncode != -9:  # after SIGKILL, the log's last line isn't the cause
        message += f": {last_line}"
    raise _failure(message)


def _failure(message: str) -> RuntimeError:
    """Make an error whose message is marked and hex-encoded, so that the driver can find it in Spark's stack trace."""
    return RuntimeError(FAILURE_MARKER + message.encode().hex())
