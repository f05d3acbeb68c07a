"""The device that scores rows."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import jax

from .._base.errors import JobError
from .._config.settings import DeviceKind


def scoring_device(wanted: DeviceKind | None, trained_on: DeviceKind, assigned: Sequence[str] | None) -> jax.Device:
    """Without a `wanted` kind, it is that of the run's config, where there is one.

    `assigned` are the GPUs that Spark gave this task, or None outside a task.
    """
    if assigned is not None:  # an executor has several Python processes, and each would take most of every GPU
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if assigned and not assigned[0].isdigit():
        os.environ["CUDA_VISIBLE_DEVICES"] = assigned[0]
    if wanted is None:
        with contextlib.suppress(JobError):
            return scoring_device(trained_on, "auto", assigned)
    try:
        devices = jax.local_devices(backend=None if wanted in (None, "auto") else wanted)
    except RuntimeError as error:
        raise JobError(f"JAX finds no {wanted} here: {error}\nInstall JAX for it, or leave device out.") from None
    return assigned_device(devices, assigned)


def assigned_device(devices: Sequence[jax.Device], assigned: Sequence[str] | None) -> jax.Device:
    """Spark's addresses count among the GPUs that its executor sees, as JAX's devices do."""
    if not assigned or not assigned[0].isdigit() or devices[0].platform != "gpu":
        return devices[0]
    if int(assigned[0]) >= len(devices):
        raise JobError(
            f"Spark assigned GPU {assigned[0]}, and JAX sees only {len(devices)}. "
            "Let the executor's discovery script and CUDA_VISIBLE_DEVICES agree."
        )
    return devices[int(assigned[0])]
