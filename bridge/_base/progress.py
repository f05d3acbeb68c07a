"""Show progress in the form that suits a notebook, a terminal or a log.

tqdm is used only in a terminal: its notebook widget needs ipywidgets, and in a log it would write carriage returns.
"""

from __future__ import annotations

import contextlib
import contextvars
import html
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# The delay before the first update and between updates, in a notebook and in a log.
NOTEBOOK_SECONDS = 1
LINE_SECONDS = 30

_watched = contextvars.ContextVar("watched", default=False)


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def should_show_progress(progress: bool | None) -> bool:
    """Return `progress` or, if it is None, whether this process is a notebook's kernel."""
    return in_notebook() if progress is None else progress


class Bar:
    """A progress bar, or a plain counter if there is no `total`. Closing it erases it, except in a log."""

    def __init__(self, title: str, unit: str, done: int = 0, total: int | None = None) -> None:
        self.title = title
        self._unit = unit
        self._total = total
        self._notebook = in_notebook()
        self._pause = NOTEBOOK_SECONDS if self._notebook else LINE_SECONDS
        self._due = time.monotonic() + self._pause
        self._handle = None
        self._terminal = None
        if not self._notebook and sys.stderr.isatty():
            self._terminal = tqdm(desc=title, initial=done, total=total, unit=f" {unit}", leave=False)

    def show(self, done: int, note: str = "") -> None:
        if self._terminal is not None:
            self._terminal.set_postfix_str(note, refresh=False)
            self._terminal.update(done - self._terminal.n)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + self._pause
            text = f"{self.title}  {done:,}{f'/{self._total:,}' if self._total else ''} {self._unit}  {note}".rstrip()
            if self._notebook:
                extent = f' value="{done}" max="{self._total}"' if self._total else ""
                self._display({"text/html": f"<progress{extent}></progress> {html.escape(text)}", "text/plain": text})
            else:
                print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._terminal is not None:
            self._terminal.close()
        if self._handle is not None:
            self._display({"text/plain": ""})

    def _display(self, forms: dict[str, str]) -> None:
        from IPython.display import DisplayHandle  # Only a notebook is sure to have IPython.

        first = self._handle is None
        handle: Any = DisplayHandle() if first else self._handle
        (handle.display if first else handle.update)(forms, raw=True)
        self._handle = handle


@contextlib.contextmanager
def row_counter(progress: bool | None) -> Iterator[Callable[[int], object]]:
    """Yield a function that adds rows to a counter. It has no total, since counting would run the query twice."""
    if not should_show_progress(progress):
        yield lambda rows: None
        return
    bar = Bar("converted", "rows")
    done = 0

    def add(rows: int) -> None:
        nonlocal done
        done += rows
        bar.show(done)

    with contextlib.closing(bar):
        yield add
    if progress:
        print(f"converted {done:,} rows", file=sys.stderr, flush=True)


@contextlib.contextmanager
def spark_progress(title: str, spark: SparkSession | None, show: bool = True) -> Iterator[None]:
    """In a notebook, show the elapsed time and the task counts of Spark's running stages.

    When these blocks are nested, only the outermost one has any effect.
    """
    token = _watched.set(True)
    done = threading.Event()

    def watch() -> None:
        start = time.monotonic()
        with contextlib.closing(Bar(title, "seconds")) as bar:
            while not done.wait(NOTEBOOK_SECONDS):
                bar.show(round(time.monotonic() - start), _tasks(spark))

    # The copied context tells the kernel which cell the thread writes to.
    watcher = threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True)
    if watching := show and token.old_value is not True and in_notebook():
        watcher.start()
    try:
        yield
    finally:
        _watched.reset(token)
        done.set()
        if watching:
            watcher.join()


def _tasks(spark: SparkSession | None) -> str:
    """Describe the running stages, as in "3/8 tasks", or return an empty string."""
    if spark is None:
        return ""
    with contextlib.suppress(Exception):  # Spark Connect has no status tracker.
        tracker = spark.sparkContext.statusTracker()
        if stages := list(filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))):
            return f"{sum(s.numCompletedTasks for s in stages):,}/{sum(s.numTasks for s in stages):,} tasks"
    return ""
