"""Show progress with tqdm: as a bar in a terminal or a notebook, and as an occasional line in a log."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# The delay before the first update and between updates, in a notebook and in a log.
NOTEBOOK_SECONDS = 1
LOG_SECONDS = 30

_in_spark_progress = contextvars.ContextVar("in_spark_progress", default=False)


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def should_show_progress(progress: bool | None) -> bool:
    """Return `progress` or, if it is None, whether this process is a notebook's kernel."""
    return in_notebook() if progress is None else progress


def progress_bar(title: str, unit: str, done: int = 0, total: int | None = None, layout: str | None = None) -> tqdm:
    """Return a tqdm bar on stderr, or a plain counter if there is no `total`. Closing it erases it, except in a log.

    A notebook gets the text bar too, because tqdm's widget needs ipywidgets.
    """
    bar = functools.partial(
        tqdm, desc=title, unit=f" {unit}", initial=done, total=total, bar_format=layout, leave=False
    )
    if in_notebook():
        return bar(delay=NOTEBOOK_SECONDS, mininterval=NOTEBOOK_SECONDS / 2, miniters=0)
    if sys.stderr.isatty():
        return bar()
    # Position 0 keeps tqdm from moving the cursor when another bar is open.
    return bar(file=_LogLines(), delay=LOG_SECONDS, mininterval=LOG_SECONDS, miniters=0, position=0)


class _LogLines:
    """A file for tqdm that prints each update on a line of its own, without carriage returns."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def row_counter(progress: bool | None) -> Iterator[Callable[[int], object]]:
    """Yield a function that adds rows to a counter. It has no total, since counting would run the query twice."""
    if not should_show_progress(progress):
        yield lambda rows: None
        return
    with progress_bar("converted", "rows") as bar:
        yield bar.update
    if progress:
        print(f"converted {bar.n:,} rows", file=sys.stderr, flush=True)


@contextlib.contextmanager
def spark_progress(title: str, spark: SparkSession | None, show: bool = True) -> Iterator[None]:
    """In a notebook, show the elapsed time and the task counts of Spark's running stages.

    When these blocks are nested, only the outermost one has any effect.
    """
    is_outermost = not _in_spark_progress.get()
    with contextlib.ExitStack() as stack:
        stack.callback(_in_spark_progress.reset, _in_spark_progress.set(True))
        if show and is_outermost and in_notebook():
            done = threading.Event()
            # The copied context tells the kernel which cell the thread writes to.
            context = contextvars.copy_context()
            watcher = threading.Thread(target=context.run, args=(_watch_stages, title, spark, done), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(done.set)
        yield


def _watch_stages(title: str, spark: SparkSession | None, done: threading.Event) -> None:
    with progress_bar(title, "", layout="{desc}: {elapsed}{postfix}") as bar:
        while not done.wait(NOTEBOOK_SECONDS):
            bar.set_postfix_str(_describe_tasks(spark), refresh=False)
            bar.update()


def _describe_tasks(spark: SparkSession | None) -> str:
    """Describe the running stages, as in "3/8 tasks", or return an empty string."""
    if spark is None:
        return ""
    with contextlib.suppress(Exception):  # Spark Connect has no status tracker.
        tracker = spark.sparkContext.statusTracker()
        stages = [stage for stage in map(tracker.getStageInfo, tracker.getActiveStageIds()) if stage]
        if stages:
            completed = sum(stage.numCompletedTasks for stage in stages)
            total = sum(stage.numTasks for stage in stages)
            return f"{completed:,}/{total:,} tasks"
    return ""
