"""Restrict XLA to arithmetic that gives the same bits on every x86-64 processor with AVX2.

The settings go into the environment, which XLA reads once, when JAX starts. XLA ignores a limit on the instruction set
among a single program's options.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import pkgutil
from pathlib import Path

import jaxlib.version

# By default XLA sums with the processor's widest vectors, and computes roots from the processor's own estimates.
XLA_FLAGS = ("--xla_cpu_max_isa=AVX2", "--xla_cpu_enable_platform_dependent_math=false")
ONEDNN_LIMIT = "ONEDNN_MAX_CPU_ISA"  # XLA hands some work to oneDNN, which doesn't obey its flags
LEAST_JAXLIB = (0, 10, 2)


def is_portable() -> bool:
    """Tell whether the environment has the settings, from `make_portable` or from the parent process."""
    return set(XLA_FLAGS) <= set(_flags()) and os.environ.get(ONEDNN_LIMIT) == "AVX2"


def is_portable_by_default() -> bool:
    """Tell whether `portable = "auto"` means yes on this machine."""
    return _why_unsupported() is None and not _has_own_settings() and not _has_other_xla()


def make_portable(has_started: bool) -> None:
    """Add the settings to the environment. Raises `RuntimeError` if they can't take effect."""
    if obstacle := _why_unsupported():
        raise RuntimeError(obstacle)
    if is_portable():
        return
    if has_started:
        raise RuntimeError(
            "portable comes too late: JAX has started in this process. In a new one, call "
            "models.configure(portable=True) before JAX computes anything, such as a model's first weights."
        )
    os.environ["XLA_FLAGS"] = " ".join([*_flags(), *XLA_FLAGS])  # the last value of a repeated flag wins
    os.environ[ONEDNN_LIMIT] = "AVX2"


def undo_portable() -> None:
    """Take the settings out of the environment again. JAX must not have started."""
    if is_portable():
        os.environ["XLA_FLAGS"] = " ".join(flag for flag in _flags() if flag not in XLA_FLAGS)
        del os.environ[ONEDNN_LIMIT]


def described_processor() -> str:
    """Return the text of `/proc/cpuinfo`, or an empty string where there is none."""
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""


def _flags() -> list[str]:
    return os.environ.get("XLA_FLAGS", "").split()


def _why_unsupported() -> str | None:
    """Return the reason why the settings can't work on this machine, or None if they can."""
    if not {"avx2", "fma"} <= set(described_processor().split()):
        return "portable needs Linux on an x86-64 processor with AVX2, which this isn't. Leave it out."
    if jaxlib.version.__version_info__ < LEAST_JAXLIB:
        least = ".".join(map(str, LEAST_JAXLIB))
        return f"portable needs a later jaxlib than {jaxlib.__version__}. Run: pip install 'jax>={least}'"
    return None


def _has_own_settings() -> bool:
    """Tell whether the user gave one of the settings another value, or keeps XLA's flags in a file."""
    flags = _flags()
    if flags and not flags[0].startswith("--"):
        return True
    our_names = {flag.partition("=")[0] for flag in XLA_FLAGS}
    has_other_value = any(flag.partition("=")[0] in our_names and flag not in XLA_FLAGS for flag in flags)
    return has_other_value or os.environ.get(ONEDNN_LIMIT, "AVX2") != "AVX2"


def _has_other_xla() -> bool:
    """Tell whether JAX would load another build of XLA, which would abort the process on an unknown flag.

    The CUDA plugin doesn't count: it is built with jaxlib, so it knows the flags, and they don't affect GPU programs.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    if importlib.util.find_spec("libtpu") or "TPU_LIBRARY_PATH" in os.environ:
        return True
    plugins = [entry.name for entry in importlib.metadata.entry_points(group="jax_plugins")]
    if namespace := importlib.util.find_spec("jax_plugins"):
        plugins += [module.name for module in pkgutil.iter_modules(namespace.submodule_search_locations)]
    return any(not name.startswith("xla_cuda") for name in plugins)
