"""Get a result from a process of its own, and show results as Markdown tables."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def fresh(function: Callable[..., T], *arguments: object) -> T:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
