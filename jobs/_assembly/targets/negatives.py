"""Sample negative items for the sampled softmax."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorspan.bridge._base.hashing import mix

from ..inputs import Arrays
from .target import StepContext


class NegativeSample(NamedTuple):
    """The negatives of one step. Both arrays are `(lanes, count)`.

    `indices` has catalogue indices, and `expected` has how often each of those items occurs in a sample, on average.
    """

    indices: np.ndarray
    expected: np.ndarray


class NegativeSampler:
    """Sample `count` items for each lane: half by their `counts` in training, like in-batch ones, and half uniformly.

    A sample depends only on the seed, the step and the lane, so workers need not exchange items. A catalogue of at most
    `count` items is taken whole, which gives the full softmax.
    """

    def __init__(self, counts: np.ndarray, count: int, seed: int) -> None:
        self._is_whole = len(counts) <= count
        self.count = min(count, len(counts))
        probabilities = (counts / counts.sum() + 1 / len(counts)) / 2
        self._ends = np.cumsum(probabilities)[:-1]
        self._expected = (probabilities * count).astype(np.float32)
        self._seed = mix(np.array([seed + 1], np.uint64))

    def sample(self, context: StepContext) -> NegativeSample:
        shape = len(context.lanes), self.count
        if self._is_whole:
            return NegativeSample(np.broadcast_to(np.arange(self.count), shape), np.ones(shape, np.float32))
        numbers = np.arange(context.lanes.start * self.count, context.lanes.stop * self.count, dtype=np.uint64)
        step_key = mix(self._seed + np.uint64(context.step))
        random_bits = mix(step_key + numbers) >> np.uint64(11)  # as many as a float64 holds
        indices = np.searchsorted(self._ends, random_bits.reshape(shape) / 2.0**53, "right")
        return NegativeSample(indices, self._expected[indices])


def with_negative_rows(batch: Arrays, negatives: Arrays, sample: NegativeSample) -> Arrays:
    """Append each lane's `negatives` to its rows, as `sampled_rows_loss` expects. Keys that they lack get zeros."""
    lanes, count = sample.indices.shape
    batch = batch | {"_expected": np.zeros(len(batch["ids"]), np.float32)}
    negatives = negatives | {"_expected": sample.expected.ravel(), "_valid": np.ones(lanes * count, bool)}
    joined = {}
    for key, array in batch.items():
        row_shape = array.shape[1:]
        extra = negatives.get(key)
        if extra is None:
            extra = np.zeros((lanes * count, *row_shape), array.dtype)
        rows_by_lane = array.reshape(lanes, len(array) // lanes, *row_shape)
        extra_by_lane = extra.reshape(lanes, count, *row_shape)
        by_lane = np.concatenate([rows_by_lane, extra_by_lane], axis=1)
        joined[key] = by_lane.reshape(len(array) + len(extra), *row_shape)
    return joined
