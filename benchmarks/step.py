"""DeepFM's training step beside PyTorch with sparse embeddings and SparseAdam.

    python benchmarks/step.py

Both sides start from NumPy batches and do all host work inside the clock. With uniform ids almost every lookup is a
row of its own, and with Zipf's a little over half. Each contender lives in its own process, and they take turns, so
that a slow minute on the machine hits all of them. The second table shows where our step's time goes.
"""

from __future__ import annotations

import collections
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from _deepfm import BATCH, DIM, FIELDS, HIDDEN, NUMBERS, STEPS, Batches, draw, pytorch, stepper, trainer_and_state
from _report import fresh, table

CASES = {"uniform, 1M table rows": (10**6, False), "uniform, 10M": (10**7, False), "Zipf, 1M": (10**6, True)}
ROUNDS = 12
PROGRAMS = {
    "_gradients": "read rows, compute gradients and add them up",
    "_update_rows": "update the touched rows",
    "_update_whole": "update the dense layers",
}


def ours(rows: int) -> Callable[[Batches], None]:
    from tensorspan import models

    models.configure()
    return stepper(rows)


def unordered(rows: int) -> Callable[[Batches], None]:
    from tensorspan import models

    models.configure()
    os.environ["PJRT_NPROC"] = str(len(os.sched_getaffinity(0)))  # XLA's own choice
    return stepper(rows, lanes=1)


def products_alone(rows: int) -> Callable[[Batches], None]:
    """The nine matrix products of the hidden layers, on the whole batch and with XLA's own pool."""
    import jax
    import jax.numpy as jnp

    from tensorspan import models
    from tensorspan.models._step.runtime import compiler_options

    models.configure()
    os.environ["PJRT_NPROC"] = str(len(os.sched_getaffinity(0)))
    layers = list(pairwise((FIELDS * DIM + NUMBERS, *HIDDEN)))
    shapes = [shape for a, b in layers for shape in [(BATCH, a, b), (BATCH, b, a), (a, BATCH, b)]]
    factors = [(jnp.ones((m, k)), jnp.ones((k, n))) for m, k, n in shapes]
    multiply = jax.jit(jnp.matmul, compiler_options=compiler_options(jax.devices()[0]))

    def run(batches: Batches) -> None:
        for left, right in factors * len(batches):
            multiply(left, right).block_until_ready()

    return run


def phases(rows: int, zipf: bool) -> dict[str, float]:
    """The median ms of the host's work and of each program, when each is waited for."""
    import jax

    from tensorspan import models

    models.configure()
    trainer, state = trainer_and_state(rows)
    times = collections.defaultdict(list)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = jax.block_until_ready(function(*arguments, **options))
            times[name].append((time.perf_counter() - start) * 1000)
            return result

        return call

    for program, name in PROGRAMS.items():
        setattr(trainer._stepper, program, timed(name, getattr(trainer._stepper, program)))
    prepare = timed("check ids and find touched rows", trainer.prepare)
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS):
        for batch in draw(rows, rng, zipf=zipf):
            state, _ = trainer.step(state, prepare(batch))
    return {name: statistics.median(values) for name, values in times.items()}


def serve(build: Callable[[int], Callable[[Batches], None]], rows: int, zipf: bool, pipe: Connection) -> None:
    run = build(rows)
    rng = np.random.default_rng(0)
    while pipe.recv():
        batches = draw(rows, rng, zipf=zipf)
        start = time.perf_counter()
        run(batches)
        pipe.send((time.perf_counter() - start) / STEPS * 1000)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for case, (rows, zipf) in CASES.items():
        for build in (ours, unordered, products_alone, pytorch):
            pipes[build, case], theirs = context.Pipe()
            context.Process(target=serve, args=(build, rows, zipf, theirs), daemon=True).start()
            theirs.close()
    times = collections.defaultdict(list)
    for _ in range(1 + ROUNDS):
        for name, pipe in pipes.items():
            pipe.send(True)
            times[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)

    def ms(build: object) -> list[float]:
        return [statistics.median(times[build, case][1:]) for case in CASES]

    def ratios(one: object, other: object) -> list[float]:
        """Round by round, since the machine's speed drifts."""
        return [float(np.median(np.divide(times[one, case], times[other, case])[1:])) for case in CASES]

    table(
        ["ms a step", *CASES],
        [
            ["tensorspan", *ms(ours)],
            ["the same, with one lane and XLA's own pool", *ms(unordered)],
            ["the nine matrix products alone", *ms(products_alone)],
            ["PyTorch", *ms(pytorch)],
            ["speed-up over PyTorch", *ratios(pytorch, ours)],
            ["its upper bound, from the matrix products alone", *ratios(pytorch, products_alone)],
            ["cost of determinism", *(f"{ratio - 1:+.0%}" for ratio in ratios(ours, unordered))],
        ],
    )
    by_case = [fresh(phases, *case) for case in CASES.values()]
    table(["ms to", *CASES], [[name, *(found[name] for found in by_case)] for name in by_case[0]])


if __name__ == "__main__":
    main()
