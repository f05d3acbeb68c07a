"""The records that describe a worker to the driver and to the worker itself."""

from __future__ import annotations

from typing import NotRequired, TypedDict


class WorkerAddress(TypedDict):
    rank: int
    size: int
    host: str
    coordinator: str


class ProbeResult(TypedDict):
    """The hardware and environment that a worker would train on, or an `error` that says why it can't."""

    error: NotRequired[str]
    environment: NotRequired[dict[str, str]]
    devices: NotRequired[int]
    platform: NotRequired[str]
    visible: NotRequired[list[str]]  # the GPUs in CUDA_VISIBLE_DEVICES


class WorkerReport(WorkerAddress, ProbeResult):
    python: str
    executor: str
    missing: list[str]  # the required packages that aren't installed
    gpus: list[str]  # the GPUs that Spark assigned to the task
