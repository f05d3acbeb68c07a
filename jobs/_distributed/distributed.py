"""Connect a worker to the others through `jax.distributed`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._base.errors import JobError

XLA_EXCHANGE_SECONDS = 1800  # XLA's default timeout for a collective between CPUs


def check_tls() -> None:
    """Raise `JobError` if the environment has TLS settings that this JAX would ignore, and so send plain text."""
    if any(name.startswith("JAX_MTLS_") for name in os.environ) and "jax_mtls_cert_file" not in jax.config.values:
        raise JobError(f"JAX_MTLS_* is set, and JAX {jax.__version__} has no TLS. Upgrade JAX, or unset those.")


@contextlib.contextmanager
def connected(rank: int, size: int, host: str, coordinator: str, seconds: float) -> Iterator[None]:
    """Join the other workers for the duration of the block. A process can do this only once.

    The worker listens only on `host`. `coordinator` is the address of rank 0, and `seconds` is the timeout.
    """
    if any(name.lower().endswith("_proxy") for name in os.environ):  # gRPC would reach the coordinator by proxy
        os.environ.update(no_grpc_proxy=coordinator.rpartition(":")[0].strip("[]"))
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    _extend_timeouts(seconds)
    jax.distributed.initialize(
        coordinator,
        size,
        rank,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
        initialization_timeout=math.ceil(seconds),
        shutdown_timeout_seconds=math.ceil(seconds),
    )
    _bind_cpu_collectives(host)
    _connect_cpu_collectives(seconds)
    yield
    jax.distributed.shutdown()


def _extend_timeouts(seconds: float) -> None:
    """Keep JAX's and XLA's own limits from ending a wait that `worker_timeout` allows."""
    minutes = math.ceil(seconds / 60)
    for name in ("jax_cpu_get_local_topology_timeout_minutes", "jax_cpu_get_global_topology_timeout_minutes"):
        jax.config.update(name, max(minutes, jax.config.values[name]))
    if seconds > XLA_EXCHANGE_SECONDS:
        flag = f"--xla_cpu_collective_timeout_seconds={math.ceil(seconds)}"
        os.environ["XLA_FLAGS"] = f"{flag} {os.environ.get('XLA_FLAGS', '')}".strip()


def _connect_cpu_collectives(seconds: float) -> None:
    """Run a first collective now, while all workers are at the same point.

    Gloo connects during the first collective, and waits a fixed 30 seconds for its peers. By the first real one,
    workers may be minutes apart, since each reads its own data. Later collectives reuse the connections.
    """
    from jax._src import distributed

    try:
        devices = sorted(jax.devices("cpu"), key=lambda device: device.process_index)
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU, or JAX can't start, which the job will report
        return
    mesh = Mesh(np.array(devices).reshape(jax.process_count("cpu"), -1), ("processes", "local"))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    client = distributed.global_state.client
    assert client is not None
    # Each group of devices has its own connections. The step uses all devices, and `ProcessGroup` one per process.
    for number, axes in enumerate([("processes", "local"), ("processes",)]):
        zeros = np.zeros(len(devices), np.int32)
        split = jax.make_array_from_callback(zeros.shape, NamedSharding(mesh, PartitionSpec(axes)), zeros.__getitem__)
        program = gather.lower(split).compile()
        client.wait_at_barrier(f"tensorspan-connect-{number}", math.ceil(seconds * 1000))
        program(split).block_until_ready()


def _bind_cpu_collectives(host: str) -> None:
    """Make Gloo listen on `host`, for which JAX has no option.

    By default it listens on the address of the machine's host name, which the other workers may not reach.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make() -> _jax.CpuCollectives:
        # Gloo's thread spins on a lock. SCHED_BATCH keeps it from preempting the lock's holder when it wakes.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)

    with ThreadPoolExecutor(1) as pool:  # a separate thread, so that only Gloo's thread inherits that policy
        collectives = pool.submit(make).result()
    client = functools.partial(xla_bridge.make_cpu_client, collectives=collectives)
    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
