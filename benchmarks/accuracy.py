"""Test AUC on Frappe beside the published figures, for each config in `frappe/`.

    python benchmarks/accuracy.py FOLDER [CONFIG ...]

The folder has train.csv, valid.csv and test.csv; docs/benchmarks.md says how they are made.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _report import table

CONFIGS = Path(__file__).parent / "frappe"
# The BARS benchmark, Frappe_x1.
PUBLISHED = {"lr": 0.9356, "fm": 0.9671, "deepfm": 0.9842, "xdeepfm": 0.9845, "dcnv2": 0.9845, "finalmlp": 0.9861}
SEEDS = {"deepfm": (0, 1, 2)}


def tensorspan(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tensorspan.jobs", *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - start


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    data, rows = Path(sys.argv[1]), []
    with tempfile.TemporaryDirectory() as folder:
        held = "--valid", data / "valid.csv", "--test", data / "test.csv"
        seconds = tensorspan(
            "prepare", data / "train.csv", *held, "--config", CONFIGS / "lr.toml", "--out", f"{folder}/data"
        )
        rows.append(["`prepare`, for all", "", "", "", "", "", round(seconds)])
        for name in sys.argv[2:] or [*PUBLISHED, "finalmlp-20"]:
            for seed in SEEDS.get(name, (0,)):
                run = Path(folder, f"{name}-{seed}")
                seconds = tensorspan(
                    "train", f"{folder}/data", "--config", CONFIGS / f"{name}.toml", "--seed", seed, "--out", run
                )
                metrics = json.loads((run / "metrics.json").read_text())
                aucs = [f"{metrics[part]['auc']:.4f}" for part in ("valid", "test")]
                rows.append(
                    [f"`{name}`", seed, *aucs, str(PUBLISHED.get(name, "")), len(metrics["history"]), round(seconds)]
                )
    table(["config", "seed", "valid AUC", "test AUC", "published", "epochs", "seconds"], rows)
