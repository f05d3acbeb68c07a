"""The best items in blocks are those of a stable sort."""

import jax
import numpy as np
import pytest

from tensorspan.models._step import search


@pytest.mark.parametrize(("items", "k"), [(1, 3), (70, 10), (1000, 1), (1000, 7), (1000, 200)])
def test_ties_exclusions_and_the_ends_of_blocks(monkeypatch, items, k):
    """Small whole numbers give exact products, and many ties."""
    monkeypatch.setattr(search, "MAX_BLOCK_ITEMS", 384)
    rng = np.random.default_rng(0)
    users, vectors = (rng.integers(-2, 3, (count, 3)).astype(np.float32) for count in (300, items))
    is_excluded = rng.random((300, items)) < rng.choice([0, 0.1, 0.99], (300, 1))
    rows, places = (np.repeat(side, 2) for side in np.nonzero(is_excluded))
    found = search.ItemSearch(vectors, jax.devices()[0]).best(users, k, (rows, places))

    scores = np.pad(np.where(is_excluded, -np.inf, users @ vectors.T), [(0, 0), (0, k)], constant_values=-np.inf)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, axis=1)
    np.testing.assert_array_equal(found.scores, best)
    np.testing.assert_array_equal(found.places, np.where(best == -np.inf, -1, order))
