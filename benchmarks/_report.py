"""Results as Markdown tables."""

from __future__ import annotations

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
