"""Configure, check and describe the devices that this process trains on."""

from __future__ import annotations

import platform
import re
from importlib import metadata

import jax

from tensorspan import models
from tensorspan.models.internal import check_lanes, described_processor, is_portable, is_portable_by_default

from .._artifacts.prepared import check_cache
from .._artifacts.records import Environment
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import DeviceKind, Train

LIBRARIES = ("tensorspan", "jax", "jaxlib", "equinox", "optax", "numpy")
PORTABLE = "CPU (any x86-64 with AVX2)"


def set_up(settings: Train, *, allocator: bool) -> None:
    """Configure JAX for training. Call this before JAX starts."""
    try:
        models.configure(allocator=allocator, portable=settings.portable)
    except RuntimeError as error:
        raise JobError(f"[train] {error}") from None


def checked_environment(settings: Train, reads_remotely: bool, console: Console) -> Environment:
    """Check that this process can train with these settings, and return its environment."""
    if reads_remotely:
        check_cache(settings)
    found = environment(settings.device)
    check_portable(settings, found, console)
    return found


def check_portable(settings: Train, found: Environment, console: Console) -> None:
    """Check that this process, whose environment is `found`, will train as `portable` asks."""
    device = found["device"]
    if settings.portable is True and device != PORTABLE:
        raise JobError(f'[train] portable is for CPUs, and JAX chose {device}. Set device = "cpu".')
    if settings.portable is False and device == PORTABLE:
        console.warn(
            "portable = false comes too late: JAX has started as portable, so the weights may differ in their last "
            "bits from those of a new process. There, call models.configure(portable=False) first."
        )
    if settings.portable == "auto" and device.startswith("CPU") and device != PORTABLE and is_portable_by_default():
        console.warn(
            "JAX started without the settings of portable, so the weights may differ in their last bits from those "
            "of a new process. Import tensorspan.models before JAX computes anything, or set [train] portable = false."
        )


def devices_of(kind: DeviceKind) -> list[jax.Device]:
    """Return the devices of all processes, of the `kind` that the config's `device` names."""
    try:
        return list(jax.devices(None if kind == "auto" else kind))
    except RuntimeError as error:
        extra = {"gpu": "cuda", "tpu": "tpu"}.get(kind)
        fix = f"If this machine has one, run: pip install 'tensorspan[{extra}]'" if extra else "Check JAX_PLATFORMS."
        wanted = "device" if kind == "auto" else kind.upper()
        raise JobError(f"JAX finds no {wanted}: {error}\n{fix}") from None


def check_devices(lanes: int, devices: int) -> None:
    try:
        check_lanes(lanes, devices)
    except ValueError as error:
        raise JobError(f"{error} Set [train] lanes, or change the number of workers or visible devices.") from None


def check_workers(lanes: int, workers: int) -> None:
    if type(workers) is not int or workers < 1:
        raise JobError(f"workers must be a whole number, at least 1, not {workers!r}.")
    check_devices(lanes, workers)


def environment(kind: DeviceKind) -> Environment:
    """Describe the versions and the hardware. With the data and the config, they decide the weights' exact bits."""
    device = devices_of(kind)[0]
    hardware = {"machine": platform.machine()}
    hardware["device"] = _processor() if device.platform == "cpu" else device.device_kind
    return versions() | hardware


def versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that training uses."""
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in LIBRARIES}


def _processor() -> str:
    """Name the CPU and its widest vector instructions, which decide how XLA's sums are rounded."""
    if is_portable():
        return PORTABLE
    text = described_processor()
    if not text:
        return f"CPU ({platform.processor()})"
    names = re.findall(r"^(?:model name|CPU part)\s*: (.*)", text, re.MULTILINE)
    vector_flags = [flag for flag in ("avx512f", "avx2", "sve") if re.search(rf"\b{flag}\b", text)]  # widest first
    details = [detail.strip() for detail in (*names[:1], *vector_flags[:1])]
    return f"CPU ({', '.join(filter(None, details))})"
