"""What the driver and a worker tell each other about that worker."""

from __future__ import annotations

from typing import NotRequired, TypedDict


class WorkerAddress(TypedDict):
    rank: int
    size: int
    host: str
    coordinator: str


class ProbeResult(TypedDict):
    """What a worker would train on, or the `error` that says why it can't."""

    error: NotRequired[str]
    environment: NotRequired[dict[str, str]]
    devices: NotRequired[int]
    platform: NotRequired[str]
    visible: NotRequired[list[str]]  # the GPUs in CUDA_VISIBLE_DEVICES


class WorkerReport(WorkerAddress, ProbeResult):
    python: str
    executor: str
    missing: list[str]  # packages
    gpus: list[str]  # that Spark assigned
