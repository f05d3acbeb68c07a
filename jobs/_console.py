"""What a job prints, if it was asked to."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

LINE_SECONDS = 30  # between progress lines, where there is no terminal


class Console:
    def __init__(self, show: bool) -> None:
        self._show = show

    def say(self, text: str) -> None:
        if self._show:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        if self._show:
            print(f"warning: {text}", file=sys.stderr, flush=True)
        else:
            warnings.warn(text, stacklevel=2)

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        # A column's name could hold a line break or an escape sequence.
        cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    @contextlib.contextmanager
    def steps(self, title: str, done: int, total: int) -> Iterator[Callable[[float], None]]:
        """Yields a function to call with each step's loss. It draws a bar on a terminal, and lines elsewhere."""
        if self._show and sys.stderr.isatty():
            from tqdm import tqdm

            with tqdm(desc=title, initial=done, total=total, unit=" steps", leave=False) as bar:

                def draw(loss: float) -> None:
                    bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
                    bar.update()

                yield draw
            return
        due = time.monotonic() + LINE_SECONDS

        def write(loss: float) -> None:
            nonlocal done, due
            done += 1
            if time.monotonic() >= due:
                self.say(f"{title}  step {done:,}/{total:,}  loss {loss:.4f}")
                due = time.monotonic() + LINE_SECONDS

        yield write
