"""Choose the device that scores rows."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import jax

from .._base.errors import JobError
from .._config.settings import DeviceKind


def scoring_device(wanted: DeviceKind | None, trained_on: DeviceKind, assigned: Sequence[str] | None) -> jax.Device:
    """Return a device of the `wanted` kind or, by default, of the kind `trained_on` if this machine has one.

    `assigned` has the addresses of the GPUs that Spark gave this task, and is None outside a task.
    """
    # An executor runs several Python processes, and by default each would reserve most of every GPU.
    if assigned is not None:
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
    """Pick the GPU that Spark assigned, or else the first device. Spark and JAX both number the visible GPUs."""
    if not assigned or not assigned[0].isdigit() or devices[0].platform != "gpu":
        return devices[0]
    if int(assigned[0]) >= len(devices):
        raise JobError(
            f"Spark assigned GPU {assigned[0]}, and JAX sees only {len(devices)}. "
            "Let the executor's discovery script and CUDA_VISIBLE_DEVICES agree."
        )
    return devices[int(assigned[0])]
