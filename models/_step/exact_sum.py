"""Sum floats exactly, so that the result is the same however the terms are divided between devices."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

DIGIT_BITS = 4
MAX_TERMS = 1 << (32 - DIGIT_BITS)  # with more terms, a sum of digits could overflow uint32
DIGIT_MASK = (1 << DIGIT_BITS) - 1
MANTISSA_BITS = 23
LEADING_ONE = 1 << MANTISSA_BITS  # the bit that a float's encoding leaves implicit
LOWEST_EXPONENT = -150  # a float32 is its integer mantissa times 2 ** (its exponent field + this)
PLACES = (255 + MANTISSA_BITS) // DIGIT_BITS + 1


def digit_sums(terms: jax.Array) -> jax.Array:
    """Write non-negative float32 `(n,)` in base 16, and sum the digits at each place, as uint32 `(PLACES,)`."""
    bits = jax.lax.bitcast_convert_type(terms, np.int32) & 0x7FFFFFFF
    exponent = bits >> MANTISSA_BITS
    is_normal = exponent > 0  # Subnormal numbers count as zero.
    mantissa = jnp.where(is_normal, (bits & (LEADING_ONE - 1)) | LEADING_ONE, 0)
    aligned = mantissa << (exponent % DIGIT_BITS)  # Its lowest digit is now at the place `exponent // DIGIT_BITS`.
    shift = DIGIT_BITS * (jnp.arange(PLACES, dtype=np.int32)[:, None] - exponent // DIGIT_BITS)
    digits = jnp.where((shift >= 0) & (shift < 32), (aligned >> shift) & DIGIT_MASK, 0)
    return digits.sum(axis=1, dtype=np.uint32)


def to_float(sums: jax.Array) -> jax.Array:
    """Convert a result of `digit_sums`, or the sum of several, to a float32."""
    exponents = DIGIT_BITS * np.arange(PLACES) + LOWEST_EXPONENT
    return jnp.ldexp(sums.astype(np.float32), exponents).sum()
