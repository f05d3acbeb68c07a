"""Other loaders of JPEG files, for feed.py. This runs in the peers' environment, and prints images a second.

Each peer stores the files' bytes, and decodes them in two workers of a `DataLoader`, in both of these ways:

- usual: torchvision's `Resize` and `CenterCrop` on a Pillow image.
- tuned: the faster of Pillow's and torchvision's decoder, a crop, and then torchvision's scaling of uint8 tensors.
"""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import torchvision
from _read_peers import IMAGE_BATCH, WORKERS, Epochs, rate, write_litdata
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import functional

SIDE = 224

Decode = Callable[[bytes], torch.Tensor]


def as_usual(file: bytes) -> torch.Tensor:
    image = PIL.Image.open(io.BytesIO(file)).convert("RGB")
    return functional.pil_to_tensor(functional.center_crop(functional.resize(image, SIDE), SIDE))


def by_pillow(file: bytes) -> torch.Tensor:
    return _scaled(torch.from_numpy(np.array(PIL.Image.open(io.BytesIO(file)))).permute(2, 0, 1))


def by_torchvision(file: bytes) -> torch.Tensor:
    return _scaled(torchvision.io.decode_jpeg(torch.frombuffer(bytearray(file), dtype=torch.uint8)))


def _scaled(image: torch.Tensor) -> torch.Tensor:
    return functional.resize(functional.center_crop(image, min(image.shape[1:])), [SIDE, SIDE], antialias=True)


def decoded(decode: Decode, row: dict[str, Any]) -> dict[str, Any]:
    return {"image": decode(row["file"]), "label": row["label"]}


def collated(decode: Decode, rows: list[dict[str, Any]]) -> Any:
    return torch.utils.data.default_collate([decoded(decode, row) for row in rows])


def loaders(make: Callable[..., Any]) -> Iterator[Epochs]:
    for decode in (as_usual, by_pillow, by_torchvision):
        collate = functools.partial(collated, decode)
        loader = make(batch_size=IMAGE_BATCH, num_workers=WORKERS, persistent_workers=True, collate_fn=collate)
        yield lambda epoch, loader=loader: loader


def datasets(rows: list[dict[str, Any]], folder: str) -> Iterator[Epochs]:
    import datasets as hf

    hf.Dataset.from_list(rows).save_to_disk(folder)
    return loaders(functools.partial(DataLoader, hf.load_from_disk(folder), shuffle=True))


def streaming(rows: list[dict[str, Any]], folder: str) -> Iterator[Epochs]:
    import streaming as mosaic

    with mosaic.MDSWriter(out=folder, columns={"file": "bytes", "label": "int"}) as writer:
        for row in rows:
            writer.write(row)
    stored = mosaic.StreamingDataset(local=folder, shuffle=True, batch_size=IMAGE_BATCH)
    return loaders(functools.partial(DataLoader, stored))


def litdata(rows: list[dict[str, Any]], folder: str) -> Iterator[Epochs]:
    import litdata as lit

    write_litdata(rows, folder)
    return loaders(lambda **options: lit.StreamingDataLoader(lit.StreamingDataset(folder, shuffle=True), **options))


if __name__ == "__main__":
    peer = {"datasets": datasets, "streaming": streaming, "litdata": litdata}[sys.argv[1]]
    files = sorted(Path(sys.argv[2]).iterdir())
    labelled = [{"file": file.read_bytes(), "label": number % 10} for number, file in enumerate(files)]
    usual, *tuned = map(rate, peer(labelled, sys.argv[3]))
    print(usual, max(tuned))
