"""All that we want to know from a GPU host, in under ten minutes. It needs pytest, and no pyspark.

    python benchmarks/gpu.py [gpu | tpu | cpu]

First the tests of every model on that device, and then DeepFM's step: as it is, beside one lane without deterministic
kernels, in bfloat16, and beside PyTorch if that is installed. Each part has a time limit, and its own process.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from _deepfm import BATCH, STEPS, Batches, draw, pytorch, stepper
from _report import table

TESTS = Path(__file__).parents[1] / "tests" / "models" / "step" / "test_gpu.py"
TEST_SECONDS = 350
CONTENDER_SECONDS = 60
TABLE_ROWS = 1_000_000
ROUNDS = 10


def contender(name: str, kind: str) -> Callable[[Batches], None]:
    if name == "PyTorch":
        return pytorch(TABLE_ROWS, "cuda" if kind == "gpu" else kind)
    import jax

    from tensorspan import models
    from tensorspan.models._step import stepper as programs

    models.configure()
    devices = jax.devices(kind)[:1]
    if name == "one lane, any kernels":
        programs.compiler_options = lambda *_, **__: {}
        return stepper(TABLE_ROWS, devices=devices, lanes=1)
    return stepper(TABLE_ROWS, devices=devices, precision="bfloat16" if name == "in bfloat16" else "float32")


def ms_a_step(name: str, kind: str) -> list[float]:
    """With uniform ids, and with Zipf's."""
    run = contender(name, kind)
    rng = np.random.default_rng(0)

    def timed(batches: Batches) -> float:
        start = time.perf_counter()
        run(batches)
        return (time.perf_counter() - start) / STEPS * 1000

    return [statistics.median(timed(draw(TABLE_ROWS, rng, zipf=zipf)) for _ in range(ROUNDS)) for zipf in (False, True)]


def tests_pass(kind: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-rs", str(TESTS)]
    try:
        done = subprocess.run(command, env=os.environ | {"TENSORSPAN_TEST_DEVICE": kind}, timeout=TEST_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {TEST_SECONDS} seconds.")
        return False
    return done.returncode == 0


def main(kind: str) -> int:
    passed = tests_pass(kind)
    names = ["tensorspan", "one lane, any kernels", "in bfloat16"]
    if importlib.util.find_spec("torch") and kind != "tpu":
        names.append("PyTorch")
    times = {}
    for name in names:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            try:
                times[name] = pool.apply_async(ms_a_step, (name, kind)).get(CONTENDER_SECONDS)
            except Exception as error:  # the others' figures are still wanted
                print(f"{name} has no figures: {error!r}")
    ours = times.get("tensorspan", [np.nan])[0]
    table(
        [f"on one {kind}", "ms a step", "with Zipf ids", "rows a second", "relative to tensorspan"],
        [[name, *ms, BATCH / ms[0] * 1000, ms[0] / ours] for name, ms in times.items()],
    )
    return 0 if passed and len(times) == len(names) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else "gpu"))
