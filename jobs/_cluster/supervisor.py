"""A barrier task, which starts a worker and outlives it.

`jax.distributed` starts once in a process, and Spark reuses its Python workers, so each task runs a fresh one.
This file is sent to the executors by value, and so can say that they lack tensorspan. It imports none of it.
"""

from __future__ import annotations

import importlib.util
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

MARK = "tensorspan-worker:"
NEEDED = ("tensorspan", "jax", "equinox", "optax", "safetensors")
LOG_BYTES = 2000


def supervise(order: bytes, batches: object) -> Iterator[pa.RecordBatch]:
    """Yields the worker's report as JSON. `order` is a pickled function of the worker's place."""
    from pyspark import BarrierTaskContext

    context = BarrierTaskContext.get()
    rank = context.partitionId()
    tasks = context.getTaskInfos()
    host = socket.gethostbyname(tasks[rank].address.rpartition(":")[0] or tasks[rank].address)
    with socket.create_server((host, 0)) as probe:  # held until all have one, so that no other takes it
        coordinator = context.allGather(f"{host}:{probe.getsockname()[1]}")[0]
    gpus = context.resources()["gpu"].addresses if "gpu" in context.resources() else []
    place = {"rank": rank, "size": len(tasks), "host": host, "coordinator": coordinator}
    report: dict[str, Any] = place | {"python": sys.executable}
    report["missing"] = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if not report["missing"]:
        report |= _run(order, place, worker_environment(os.environ, gpus))
    yield pa.record_batch([pa.array([json.dumps(report | {"gpus": list(gpus)})])], names=["report"])


def worker_environment(inherited: Mapping[str, str], gpus: Sequence[str]) -> dict[str, str]:
    environment = dict(inherited, PYTHONPATH=os.pathsep.join(sys.path))
    if gpus:  # Spark's addresses count among the GPUs that its executor sees
        visible = dict(enumerate(filter(None, inherited.get("CUDA_VISIBLE_DEVICES", "").split(","))))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.get(int(a), a) if a.isdigit() else a for a in gpus)
    return environment


def _run(order: bytes, place: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="tensorspan-") as folder, open(Path(folder, "log"), "w+b") as log:
        result = Path(folder, "result")
        command = [sys.executable, "-m", "tensorspan.jobs._cluster.worker", str(result)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, bufsize=0
        ) as child:
            try:
                assert child.stdin is not None
                # The pipe stays open: its end tells the worker that this process is gone.
                with open(child.stdin.fileno(), "wb", closefd=False) as pipe:
                    pickle.dump((order, place), pipe)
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
    how = f"was killed by signal {-child.returncode}" if child.returncode < 0 else f"exited with {child.returncode}"
    last = text[-LOG_BYTES:].strip().rpartition("\n")[2]
    message = f"worker {place['rank']} on {place['host']} {how}"
    if last and child.returncode != -9:  # after SIGKILL the last line is no cause
        message += f": {last}"
    raise RuntimeError(MARK + message.encode().hex())
