"""Draw a table's initial values, either at once or lazily for any range of its rows."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry2x32_p

from .lazy_array import LazyArray

_is_lazy = contextvars.ContextVar("is_lazy", default=False)


@contextlib.contextmanager
def lazy_tables() -> Iterator[None]:
    """Build a model in this context if its tables may be too large for one device.

    A new `Embedding` with declared inputs draws its vectors only in `Trainer.init`. Other arrays go to host memory.
    """
    token = _is_lazy.set(True)
    try:
        with on_host():
            yield
    finally:
        _is_lazy.reset(token)


def on_host() -> contextlib.AbstractContextManager[object]:
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU
        return contextlib.nullcontext()


def init_table(key: jax.Array, rows: int, dim: int, scale: float, may_be_lazy: bool) -> jax.Array | LazyArray:
    """Draw a normal `(rows, dim)` table. Within `lazy_tables`, and with `may_be_lazy`, return it as a `LazyArray`."""
    if not (may_be_lazy and _is_lazy.get()):
        return jax.random.normal(key, (rows, dim), jnp.float32) * scale

    def read(start: int, stop: int) -> np.ndarray:
        offset = np.array(divmod(start * dim, 1 << 32), np.uint32)  # as its high and low words
        key_data = jnp.concatenate([jax.random.key_data(key)[:2], offset])
        offset_key = jax.random.wrap_key_data(key_data, impl=OFFSET_THREEFRY)
        return np.asarray(jax.random.normal(offset_key, (stop - start, dim), jnp.float32) * scale)

    return LazyArray((rows, dim), np.dtype(np.float32), read)


def _bits_from(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    """Generate threefry's bits from the offset that the key's last two words hold.

    JAX's random bits at a position are a hash of the key and that position, so earlier bits needn't be generated.
    """
    first, second, offset_high, offset_low = key
    low = offset_low + jnp.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    high = offset_high + (low < offset_low)  # the carry
    one, other = threefry2x32_p.bind(first, second, high, low)
    return one ^ other


def _unused(*arguments: object) -> jax.Array:
    raise TypeError("this key only draws a table's rows.")


OFFSET_THREEFRY = define_prng_impl(key_shape=(4,), seed=_unused, split=_unused, random_bits=_bits_from, fold_in=_unused)
