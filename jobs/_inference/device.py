"""Choose the device that scores rows."""

from __future__ import annotations

import contextlib

import jax

from .._base.errors import JobError
from .._config.settings import DeviceKind


def scoring_device(kind: DeviceKind | None, trained_on: DeviceKind) -> jax.Device:
    """Return a device of this `kind` or, by default, of the kind `trained_on` if this machine has one.

    Of several, it is JAX's default device, which in a Spark task is the GPU that Spark assigned.
    """
    if kind is None:
        with contextlib.suppress(JobError):
            return scoring_device(trained_on, "auto")
    try:
        devices = jax.local_devices(backend=None if kind in (None, "auto") else kind)
    except RuntimeError as error:
        raise JobError(f"JAX finds no {kind} here: {error}\nInstall JAX for it, or leave device out.") from None
    default = jax.config.values["jax_default_device"]
    return default if default in devices else devices[0]
