"""DeepFM's training step beside PyTorch with sparse embeddings and SparseAdam.

    python benchmarks/step.py

Both sides start from NumPy batches and do all host work inside the clock. Ids are uniform, so almost
every lookup is a row of its own: the hardest case for touched-rows updates. Each contender lives in
its own process, and they take turns, so that a slow minute on the machine hits all of them.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from _deepfm import BATCH, DIM, FIELDS, HIDDEN, NUMBERS, STEPS, Batches, draw, stepper
from _report import table

SIZES = (1_000_000, 10_000_000)
ROUNDS = 25


def ours(rows: int) -> Callable[[Batches], None]:
    from tensorspan import models

    models.configure()
    return stepper(rows)


def unordered(rows: int) -> Callable[[Batches], None]:
    from tensorspan import models

    models.configure()
    os.environ["PJRT_NPROC"] = str(len(os.sched_getaffinity(0)))  # XLA's own choice
    return stepper(rows, lanes=1)


def mlp_alone(rows: int) -> Callable[[Batches], None]:
    """The dense layers, with the gradient of their input: one program, no lanes, no tables, and XLA's own pool."""
    import jax
    import optax

    from tensorspan import models
    from tensorspan.models._step.runtime import compiler_options

    models.configure()
    os.environ["PJRT_NPROC"] = str(len(os.sched_getaffinity(0)))
    x, adam = jax.random.normal(jax.random.key(1), (BATCH, FIELDS * DIM + NUMBERS)), optax.adam(1e-3)
    mlp = models.MLP(x.shape[1], HIDDEN, key=jax.random.key(0))
    state = mlp, adam.init(mlp), x

    def step(state: Any, x: Any, labels: Any) -> Any:
        loss = jax.grad(lambda mlp, x: optax.sigmoid_binary_cross_entropy(mlp(x)[:, 0], labels).mean(), (0, 1))
        gradients, of_x = loss(state[0], x)
        updates, moments = adam.update(gradients, state[1])
        return optax.apply_updates(state[0], updates), moments, of_x

    compiled = jax.jit(step, compiler_options=compiler_options(jax.devices()[0]))

    def run(batches: Batches) -> None:
        nonlocal state
        for batch in batches:
            state = compiled(state, x, batch["label"])
        jax.block_until_ready(state)

    return run


def pytorch(rows: int) -> Callable[[Batches], None]:
    import torch
    from torch import nn

    embedding, linear = nn.Embedding(rows, DIM, sparse=True), nn.Embedding(rows, 1, sparse=True)
    nn.init.normal_(embedding.weight, std=0.01)
    nn.init.zeros_(linear.weight)
    widths = (FIELDS * DIM + NUMBERS, *HIDDEN)
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU(inplace=True))]
    deep, linear_numbers = nn.Sequential(*layers, nn.Linear(widths[-1], 1)), nn.Linear(NUMBERS, 1, bias=False)
    optimizers = [
        torch.optim.SparseAdam([embedding.weight, linear.weight], lr=1e-3),
        torch.optim.Adam([*deep.parameters(), *linear_numbers.parameters()], lr=1e-3, fused=True),
    ]

    def run(batches: Batches) -> None:
        for batch in batches:
            ids, numbers, label = (torch.from_numpy(batch[name]) for name in ("ids", "numbers", "label"))
            vectors = embedding(ids)
            logits = (
                linear(ids).sum((1, 2))
                + linear_numbers(numbers)[:, 0]
                + 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
                + deep(torch.cat([vectors.flatten(1), numbers], 1))[:, 0]
            )
            nn.functional.binary_cross_entropy_with_logits(logits, label).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return run


def serve(build: Callable[[int], Callable[[Batches], None]], rows: int, pipe: Connection) -> None:
    run, rng = build(rows), np.random.default_rng(0)
    while pipe.recv():
        batches = draw(rows, rng)
        start = time.perf_counter()
        run(batches)
        pipe.send((time.perf_counter() - start) / STEPS * 1000)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipes, times = {}, {}
    for rows in SIZES:
        for build in (ours, unordered, mlp_alone, pytorch):
            pipes[build, rows], theirs = context.Pipe()
            context.Process(target=serve, args=(build, rows, theirs), daemon=True).start()
            theirs.close()
    for _ in range(1 + ROUNDS):
        for name, pipe in pipes.items():
            pipe.send(True)
            times.setdefault(name, []).append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    ms = {name: statistics.median(values[1:]) for name, values in times.items()}
    small, large = SIZES

    def ratio(one: Any, other: Any) -> float:
        """Round by round, since the machine's speed drifts."""
        return statistics.median(a / b for a, b in zip(times[one][1:], times[other][1:], strict=True))

    table(
        ["ms a step", "1M table rows", "10M table rows", "10M / 1M"],
        [
            ["tensorspan", ms[ours, small], ms[ours, large], ratio((ours, large), (ours, small))],
            ["the same, with one lane and XLA's own pool", *(ms[unordered, rows] for rows in SIZES), ""],
            ["the MLP alone", *(ms[mlp_alone, rows] for rows in SIZES), ""],
            ["PyTorch", ms[pytorch, small], ms[pytorch, large], ratio((pytorch, large), (pytorch, small))],
            ["speed-up over PyTorch", *(ratio((pytorch, rows), (ours, rows)) for rows in SIZES), ""],
            ["time over the MLP's", *(ratio((ours, rows), (mlp_alone, rows)) for rows in SIZES), ""],
            ["cost of the same bits", *(f"{ratio((ours, rows), (unordered, rows)) - 1:+.0%}" for rows in SIZES), ""],
        ],
    )


if __name__ == "__main__":
    main()
