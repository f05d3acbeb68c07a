"""Each user's best items, exactly, from products in blocks of one size."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .runtime import compiler_options
from .step import PRECISIONS

USERS = 256
MOST_ITEMS = 1 << 14  # in a block
GROUP = 32
LEAST_PAIRS = 1 << 12


class TopItems(NamedTuple):
    """Each `(n, k)`, with the best first. Where too few items are left, the place is -1."""

    places: np.ndarray
    scores: np.ndarray


class ItemSearch:
    """It holds the `items`' vectors, `(count, dim)`, on the device. Of equal scores, the earlier item's wins.

    A user's result doesn't depend on which others are asked for, since every product has the same shape.
    """

    def __init__(self, items: np.ndarray, device: jax.Device) -> None:
        self._count = len(items)
        blocks = max(-(-len(items) // MOST_ITEMS), 1)
        self._size = GROUP * max(-(-len(items) // (blocks * GROUP)), 1)
        padded = np.pad(items.astype(np.float32, copy=False), [(0, blocks * self._size - len(items)), (0, 0)])
        self._blocks = [jax.device_put(np.ascontiguousarray(block.T), device) for block in np.split(padded, blocks)]
        self._merged = jax.jit(_merge_top_k, compiler_options=compiler_options(device))

    def best(self, users: np.ndarray, k: int, excluded: tuple[np.ndarray, np.ndarray]) -> TopItems:
        """`excluded` has pairs: rows of `users`, in rising order, and places of items."""
        best = TopItems(np.empty((len(users), k), np.int32), np.empty((len(users), k), np.float32))
        for start in range(0, len(users), USERS):
            own = slice(*np.searchsorted(excluded[0], [start, start + USERS]))
            found = self._of_block(users[start : start + USERS], k, excluded[0][own] - start, excluded[1][own])
            for whole, part in zip(best, found, strict=True):
                whole[start : start + USERS] = np.asarray(part)[: len(users) - start]
        best.places[best.scores == -np.inf] = -1
        return best

    def _of_block(self, users: np.ndarray, k: int, rows: np.ndarray, places: np.ndarray) -> tuple[jax.Array, jax.Array]:
        users = np.pad(users.astype(np.float32, copy=False), [(0, USERS - len(users)), (0, 0)])
        best = np.full((USERS, k), -1, np.int32), np.full((USERS, k), -np.inf, np.float32)
        for number, block in enumerate(self._blocks):
            first = number * self._size
            is_here = (first <= places) & (places < first + self._size)
            cells = np.unique(rows[is_here] * self._size + (places[is_here] - first))
            best = self._merged(best, users, block, _padded(cells, USERS * self._size), first, self._count)
        return best  # type: ignore[return-value]


def _padded(cells: np.ndarray, end: int) -> np.ndarray:
    """To one of a few sizes, with cells from `end` on, which are dropped."""
    size = LEAST_PAIRS
    while size < len(cells):
        size *= 4
    return np.concatenate([cells, end + np.arange(size - len(cells))]).astype(np.int32)


def _merge_top_k(
    best: tuple[jax.Array, jax.Array], users: jax.Array, block: jax.Array, excluded: jax.Array, first: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """Sorting would cost more than the product. But the best k items lie in the k groups with the best maxima."""
    places, scores = best
    k = places.shape[1]
    cells = jnp.matmul(users, block, precision=PRECISIONS["float32"]).ravel()
    cells = cells.at[excluded].set(-jnp.inf, mode="drop", unique_indices=True, indices_are_sorted=True)
    groups = cells.reshape(USERS, -1, GROUP)
    numbers = first + jnp.arange(block.shape[1], dtype=jnp.int32).reshape(-1, GROUP)

    def comparable(scores: jax.Array, places: jax.Array) -> jax.Array:
        return jnp.where(places < count, jnp.where(scores == 0, 0, scores), -jnp.inf)  # -0.0 would rank below 0.0

    _, picked = jax.lax.top_k(comparable(groups, numbers).max(axis=2), min(k, len(numbers)))
    picked = jnp.sort(picked, axis=1)
    near = comparable(jnp.take_along_axis(groups, picked[..., None], axis=1), numbers[picked])
    scores, order = jax.lax.top_k(jnp.concatenate([scores, near.reshape(USERS, -1)], axis=1), k)
    places = jnp.concatenate([places, numbers[picked].reshape(USERS, -1)], axis=1)
    return jnp.take_along_axis(places, order, axis=1), scores
