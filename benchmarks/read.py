"""Shuffled batches from stored data, beside other loaders and beside NumPy arrays in memory.

    python benchmarks/read.py

The peers are installed under .venv-peers.
"""

from __future__ import annotations

import collections
import concurrent.futures
import multiprocessing
import tempfile

import numpy as np
import pyarrow as pa
from _environments import TITLES, peer_rates
from _read_peers import BATCH, rate
from _report import table
from _tables import peak_growth

from tensorspan import bridge

PEERS = ("petastorm", "datasets", "streaming")


def draw(name: str) -> dict[str, np.ndarray]:
    rng, rows = np.random.default_rng(0), 500_000
    if name == "images":
        return {"x": rng.integers(0, 256, (50_000, 3072), np.uint8)}
    label, ids = rng.integers(0, 2, rows, np.int32), rng.integers(0, 10**6, (rows, 26), np.int32)
    return {"label": label, "numbers": rng.standard_normal((rows, 13), np.float32), "ids": ids}


def store(arrays: dict[str, np.ndarray], path: str, times: int = 1) -> None:
    columns = {
        k: x if x.ndim == 1 else pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) for k, x in arrays.items()
    }
    bridge.materialize(pa.concat_tables([pa.table(columns)] * times), path)


def measure(name: str, folder: str) -> dict[str, float]:
    arrays = draw(name)
    np.savez(f"{folder}/{name}.npz", **arrays)
    store(arrays, f"{folder}/{name}")
    dataset = bridge.open(f"{folder}/{name}")

    def in_memory(epoch: int) -> object:
        order = np.random.default_rng(epoch).permutation(len(dataset))
        return ({key: x[order[at : at + BATCH]] for key, x in arrays.items()} for at in range(0, len(order), BATCH))

    rates = {
        "tensorspan": rate(lambda epoch: dataset.batches(BATCH, seed=0, epoch=epoch)),
        "NumPy in memory": rate(in_memory),
    }
    for peer in PEERS:
        (rates[TITLES[peer]],) = peer_rates("_read_peers.py", peer, f"{folder}/{name}.npz", f"{folder}/{name}-{peer}")
    return rates


def epoch_memory(path: str) -> float:
    return peak_growth(lambda: collections.deque(bridge.open(path).batches(BATCH, seed=0), 0))[0] / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rates = {name: measure(name, folder) for name in ("tabular", "images")}
        rows = [
            [route, *(f"{r[route] / 1e6:.3g} ({r[route] / r['tensorspan']:.2g}x)" for r in rates.values())]
            for route in rates["tabular"]
        ]
        table(["million rows a second", *rates], rows)
        store(draw("tabular"), f"{folder}/ten", times=10)
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            table(
                ["a shuffled epoch", "0.5M rows", "5M rows"],
                [["peak MB", *pool.map(epoch_memory, [f"{folder}/tabular", f"{folder}/ten"])]],
            )


if __name__ == "__main__":
    main()
