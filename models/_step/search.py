"""Find each user's top k items exactly, by matrix products over blocks of a fixed size."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.types import Array
from .runtime import compiler_options
from .step import PRECISIONS

BLOCK_USERS = 256
# On a CPU, a small block makes a single user wait less. With many items, it would slow down large requests.
SMALL_BLOCK_USERS = 32
MAX_BLOCK_ITEMS = 1 << 14
GROUP_ITEMS = 32  # see `_merge_top_k`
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
        self._num_items = len(items)
        is_small = device.platform == "cpu" and len(items) <= MAX_BLOCK_ITEMS
        self._block_users = SMALL_BLOCK_USERS if is_small else BLOCK_USERS
        num_blocks = max(math.ceil(len(items) / MAX_BLOCK_ITEMS), 1)
        groups_per_block = max(math.ceil(len(items) / (num_blocks * GROUP_ITEMS)), 1)
        self._block_items = groups_per_block * GROUP_ITEMS
        blocks = np.split(_pad_rows(items, num_blocks * self._block_items), num_blocks)
        self._blocks = [jax.device_put(np.ascontiguousarray(block.T), device) for block in blocks]
        self._merge = jax.jit(_merge_top_k, compiler_options=compiler_options(device))

    def best(self, users: np.ndarray, k: int, excluded: tuple[np.ndarray, np.ndarray]) -> TopItems:
        """Find the top `k` items for each of `users`, `(n, dim)`.

        `excluded` lists the pairs to leave out, as two arrays: indices of users, in ascending order, and of items.
        """
        excluded_users, excluded_items = excluded
        indices = np.empty((len(users), k), np.int32)
        scores = np.empty((len(users), k), np.float32)
        for start in range(0, len(users), self._block_users):
            stop = min(start + self._block_users, len(users))
            pairs = slice(*np.searchsorted(excluded_users, [start, stop]))
            top = self._search_block(users[start:stop], k, excluded_users[pairs] - start, excluded_items[pairs])
            indices[start:stop], scores[start:stop] = (np.asarray(array)[: stop - start] for array in top)
        indices[scores == -np.inf] = -1
        return TopItems(indices, scores)

    def _search_block(
        self, users: np.ndarray, k: int, excluded_users: np.ndarray, excluded_items: np.ndarray
    ) -> tuple[Array, Array]:
        """Search all items for one block of users, and return the indices and scores, each `(block's users, k)`."""
        users = _pad_rows(users, self._block_users)
        size = self._block_items
        top = np.full((self._block_users, k), -1, np.int32), np.full((self._block_users, k), -np.inf, np.float32)
        for number, block in enumerate(self._blocks):
            first_item = number * size
            in_block = (first_item <= excluded_items) & (excluded_items < first_item + size)
            # These are positions in the flattened `(block's users, size)` matrix of scores.
            cells = np.unique(excluded_users[in_block] * size + (excluded_items[in_block] - first_item))
            top = self._merge(top, users, block, _padded(cells, self._block_users * size), first_item, self._num_items)
        return top


def _pad_rows(vectors: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(vectors.astype(np.float32, copy=False), [(0, rows - len(vectors)), (0, 0)])


def _padded(cells: np.ndarray, end: int) -> np.ndarray:
    """Pad `cells` to one of a few sizes, to limit recompilation. The padding starts at `end`, so a scatter drops it."""
    size = MIN_EXCLUDED_SIZE
    while size < len(cells):
        size *= 4
    return np.concatenate([cells, end + np.arange(size - len(cells))]).astype(np.int32)


def _merge_top_k(
    top: tuple[jax.Array, jax.Array],
    users: jax.Array,
    block: jax.Array,
    excluded_cells: jax.Array,
    first_item: int,
    num_items: int,
) -> tuple[jax.Array, jax.Array]:
    """Score one block of items, `(dim, items)`, and merge it into `top`, the indices and scores of the best so far.

    Sorting all scores would cost more than the product. The top k items lie in the k groups with the highest maxima, so
    only those groups are ranked.
    """
    top_indices, top_scores = top
    k = top_indices.shape[1]
    cells = jnp.matmul(users, block, precision=PRECISIONS["float32"]).ravel()
    cells = cells.at[excluded_cells].set(-jnp.inf, mode="drop", unique_indices=True, indices_are_sorted=True)
    scores = cells.reshape(len(users), -1, GROUP_ITEMS)
    indices = first_item + jnp.arange(block.shape[1], dtype=jnp.int32).reshape(-1, GROUP_ITEMS)

    def comparable(scores: jax.Array, indices: jax.Array) -> jax.Array:
        """Rank the items that pad the last block last, and -0.0 level with 0.0."""
        return jnp.where(indices < num_items, jnp.where(scores == 0, 0, scores), -jnp.inf)

    _, groups = jax.lax.top_k(comparable(scores, indices).max(axis=2), min(k, len(indices)))
    groups = jnp.sort(groups, axis=1)  # so that a tie goes to the earlier item
    new_indices = indices[groups]
    new_scores = comparable(jnp.take_along_axis(scores, groups[..., None], axis=1), new_indices)

    all_scores = jnp.concatenate([top_scores, new_scores.reshape(len(users), -1)], axis=1)
    all_indices = jnp.concatenate([top_indices, new_indices.reshape(len(users), -1)], axis=1)
    top_scores, order = jax.lax.top_k(all_scores, k)
    return jnp.take_along_axis(all_indices, order, axis=1), top_scores
