"""Other loaders, for read.py and feed.py. This runs in each peer's environment, and prints its best rows a second."""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

BATCH = 4096
IMAGE_BATCH = 64
WORKERS = 2
SECONDS = 3

Epochs = Callable[[int], Any]


def rate(batches_of: Epochs) -> float:
    """The median of three epochs, after one that warms up. A slow epoch is cut short."""
    rates = []
    for epoch in range(4):
        rows, start = 0, time.perf_counter()
        for batch in batches_of(epoch):
            rows += len(next(iter(batch.values())))
            if time.perf_counter() - start > SECONDS:
                break
        rates.append(rows / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def as_table(arrays: dict[str, np.ndarray]) -> Any:
    import pyarrow as pa

    return pa.table(
        {k: x if x.ndim == 1 else pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) for k, x in arrays.items()}
    )


def datasets(arrays: dict[str, np.ndarray], folder: str) -> Iterator[Epochs]:
    import datasets as hf

    hf.Dataset(as_table(arrays)).save_to_disk(folder)
    stored = hf.load_from_disk(folder)
    dtype = {"dtype": np.uint8} if "x" in arrays else {}  # or it widens bytes to int64
    yield lambda epoch: stored.shuffle(seed=epoch).with_format("numpy", **dtype).iter(BATCH)

    def from_arrow(epoch: int) -> Iterator[dict[str, np.ndarray]]:
        for table in stored.shuffle(seed=epoch).with_format("arrow").iter(BATCH):
            columns = {key: table[key].combine_chunks() for key in arrays}
            yield {
                k: c.to_numpy() if arrays[k].ndim == 1 else c.flatten().to_numpy().reshape(len(c), -1)
                for k, c in columns.items()
            }

    yield from_arrow
    if "x" not in arrays:
        from torch.utils.data import DataLoader

        loader = DataLoader(
            stored.with_format("torch"), BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True
        )
        yield lambda epoch: loader
    sharded = stored.to_iterable_dataset(num_shards=64).with_format("numpy")
    yield lambda epoch: sharded.shuffle(seed=epoch, buffer_size=10_000).iter(BATCH)


def streaming(arrays: dict[str, np.ndarray], folder: str) -> Iterator[Epochs]:
    import streaming as mosaic
    from torch.utils.data import DataLoader

    columns = {key: f"ndarray:{x.dtype}:{x.shape[1]}" if x.ndim > 1 else str(x.dtype) for key, x in arrays.items()}
    with mosaic.MDSWriter(out=folder, columns=columns) as writer:
        for row in zip(*arrays.values(), strict=True):
            writer.write(dict(zip(arrays, row, strict=True)))
    loader = DataLoader(
        mosaic.StreamingDataset(local=folder, shuffle=True, batch_size=BATCH),
        BATCH,
        num_workers=WORKERS,
        persistent_workers=True,
    )
    yield lambda epoch: loader


def write_litdata(rows: Iterable[dict[str, Any]], folder: str) -> None:
    from litdata.streaming import Cache

    cache = Cache(folder, chunk_bytes="64MB")
    for index, row in enumerate(rows):
        cache[index] = row
    cache.done()
    cache.merge()


def litdata(arrays: dict[str, np.ndarray], folder: str) -> Iterator[Epochs]:
    import litdata as lit

    columns = [x.tolist() if x.ndim == 1 else x for x in arrays.values()]  # It would pickle NumPy's scalars.
    write_litdata((dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)), folder)
    stored = lit.StreamingDataset(folder, shuffle=True)
    loader = lit.StreamingDataLoader(stored, batch_size=BATCH, num_workers=WORKERS, persistent_workers=True)
    yield lambda epoch: loader


def petastorm(arrays: dict[str, np.ndarray], folder: str) -> Iterator[Epochs]:
    """It shuffles row groups and the rows inside each, which is less than a global shuffle, and quicker."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from petastorm import make_batch_reader

    table, images = as_table(arrays), "x" in arrays
    if images:
        table = pa.table({"x": [row.tobytes() for row in arrays["x"]]})
    else:
        table = table.cast(
            pa.schema([(f.name, pa.list_(f.type.value_type) if f.type.num_fields else f.type) for f in table.schema])
        )
    os.mkdir(folder)
    pq.write_table(table, f"{folder}/part.parquet", row_group_size=BATCH)

    def epoch(number: int) -> Iterator[dict[str, np.ndarray]]:
        with make_batch_reader(
            f"file://{folder}", workers_count=2, shuffle_row_groups=True, shuffle_rows=True, seed=number
        ) as reader:
            for batch in reader:
                yield (
                    {"x": np.frombuffer(b"".join(batch.x), np.uint8).reshape(len(batch.x), -1)}
                    if images
                    else batch._asdict()
                )

    yield epoch


if __name__ == "__main__":
    peer = {"datasets": datasets, "streaming": streaming, "litdata": litdata, "petastorm": petastorm}[sys.argv[1]]
    print(max(map(rate, peer(dict(np.load(sys.argv[2])), sys.argv[3]))))
