"""How busy the input keeps the step in a whole job, on a synthetic log of the step benchmark's shape.

python benchmarks/job.py
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from _deepfm import BATCH, DIM, FIELDS, HIDDEN, NUMBERS
from _report import table

ROWS, BUCKETS = 300_000, 40_000
MODELS = {"deepfm": f"hidden = {list(HIDDEN)}\nembedding_dim = {DIM}", "fm": "", "lr": ""}


def tensorspan(folder: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "tensorspan.jobs", *arguments], cwd=folder, check=True, capture_output=True)


if __name__ == "__main__":
    rng, results = np.random.default_rng(0), []
    ids = {f"c{i}": rng.integers(1 << 30, size=ROWS) for i in range(FIELDS)}
    numbers = {f"x{i}": rng.standard_normal(ROWS) for i in range(NUMBERS)}
    features = [f'{name} = {{ kind = "hashed", buckets = {BUCKETS} }}' for name in ids]
    features += [f'{name} = {{ kind = "numeric" }}' for name in numbers]
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.parquet.write_table(pa.table(ids | numbers | {"y": rng.random(ROWS) < 0.3}), f"{folder}/log.parquet")
        Path(folder, "features.toml").write_text("\n".join(["[features]", *features]))
        tensorspan(folder, "prepare", "log.parquet", "--label=y", "--config=features.toml", "--out=data")
        for name, keys in MODELS.items():
            Path(folder, "model.toml").write_text(
                f"[model]\n{keys}\n[train]\nbatch_size = {BATCH}\nepochs = 3\npatience = 0"
            )
            tensorspan(folder, "train", "data", f"--model={name}", "--config=model.toml", f"--out={name}")
            metrics = json.loads(Path(folder, name, "metrics.json").read_text())
            results.append([f"`{name}`", metrics["examples_per_second"], f"{1 - metrics['input_wait_share']:.1%}"])
    table(["model", "examples a second", "step busy, at least"], results)
