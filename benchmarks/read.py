"""Shuffled batches from stored data, beside other loaders and beside NumPy arrays in memory.

    python benchmarks/read.py

Each peer is installed into an environment of its own, under .venv-peers, and left out if that fails.
"""

from __future__ import annotations

import collections
import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from _read_peers import BATCH, rate
from _report import table
from _tables import peak_growth

from tensorspan import bridge

PEERS = {
    "datasets": ["datasets"],
    "streaming": ["mosaicml-streaming"],
    "petastorm": ["petastorm", "pyarrow<15", "numpy<2", "pandas<2.2"],  # it uses an API that pyarrow 15 dropped
}
TITLES = {"datasets": "Hugging Face `datasets`", "streaming": "Mosaic Streaming", "petastorm": "Petastorm"}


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


def environment(name: str) -> Path | None:
    folder = Path(__file__).parents[1] / ".venv-peers" / name
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if subprocess.run([folder / "bin" / "pip", "install", "-q", "--no-compile", *PEERS[name]]).returncode:
            return None
        (folder / "ready").touch()
    return folder / "bin" / "python"


def measure(name: str, folder: str, pythons: dict[str, Path]) -> dict[str, float]:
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
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    for peer, python in pythons.items():
        command = [
            python,
            Path(__file__).with_name("_read_peers.py"),
            peer,
            f"{folder}/{name}.npz",
            f"{folder}/{name}-{peer}",
        ]
        result = subprocess.run(command, env=offline, capture_output=True, text=True)
        if result.returncode:
            print(f"{peer} failed: {result.stderr[-1000:]}", file=sys.stderr)
        rates[TITLES[peer]] = float("nan") if result.returncode else float(result.stdout.split()[-1])
    return rates


def epoch_memory(path: str) -> float:
    return peak_growth(lambda: collections.deque(bridge.open(path).batches(BATCH, seed=0), 0))[0] / 1e6


def main() -> None:
    pythons = {name: python for name in PEERS if (python := environment(name))}
    with tempfile.TemporaryDirectory() as folder:
        rates = {name: measure(name, folder, pythons) for name in ("tabular", "images")}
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
