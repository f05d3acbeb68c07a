"""What a step of DeepFM costs each of 1, 2, 4 and 8 workers, at 512 rows a worker. Linux only.

    python benchmarks/workers.py

The workers are joined as those of `--workers` are, over loopback; Spark only starts those, and is left out. Each is
pinned to one core, which it may share, so the measure is CPU time, in all its threads and in the kernel. The bytes
are the loopback device's own count, headers included, so keep other local traffic away.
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
from _deepfm import STEPS, draw, stepper
from _report import table

ROUNDS = 12
WARM_UP = 3
SIZES = (1, 2, 4, 8)
TABLE_ROWS = 1_000_000
LANE_ROWS = 512
PAPER_WORKERS = 64
BYTES_PER_MS = 10e9 / 8 / 1000
ROUND_TRIP_MS = 0.05


def work(rank: int, size: int, coordinator: str, pipe: Connection) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    from tensorspan import models
    from tensorspan.jobs._distributed.distributed import connected

    models.configure()
    with connected(rank, size, "127.0.0.1", coordinator, 600) if size > 1 else contextlib.nullcontext():
        run = stepper(TABLE_ROWS, lanes=size, shard_tables=True)
        rng = np.random.default_rng(rank)
        while ids := pipe.recv():
            batches = [batch for _ in range(3) for batch in draw(TABLE_ROWS, rng, LANE_ROWS, zipf=ids == "Zipf")]
            start = time.process_time()
            run(batches)
            pipe.send((time.process_time() - start) / len(batches) * 1000)


def loopback_bytes() -> int:
    return next(
        int(line.split(":")[1].split()[0]) for line in Path("/proc/net/dev").read_text().splitlines() if " lo:" in line
    )


def start(size: int) -> list[Connection]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    context, pipes = multiprocessing.get_context("spawn"), []
    for rank in range(size):
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(rank, size, coordinator, theirs)).start()
        theirs.close()
        pipes.append(ours)
    return pipes


def measure(teams: list[list[Connection]], ids: str) -> tuple[np.ndarray, np.ndarray]:
    """A worker's ms and bytes in a step, each `(rounds, teams)`."""
    times, sent = np.zeros((2, WARM_UP + ROUNDS, len(teams)))
    for round, index in np.ndindex(times.shape):
        before = loopback_bytes()
        for pipe in teams[index]:
            pipe.send(ids)
        times[round, index] = np.mean([pipe.recv() for pipe in teams[index]])
        sent[round, index] = (loopback_bytes() - before) / (3 * STEPS) / len(teams[index])
    return times[WARM_UP:], sent[WARM_UP:]


def on_paper(times: np.ndarray, sent: np.ndarray) -> list[object]:
    """Each further peer costs the CPU what one did from 2 to 8 workers, and nothing overlaps with the network."""
    ms = np.median(times, axis=0)
    each_peer = max(np.median(times[:, -1] - times[:, 1]), 0) / (SIZES[-1] - SIZES[1])
    cpu = ms[-1] + each_peer * (PAPER_WORKERS - SIZES[-1])
    spare = 1.3  # smaller parcels need more spare room
    wire = sent[-1] / (1 - 1 / SIZES[-1]) * spare / BYTES_PER_MS
    waits = (4 + PAPER_WORKERS) * ROUND_TRIP_MS  # four exchanges, and the ring that gathers the dense sums
    return [cpu, wire + waits, PAPER_WORKERS * ms[0] / (cpu + wire + waits)]


def main() -> None:
    teams = [start(size) for size in SIZES]
    measured = []
    papers = []
    for ids in ("Zipf", "uniform"):  # parcels only grow
        times, sent = measure(teams, ids)
        over_two = [np.median(x / x[:, 1:2], axis=0) for x in (times, sent)]
        columns = zip(SIZES, np.median(times, 0), over_two[0], np.median(sent, 0) / 1e6, over_two[1], strict=True)
        measured += [[ids, size, ms, f"{a:.2f}", f"{mb:.2f}", f"{b:.2f}"] for size, ms, a, mb, b in columns]
        papers.append([ids, *on_paper(times, np.median(sent, 0))])
    for pipe in (pipe for team in teams for pipe in team):
        pipe.send(None)
    table(
        ["ids", "workers", "CPU ms a step", "relative to 2 workers", "MB sent a step", "relative to 2 workers"],
        measured,
    )
    table([f"{PAPER_WORKERS} workers, on paper", "CPU ms", "network ms", "times one worker"], papers)


if __name__ == "__main__":
    main()
