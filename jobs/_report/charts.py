"""Draw line and bar charts as inline SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence

Points = Sequence[Sequence[float]]

WIDTH = 360
HEIGHT = 260
# The edges of a line chart's plotting area.
LEFT = 62
RIGHT = 344
TOP = 12
BOTTOM = 218
MAX_DOTS = 40

BARS_WIDTH = 720
BAR_LEFT = 220
BAR_RIGHT = 650
BAR_STEP = 20
NAME_LENGTH = 30


def chart(title: str, x_label: str, lines: Mapping[str, Points], *, integer_x: bool = False) -> str:
    """Draw a line chart. Each line's name is its CSS class, and one called "ideal" is a reference without dots."""
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    x_ticks = _ticks(min(xs), max(xs), integer_x)
    y_ticks = _ticks(min(ys), max(ys), integers=False)

    def x_at(x: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]):.1f}"

    def y_at(y: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]):.1f}"

    parts = [f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{html.escape(x_label)}</text>']
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {y_at(y)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y_at(y)}" dy="4" text-anchor="end">{y:.5g}</text>')
    parts += [f'<text x="{x_at(x)}" y="{BOTTOM + 17}" text-anchor="middle">{x:.4g}</text>' for x in x_ticks]
    for name, points in lines.items():
        coordinates = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in points)
        parts.append(f'<polyline class="{name}" points="{coordinates}"/>')
        if name != "ideal" and len(points) <= MAX_DOTS:
            radius = 6 if name == "best" else 2.5
            for x, y in points:
                tip = f"<title>{x:.5g}: {y:.5g}</title>"
                parts.append(f'<circle class="{name}" cx="{x_at(x)}" cy="{y_at(y)}" r="{radius}">{tip}</circle>')
    return _figure(title, WIDTH, HEIGHT, parts)


def bars(title: str, values: Mapping[str, float]) -> str:
    """Draw a horizontal bar chart. A negative value gets its number, but no bar."""
    longest = max(*values.values(), 0) or 1
    parts = []
    for index, (name, value) in enumerate(values.items()):
        top = index * BAR_STEP
        width = (BAR_RIGHT - BAR_LEFT) * max(value, 0) / longest
        shown = html.escape(name if len(name) <= NAME_LENGTH else f"{name[: NAME_LENGTH - 1]}…")
        parts.append(f'<text x="{BAR_LEFT - 8}" y="{top + 14}" text-anchor="end">{shown}</text>')
        parts.append(f'<rect x="{BAR_LEFT}" y="{top + 3}" width="{width:.1f}" height="{BAR_STEP - 6}"/>')
        parts.append(f'<text x="{BAR_LEFT + width + 6:.1f}" y="{top + 14}">{value:.3g}</text>')
    return _figure(title, BARS_WIDTH, len(values) * BAR_STEP, parts)


def _figure(title: str, width: int, height: int, parts: Sequence[str]) -> str:
    svg = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{html.escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{svg}</figure>"


def _ticks(low: float, high: float, integers: bool) -> list[float]:
    """Return two to seven round ticks that cover `low` to `high`. With `integers`, they are integers."""
    span = max(high - low, 1e-9 * abs(high)) if high > low else abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5.001)
    if integers:
        step = max(step, 1)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return [index * step for index in range(first, last + 1)]
