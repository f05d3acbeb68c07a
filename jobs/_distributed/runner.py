"""Run a training in this process or in Spark's workers, through one interface."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from tensorspan.bridge._base.storage import Folder

from .._artifacts.records import Environment
from .._base.console import Console
from .._base.epochs import StopRule
from .._config.settings import Train
from .._io.session import spark_for
from .._training.hardware import check_devices, checked_environment, devices_of

if TYPE_CHECKING:
    from .cluster import Cluster

T = TypeVar("T")


@contextlib.contextmanager
def runner_for(
    settings: Train, workers: int, master: str | None, sources: Sequence[object] = ()
) -> Iterator[ThisProcess | Cluster]:
    """Yield this process for one worker. For more, yield a cluster in the Spark session that suits `sources`."""
    if workers == 1:
        yield ThisProcess(settings)
        return
    with spark_for(sources, master, workers) as spark:
        from .cluster import Cluster

        yield Cluster(spark, workers, settings)


@dataclass(frozen=True)
class ThisProcess:
    """The methods of `Cluster`, for a training without workers."""

    settings: Train
    is_local = True

    def check(self, folder: Folder, reads_remotely: bool, console: Console) -> Environment:
        check_devices(self.settings.lanes, len(devices_of(self.settings.device)))
        return checked_environment(self.settings, reads_remotely, console)

    def run(
        self,
        work: Callable[[Console, StopRule | None], T],
        folder: Folder,
        console: Console,
        should_stop: StopRule | None,
        is_done: Callable[[], bool] | None = None,
    ) -> T:
        return work(console, should_stop)
