"""The settings of XLA and of the process that reproducibility and speed depend on."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp

from .._nn.types import PyTree
from .portable import is_portable_by_default, make_portable, undo_portable

THREADS = 8

# glibc's parameters of `mallopt`, and Linux's values for `madvise`.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
HUGE_PAGE = 2 << 20
MADV_HUGEPAGE = 14
MADV_COLLAPSE = 25


_has_declined_portable = False


def configure(*, allocator: bool = True, portable: bool | Literal["auto"] = "auto") -> None:
    """Set this process up for reproducible and fast training.

    Importing `tensorspan.models` does the same, except for `allocator`. XLA's CPU pool gets at least 8 threads, because
    smaller pools split sums differently, so that results would depend on the number of cores. If JAX started with fewer
    threads before that import, this call gives a `RuntimeWarning`.

    Args:
        allocator: Whether to have glibc keep freed blocks of up to 256 MiB, so that each step doesn't page-fault its
            scratch memory in again. It affects only speed.
        portable: Whether training on a CPU gives the same bits on every x86-64 processor with AVX2. That holds for the
            rest of this process, and for those that it starts. `"auto"` turns it on wherever it can apply. False turns
            it off, if JAX hasn't computed anything yet.

    Raises:
        RuntimeError: If `portable` is True, and JAX has already started without it, or the processor or jaxlib doesn't
            support it.
        ValueError: If `portable` isn't True, False or `"auto"`.

    Examples:
        >>> models.configure(allocator=False)  # in a process that does other work too
    """
    global _has_declined_portable
    if portable is True:
        make_portable(_has_started())
    elif portable is False and not _has_started():
        _has_declined_portable = True
        undo_portable()
    elif portable not in (False, "auto"):
        raise ValueError(f"portable is True, False or 'auto', not {portable!r}.")
    apply_defaults()
    if allocator and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_THRESHOLD, 256 << 20):  # glibc before 2.35 refuses this threshold
            mallopt(M_TRIM_THRESHOLD, 512 << 20)
            mallopt(M_ARENA_MAX, 1)
    size = _pool_size()
    if size < THREADS and jax.default_backend() == "cpu":
        warnings.warn(
            f"JAX has started with {size} CPU threads, so these weights may differ in their last bits from "
            f"those of other machines. Set PJRT_NPROC={THREADS}, or import tensorspan.models, first.",
            RuntimeWarning,
            stacklevel=2,
        )


def apply_defaults() -> None:
    """Put the settings for reproducible results into the environment, unless JAX has already read it."""
    if _has_started():
        return
    if not _has_declined_portable and is_portable_by_default():
        make_portable(has_started=False)
    if _pool_size() < THREADS:
        os.environ["PJRT_NPROC"] = str(THREADS)


def _pool_size() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores)


def _has_started() -> bool:
    from jax._src import xla_bridge  # JAX has no public way to ask without starting the back end.

    return xla_bridge.backends_are_initialized()


def advise_huge_pages(tree: PyTree) -> None:
    """Ask Linux for huge pages under large CPU arrays. Random rows of a large table otherwise miss the TLB."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    shards = [shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]
    for shard in shards:
        if shard.device.platform != "cpu" or shard.data.nbytes < 2 * HUGE_PAGE:
            continue
        address = shard.data.block_until_ready().unsafe_buffer_pointer()
        start = address + -address % HUGE_PAGE  # the first page boundary inside the array
        length = (address + shard.data.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        for advice in (MADV_HUGEPAGE, MADV_COLLAPSE):  # A kernel may decline, which costs only speed.
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


@functools.cache
def compiler_options(device: jax.Device, small_loops: bool = False) -> dict[str, Any]:
    """Return the compiler options for an outermost `jit` on `device`, without those that this jaxlib doesn't know.

    With `small_loops`, a CPU doesn't split loops into parallel tasks, which would take longer to dispatch than to run.
    """
    by_platform: dict[str, dict[str, Any]] = {
        # YNN's fused reductions are slow, and wrong in jaxlib 0.10.2. Its plain matrix products are fast.
        "cpu": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"},
        # Autotuning picks kernels by timing them, so two processes could pick ones that round differently.
        "gpu": {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0},
    }
    if small_loops:
        by_platform["cpu"]["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    options = by_platform.get(device.platform, {})
    return {name: value for name, value in options.items() if _is_supported(name, value, device)}


def _is_supported(name: str, value: str | bool, device: jax.Device) -> bool:
    try:
        jax.jit(jnp.negative).lower(jax.device_put(1.0, device)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
