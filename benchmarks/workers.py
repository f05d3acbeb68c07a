"""DeepFM's step on one worker and on two, each pinned to a core, and the bytes that they exchange. Linux only.

    python benchmarks/workers.py

The workers are joined as those of `--workers` are, over loopback; Spark only starts those, and is left out. The
bytes are the loopback device's own count, headers included, so keep other local traffic away.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import socket
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from _deepfm import BATCH, STEPS, draw, stepper
from _report import table

ROUNDS = 25
TEAMS = [(26, 10**6, 1), (26, 10**6, 2), (26, 10**7, 2), (10, 10**6, 1), (10, 10**6, 2)]  # fields, table rows, workers


def work(rank: int, size: int, fields: int, rows: int, coordinator: str, pipe: Connection) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    from tensorspan import models
    from tensorspan.jobs._cluster.distributed import connected

    models.configure()
    with connected(rank, size, "127.0.0.1", coordinator, 120) if size > 1 else contextlib.nullcontext():
        run, rng, share = stepper(rows, fields), np.random.default_rng(rank), BATCH // size
        while pipe.recv():
            batches, start = draw(rows, rng, share, fields), time.perf_counter()
            run(batches)
            pipe.send((time.perf_counter() - start) / STEPS * 1000)


def loopback_bytes() -> int:
    return next(
        int(line.split(":")[1].split()[0]) for line in Path("/proc/net/dev").read_text().splitlines() if " lo:" in line
    )


def start(fields: int, rows: int, size: int) -> list[Connection]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    context, pipes = multiprocessing.get_context("spawn"), []
    for rank in range(size):
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(rank, size, fields, rows, coordinator, theirs)).start()
        theirs.close()
        pipes.append(ours)
    return pipes


def main() -> None:
    teams = [start(*team) for team in TEAMS]
    times, sent = np.zeros((2, 1 + ROUNDS, len(teams)))
    for round, index in np.ndindex(times.shape):
        before = loopback_bytes()
        for pipe in teams[index]:
            pipe.send(True)
        times[round, index] = max(pipe.recv() for pipe in teams[index])
        sent[round, index] = (loopback_bytes() - before) / STEPS / len(teams[index]) / 1e6
    for pipe in (pipe for team in teams for pipe in team):
        pipe.send(False)
    alone = [TEAMS.index((fields, 10**6, 1)) for fields, _, _ in TEAMS]
    medians = zip(*(np.median(x[1:], axis=0) for x in (times, times[:, alone] / times, sent)), strict=True)
    table(
        ["fields", "table rows", "workers", "ms a step", "speed-up", "MB that a worker sends a step"],
        [
            [f, f"{rows:,}", n, ms, ratio, f"{mb:.2f}"]
            for (f, rows, n), (ms, ratio, mb) in zip(TEAMS, medians, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
