"""Draw the items that a lane's own are told from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorspan.bridge.internal import mix

from ..inputs import Arrays
from .target import StepContext


class NegativeSample(NamedTuple):
    """Each `(lanes, count)`: places in the catalogue, and how often a draw holds each on average."""

    places: np.ndarray
    expected: np.ndarray


class NegativeSampler:
    """Half are drawn by their `counts` in training, as a whole batch's items are, and half evenly from the catalogue.

    A draw follows from the seed, the step and the lane, so workers needn't exchange items. A catalogue of at most
    `count` items comes whole, which gives the full softmax.
    """

    def __init__(self, counts: np.ndarray, count: int, seed: int) -> None:
        self._is_whole = len(counts) <= count
        self.count = min(count, len(counts))
        shares = (counts / counts.sum() + 1 / len(counts)) / 2
        self._ends = np.cumsum(shares)[:-1]
        self._expected = (shares * count).astype(np.float32)
        self._seed = mix(np.array([seed + 1], np.uint64))

    def draw(self, turn: StepContext) -> NegativeSample:
        shape = len(turn.lanes), self.count
        if self._is_whole:
            return NegativeSample(np.broadcast_to(np.arange(self.count), shape), np.ones(shape, np.float32))
        numbers = np.arange(turn.lanes.start * self.count, turn.lanes.stop * self.count, dtype=np.uint64)
        lots = mix(mix(self._seed + np.uint64(turn.step)) + numbers) >> np.uint64(11)
        places = np.searchsorted(self._ends, lots.reshape(shape) / 2.0**53, "right")
        return NegativeSample(places, self._expected[places])


def with_negative_rows(batch: Arrays, negatives: Arrays, draw: NegativeSample) -> Arrays:
    """Each lane's rows, and then its `negatives`, as `sampled_rows_loss` takes them. Keys that those lack get 0."""
    lanes, count = draw.places.shape
    batch = batch | {"_expected": np.zeros(len(batch["ids"]), np.float32)}
    negatives = negatives | {"_expected": draw.expected.ravel(), "_valid": np.ones(lanes * count, bool)}
    joined = {}
    for key, own in batch.items():
        row = own.shape[1:]
        extra = negatives[key] if key in negatives else np.zeros((lanes * count, *row), own.dtype)
        by_lane = own.reshape(lanes, len(own) // lanes, *row), extra.reshape(lanes, count, *row)
        joined[key] = np.concatenate(by_lane, axis=1).reshape(len(own) + len(extra), *row)
    return joined
