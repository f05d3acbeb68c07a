"""Find each user's top k items exactly, by matrix products over blocks of a fixed size."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .runtime import compiler_options
from .step import PRECISIONS

BLOCK_USERS = 256  # users in a block
MAX_BLOCK_ITEMS = 1 << 14  # items in a block, at most
GROUP_ITEMS = 32  # items in a group; see `_merge_top_k`
MIN_EXCLUDED_SIZE = 1 << 12  # the smallest size that excluded (user, item) pairs are padded to


class TopItems(NamedTuple):
    """The top items' indices and scores, each `(n, k)`, best first. The index is -1 where too few items remain."""

    places: np.ndarray
    scores: np.ndarray


class ItemSearch:
    """An exact search by dot product over `items`, `(count, dim)`, which it keeps on the device.

    Ties go to the earlier item. A user's result doesn't depend on the other users in the call, because every product
    has the same shape.
    """

    def __init__(self, items: np.ndarray, device: jax.Device) -> None:
        self._count = len(items)
        blocks = max(-(-len(items) // MAX_BLOCK_ITEMS), 1)
        self._size = GROUP_ITEMS * max(-(-len(items) // (blocks * GROUP_ITEMS)), 1)
        padded = np.pad(items.astype(np.float32, copy=False), [(0, blocks * self._size - len(items)), (0, 0)])
        self._blocks = [jax.device_put(np.ascontiguousarray(block.T), device) for block in np.split(padded, blocks)]
        self._merge = jax.jit(_merge_top_k, compiler_options=compiler_options(device))

    def best(self, users: np.ndarray, k: int, excluded: tuple[np.ndarray, np.ndarray]) -> TopItems:
        """Find the top `k` items for each of `users`, `(n, dim)`.

        `excluded` lists the pairs to leave out, as two arrays: indices of users, in ascending order, and of items.
        """
        best = TopItems(np.empty((len(users), k), np.int32), np.empty((len(users), k), np.float32))
        for start in range(0, len(users), BLOCK_USERS):
            span = slice(*np.searchsorted(excluded[0], [start, start + BLOCK_USERS]))
            top = self._search_block(
                users[start : start + BLOCK_USERS], k, excluded[0][span] - start, excluded[1][span]
            )
            for output, part in zip(best, top, strict=True):
                output[start : start + BLOCK_USERS] = np.asarray(part)[: len(users) - start]
        best.places[best.scores == -np.inf] = -1
        return best

    def _search_block(
        self, users: np.ndarray, k: int, rows: np.ndarray, places: np.ndarray
    ) -> tuple[jax.Array, jax.Array]:
        """Search all items for one block of users, leaving out the (user, item) pairs in `rows` and `places`."""
        users = np.pad(users.astype(np.float32, copy=False), [(0, BLOCK_USERS - len(users)), (0, 0)])
        best = np.full((BLOCK_USERS, k), -1, np.int32), np.full((BLOCK_USERS, k), -np.inf, np.float32)
        for number, block in enumerate(self._blocks):
            first = number * self._size
            in_block = (first <= places) & (places < first + self._size)
            cells = np.unique(rows[in_block] * self._size + (places[in_block] - first))
            best = self._merge(best, users, block, _padded(cells, BLOCK_USERS * self._size), first, self._count)
        return best  # type: ignore[return-value]


def _padded(cells: np.ndarray, end: int) -> np.ndarray:
    """Pad `cells` to one of a few sizes, to limit recompilation. The padding starts at `end`, so a scatter drops it."""
    size = MIN_EXCLUDED_SIZE
    while size < len(cells):
        size *= 4
    return np.concatenate([cells, end + np.arange(size - len(cells))]).astype(np.int32)


def _merge_top_k(
    best: tuple[jax.Array, jax.Array], users: jax.Array, block: jax.Array, excluded: jax.Array, first: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """Score one block of items, and merge it into the top k so far.

    Sorting all scores would cost more than the product. The top k items lie in the k groups with the highest maxima, so
    only those groups are ranked.
    """
    places, scores = best
    k = places.shape[1]
    cells = jnp.matmul(users, block, precision=PRECISIONS["float32"]).ravel()
    cells = cells.at[excluded].set(-jnp.inf, mode="drop", unique_indices=True, indices_are_sorted=True)
    groups = cells.reshape(BLOCK_USERS, -1, GROUP_ITEMS)
    item_indices = first + jnp.arange(block.shape[1], dtype=jnp.int32).reshape(-1, GROUP_ITEMS)

    def comparable(scores: jax.Array, places: jax.Array) -> jax.Array:
        return jnp.where(places < count, jnp.where(scores == 0, 0, scores), -jnp.inf)  # -0.0 would rank below 0.0

    _, top_groups = jax.lax.top_k(comparable(groups, item_indices).max(axis=2), min(k, len(item_indices)))
    top_groups = jnp.sort(top_groups, axis=1)
    candidates = comparable(jnp.take_along_axis(groups, top_groups[..., None], axis=1), item_indices[top_groups])
    scores, order = jax.lax.top_k(jnp.concatenate([scores, candidates.reshape(BLOCK_USERS, -1)], axis=1), k)
    places = jnp.concatenate([places, item_indices[top_groups].reshape(BLOCK_USERS, -1)], axis=1)
    return jnp.take_along_axis(places, order, axis=1), scores
