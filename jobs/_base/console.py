"""Print a job's messages, tables and progress bar, if the user asked for progress."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from tqdm import tqdm

from tensorspan.bridge._base.progress import progress_bar, should_show_progress


def formatted(metric: float) -> str:
    if isinstance(metric, int):
        return f"{metric:,}"
    return f"{metric:.4f}" if abs(metric) >= 1e-3 else f"{metric:.3g}"


class Console:
    def __init__(self, progress: bool | None) -> None:
        self.shows = should_show_progress(progress)
        self._bar: tqdm | None = None

    def say(self, text: str) -> None:
        self.clear()
        if self.shows:
            print(text, flush=True)

    def note(self, text: str) -> None:
        """Report something that changes the result. If the console prints nothing, this is a Python warning."""
        if self.shows:
            self.say(f"note: {text}")
        else:
            self.warn(text)

    def warn(self, text: str) -> None:
        self.clear()
        if self.shows:
            print(f"warning: {text}", file=sys.stderr, flush=True)
        else:
            warnings.warn(text, stacklevel=2)

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        # Escape cells that aren't printable, since a column's name could hold a line break or an escape sequence.
        cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]
        self.say("\n".join(f"  {line.rstrip()}" for line in lines))

    def progress(self, title: str, done: int, total: int, note: str = "") -> None:
        """Show or update the progress bar, which stays until something else is shown."""
        if not self.shows:
            return
        if self._bar is None or self._bar.desc != title:
            self.clear()
            self._bar = progress_bar(title, "batches", done, total)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
