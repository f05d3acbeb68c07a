"""What lanes and bfloat16 cost on an accelerator. It needs no Spark and no PyTorch.

python benchmarks/lanes.py [gpu | tpu | cpu]
"""

from __future__ import annotations

import statistics
import sys
import time

import jax
import numpy as np
from _deepfm import STEPS, draw, stepper
from _report import table

from tensorspan import models

ROWS, ROUNDS = 1_000_000, 15
SETTINGS = [(1, "float32"), (8, "float32"), (1, "bfloat16"), (8, "bfloat16")]

if __name__ == "__main__":
    models.configure()
    device = jax.devices(sys.argv[1] if sys.argv[1:] else "gpu")[0]
    runs = [stepper(ROWS, lanes=lanes, precision=precision, devices=[device]) for lanes, precision in SETTINGS]
    rng, times = np.random.default_rng(0), np.zeros((1 + ROUNDS, len(runs)))
    for round, index in np.ndindex(times.shape):
        batches, start = draw(ROWS, rng), time.perf_counter()
        runs[index](batches)
        times[round, index] = (time.perf_counter() - start) / STEPS * 1000
    table(
        [f"on {device.device_kind}", "ms a step", "over one lane in float32"],
        [
            [f"lanes = {lanes}, {precision}", statistics.median(own), statistics.median(own / times[1:, 0])]
            for (lanes, precision), own in zip(SETTINGS, times[1:].T, strict=True)
        ],
    )
