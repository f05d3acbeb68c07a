"""Turn training rows, which hold runs of events, into the batches of `sasrec` and `two_tower`.

Both models get a row for each event, and then one for each of the lane's negatives.
"""

from __future__ import annotations

import numpy as np

from tensorspan.bridge._base.hashing import mix

from ..inputs import Arrays


def run_lengths_of(stored: Arrays) -> np.ndarray:
    """Return the length `(n, 1)` of each row's runs. A row of padding has the length 1."""
    return np.maximum(stored["run"], 1)[:, None]


def basket_starts(stored: Arrays) -> np.ndarray:
    """Return, for each position of `(n, length)`, the first position in its run of events that has the same time."""
    positions = np.arange(stored["items"].shape[1], dtype=np.int32)
    if "tied" not in stored:
        return np.broadcast_to(positions, stored["items"].shape)
    continues = (stored["tied"] != 0) & (positions % run_lengths_of(stored) != 0)
    return np.maximum.accumulate(np.where(continues, 0, positions), axis=1)


def sequence_entries(stored: Arrays) -> Arrays:
    """Return the entries that tell `all_positions_loss` which earlier events each event may see."""
    positions = np.arange(stored["items"].shape[1], dtype=np.int32)
    entries = {"_sequences": (positions // run_lengths_of(stored)).ravel()}
    if "tied" in stored:
        entries["_basket_starts"] = basket_starts(stored).ravel()
    return entries


def earlier_items(stored: Arrays) -> np.ndarray:
    """Return each event's history, which is the earlier items of its run, as `(n * length, length - 1)`."""
    items = stored["items"]
    positions = np.arange(items.shape[1])
    run_starts = positions - positions % run_lengths_of(stored)
    in_run = run_starts[..., None] + positions[:-1]  # for each row and event, the positions in its run
    is_earlier = in_run < basket_starts(stored)[..., None]
    rows = np.arange(len(items))[:, None, None]
    return (items[rows, in_run * is_earlier] * is_earlier).reshape(items.size, -1)


def drawn(values: np.ndarray, share: float, seed: int, step: int) -> np.ndarray:
    """Mark a share of the distinct integers in `values`. The draw depends only on the value, the seed and the step."""
    salt = mix(np.array([(seed << 32) + step + 1], np.uint64))
    return mix(values.astype(np.uint64) ^ salt) < np.uint64(share * 2**64)
