"""A sum of floats that is exact, and so is the same however devices share its terms."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

DIGIT_BITS = 4
MOST_TERMS = 1 << 32 - DIGIT_BITS  # or a sum of digits would overflow
MANTISSA_BITS = 23
LOWEST_EXPONENT = -150  # of the last bit of a float32 whose exponent field is 0
PLACES = (255 + MANTISSA_BITS) // DIGIT_BITS + 1


def digit_sums(terms: jax.Array) -> jax.Array:
    """Write float32 `(n,)`, none negative, in base 16, and add up each place's digits: uint32 `(PLACES,)`."""
    bits = jax.lax.bitcast_convert_type(terms, np.int32) & 0x7FFFFFFF
    exponent = bits >> MANTISSA_BITS
    mantissa = jnp.where(exponent > 0, bits & (1 << MANTISSA_BITS) - 1 | 1 << MANTISSA_BITS, 0)
    aligned = mantissa << exponent % DIGIT_BITS
    shift = DIGIT_BITS * (jnp.arange(PLACES, dtype=np.int32)[:, None] - exponent // DIGIT_BITS)
    digits = jnp.where((shift >= 0) & (shift < 32), aligned >> shift & (1 << DIGIT_BITS) - 1, 0)
    return digits.sum(axis=1, dtype=np.uint32)


def value_of(sums: jax.Array) -> jax.Array:
    """The float32 that `digit_sums`, or several of them added up, stand for."""
    exponents = DIGIT_BITS * np.arange(PLACES) + LOWEST_EXPONENT
    return jnp.ldexp(sums.astype(np.float32), exponents).sum()
