"""Images, views and PyTorch's `DataLoader`, beside other loaders and beside plain batches.

python benchmarks/feed.py [images] [views] [torch]
"""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
from _environments import TITLES, peer_rates
from _read_peers import BATCH, IMAGE_BATCH, WORKERS, rate
from _report import table
from _tables import peak_growth, race
from read import draw, store

from tensorspan import bridge

PEERS = ("streaming", "litdata", "datasets")
PHOTOS = 2048
WINDOW = 32


def write_photos(folder: Path) -> list[bytes]:
    """Write synthetic JPEGs of 500 x 375. Noise at several scales makes them about as large as photos."""
    rng = np.random.default_rng(0)
    layers = [(4, 50), (30, 25), (200, 14)]  # the noise's cells across, and its strength
    noise = [rng.normal(0, strength, (3 * cells, 4 * cells, 3)).clip(-127, 127) + 128 for cells, strength in layers]
    scaled = [np.asarray(PIL.Image.fromarray(layer.astype(np.uint8)).resize((2000, 1500)), int) for layer in noise]
    scene = PIL.Image.fromarray((sum(scaled) - 256).clip(0, 255).astype(np.uint8))
    folder.mkdir()
    for number, (left, top) in enumerate(rng.integers(0, [1500, 1125], (PHOTOS, 2))):
        scene.crop((left, top, left + 500, top + 375)).save(folder / f"{number:05}.jpg", quality=95)
    return [file.read_bytes() for file in sorted(folder.iterdir())]


def loader_rate(dataset: bridge.Dataset, batch_size: int, workers: int) -> float:
    from torch.utils.data import DataLoader

    batches = dataset.to_torch(batch_size, seed=0)
    loader = DataLoader(batches, batch_size=None, num_workers=workers, persistent_workers=bool(workers))

    def epoch(number: int) -> Any:
        batches.set_epoch(number)
        return loader

    return rate(epoch)


def images(folder: Path) -> None:
    files = write_photos(folder / "photos")
    spec = {"image": bridge.Image(size=(224, 224)), "label": bridge.Tensor()}
    dataset = bridge.materialize(pa.table({"image": files, "label": np.arange(PHOTOS) % 10}), folder / "stored", spec)
    rounds = []
    for peer in PEERS:  # Ours is measured next to each peer, since the machine's speed drifts.
        ours = rate(lambda epoch: dataset.batches(IMAGE_BATCH, seed=0, epoch=epoch))
        usual, tuned = peer_rates("_image_peers.py", peer, str(folder / "photos"), str(folder / peer))
        rounds.append([TITLES[peer], usual, tuned, ours, ours / usual, ours / tuned])
    table(["images a second", "usual", "tuned", "`batches`", "times the usual", "times the tuned"], rounds)
    table(["`to_torch` on two workers, images a second"], [[loader_rate(dataset, IMAGE_BATCH, WORKERS)]])
    size = sum(map(len, files))
    table(["KB a file", "store / files"], [[size / PHOTOS / 1e3, f"{sum(dataset.files.values()) / size:.4f}"]])


def tabular(folder: Path, name: str, times: int = 1) -> bridge.Dataset:
    store(draw("tabular"), str(folder / name), times)
    return bridge.open(folder / name)


def scale(batch: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    return batch | {"numbers": batch["numbers"] * rng.uniform(0.9, 1.1)}


def views(folder: Path) -> None:
    first, second = tabular(folder, "first"), tabular(folder, "second")
    both = bridge.open([folder / "first", folder / "second"])
    # Each view, and the stored rows in one of its rows. All batches hold the same number of stored rows.
    cases = {
        "plain": (both, 1),
        "`filter`, half of the rows": (both.filter(lambda batch: batch["label"] == 1, "label"), 1),
        "`select`, in a random order": (both.select(np.random.default_rng(0).permutation(len(both))), 1),
        f"`windows` of {WINDOW}": (both.windows(WINDOW, stride=WINDOW // 2), WINDOW),
        "`map`, renaming a key": (both.map(lambda batch, rng: {"y": batch.pop("label")} | batch), 1),
        "`map`, scaling the floats": (both.map(scale), 1),
        "`mix` of two, 3 to 1": (bridge.mix([first, second], [3, 1]), 1),
    }

    def epoch(dataset: bridge.Dataset, length: int) -> None:
        collections.deque(dataset.batches(BATCH // length, seed=0), 0)

    seconds = race({name: functools.partial(epoch, *case) for name, case in cases.items()}, rounds=11)
    rates = {name: len(dataset) * length / seconds[name] for name, (dataset, length) in cases.items()}
    rows = [[name, value / 1e6, value / rates["plain"]] for name, value in rates.items()]
    table(["shuffled batches", "million stored rows a second", "relative"], rows)

    tabular(folder, "ten", times=10)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = pool.map(windows_memory, [folder / "first", folder / "ten"])
        table(
            ["windows of 336, stride 1", "0.5M rows", "5M rows"],
            list(zip(["peak MB", "bytes written"], *peaks, strict=True)),
        )


def windows_memory(path: Path) -> tuple[float, int]:
    def bytes_on_disk() -> int:
        return sum(file.stat().st_size for file in path.rglob("*"))

    def read() -> None:
        batches = bridge.open(path).windows(336).batches(32, seed=0)
        collections.deque(zip(range(2000), batches, strict=False), 0)

    before = bytes_on_disk()
    return peak_growth(read)[0] / 1e6, bytes_on_disk() - before


def torch(folder: Path) -> None:
    dataset = tabular(folder, "rows")
    np.savez(folder / "rows.npz", **draw("tabular"))
    ours = {f"`to_torch`, {workers} workers": loader_rate(dataset, BATCH, workers) for workers in (0, WORKERS)}
    theirs = {}
    for peer in PEERS:
        (theirs[TITLES[peer]],) = peer_rates("_read_peers.py", peer, str(folder / "rows.npz"), str(folder / peer))
    rows = [[name, value, value / max(theirs.values())] for name, value in (ours | theirs).items()]
    table(["", "rows a second", "times the fastest peer"], rows)


if __name__ == "__main__":
    for part in (images, views, torch):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
