"""The driver's side of `--workers`: check the cluster, run the barrier stage, and restart it after a failure."""

from __future__ import annotations

import contextlib
import functools
import json
import pickle
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass

from pyspark.sql import DataFrame, Row, SparkSession

from tensorspan.bridge._base.ship import ship_by_value
from tensorspan.bridge._base.spark import is_connect, is_local_master, task_slots
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge._base.user_code import pickle_for_tasks, send_to_tasks

from .._artifacts.output import MAILBOXES
from .._artifacts.own_files import discard_mailboxes
from .._artifacts.records import Environment
from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.settings import Train
from .._io.session import SHIP_ADVICE, first_line
from .._training.hardware import check_devices
from . import supervisor, worker
from .gpus import check_gpus_not_shared
from .relay import PAUSE_SECONDS, Listener
from .reports import ProbeResult, WorkerAddress, WorkerReport

SLOT_SECONDS = 60  # how long to wait for executors to register
CANCEL_SECONDS = 30
SLOT_ADVICE = "Use fewer workers, or give the job more executors, cores or GPUs."

# With any of these, Spark authenticates or encrypts the rows that its executors send each other.
SECURITY_SETTINGS = (
    "spark.authenticate",
    "spark.authenticate.enableSaslEncryption",
    "spark.network.crypto.enabled",
    "spark.ssl.rpc.enabled",
    "spark.io.encryption.enabled",
)


class StageFailed(Exception):
    pass


@dataclass(frozen=True)
class Cluster:
    spark: SparkSession
    workers: int
    settings: Train

    def check(self, folder: Folder, reads_remotely: bool, console: Console) -> Environment:
        """Probe the workers, and return the first one's environment.

        Raises `JobError` if they can't train together into `folder`.
        """
        if not self.is_local and self._is_enabled("spark.dynamicAllocation.enabled"):
            raise JobError(
                "--workers runs a barrier stage, which can't go with dynamic allocation. Pass --conf "
                "spark.dynamicAllocation.enabled=false, and a fixed number of executors."
            )
        with _mailbox(folder) as mailbox:
            mailbox.publish("driver", b"")
            try:
                reports = self._run_stage(
                    functools.partial(worker.probe, mailbox, self.settings, reads_remotely), Listener(mailbox, console)
                )
            except StageFailed as failure:
                raise JobError(f"the workers didn't start: {failure}{_advice(str(failure))}") from None
            for report in reports:
                _check_worker(report, mailbox, folder, console)
        check_gpus_not_shared(reports)
        device_counts = {report["devices"] for report in reports}
        if len(device_counts) > 1:
            raise JobError(
                f"some workers have {min(device_counts)} device(s) and others {max(device_counts)}. Give all the same, "
                "as with --conf spark.task.resource.gpu.amount=1."
            )
        check_devices(self.settings.lanes, self.workers * device_counts.pop())
        _warn_of_different_environments(reports, console)
        return dict(reports[0]["environment"])

    def run(
        self,
        work: Callable[[Console, StopRule | None], object],
        folder: Folder,
        console: Console,
        should_stop: StopRule | None,
        is_done: Callable[[], bool] | None = None,
    ) -> None:
        """Run `work` in all workers, and restart it after a failure, up to `settings.restarts` times.

        The work must leave its results in `folder`. `is_done` tells whether it is complete, which by default it is once
        all workers exit cleanly. An error that a worker reports as fatal is raised without a restart.
        """
        pickled_work = pickle_for_tasks(work)
        for restarts_left in reversed(range(self.settings.restarts + 1)):
            with _mailbox(folder) as mailbox:
                listener = Listener(mailbox, console, should_stop)
                command = functools.partial(
                    worker.run_distributed, pickled_work, mailbox, self.settings, should_stop is not None
                )
                try:
                    self._run_stage(command, listener)
                    if is_done is None:
                        return
                    problem = f"the workers ended, and the driver sees no run in {folder.shown}"
                except StageFailed as failure:
                    problem = str(failure).rstrip(".")
                if is_done and is_done():
                    return
                if fatal_error := listener.fatal_error():
                    raise JobError(fatal_error)
            if not restarts_left:
                raise JobError(f"{problem}. No restart is left, and --resume goes on from the last checkpoint.")
            console.warn(f"{problem}. Restarting from the last checkpoint.")

    @property
    def is_local(self) -> bool:
        return is_local_master(self.spark)

    def _is_enabled(self, setting: str) -> bool:
        return str(self.spark.conf.get(setting, "false")).strip().lower() == "true"

    def _wait_for_slots(self) -> None:
        seconds = 0 if self.is_local else min(SLOT_SECONDS, self.settings.worker_timeout)
        deadline = time.monotonic() + seconds
        while (slots := task_slots(self.spark)) is not None and slots < self.workers:
            if time.monotonic() >= deadline:
                raise JobError(
                    f"{self.workers} workers must run at once, and Spark has {slots} task slot(s). {SLOT_ADVICE}"
                )
            time.sleep(PAUSE_SECONDS)

    def _run_stage(self, command: Callable[[WorkerAddress], ProbeResult], listener: Listener) -> list[WorkerReport]:
        """Run `command` in every worker as one barrier stage, and return the workers' reports in order of rank.

        Raises `StageFailed` if the stage fails, or if it makes no progress for `worker_timeout` seconds.
        """
        self._wait_for_slots()
        read_command = send_to_tasks(pickle.dumps(command), self.spark)
        secured_by = next(filter(self._is_enabled, SECURITY_SETTINGS), None)
        supervise = functools.partial(supervisor.supervise, read_command, self.settings.listen, secured_by)
        task = ship_by_value(supervise)
        frame = self.spark.range(0, self.workers, 1, self.workers).mapInArrow(task, "report string", barrier=True)
        listener.last_progress_at = time.monotonic()
        with _collecting(self.spark, frame) as job:
            while not wait([job], PAUSE_SECONDS).done:
                listener.poll()
                if time.monotonic() - listener.last_progress_at > self.settings.worker_timeout:
                    raise StageFailed(
                        f"the workers made no progress for worker_timeout = {self.settings.worker_timeout:g} seconds"
                    )
        listener.poll()
        if error := job.exception():
            marked = re.search(supervisor.FAILURE_MARKER + "((?:[0-9a-f]{2})+)", str(error))
            raise StageFailed(bytes.fromhex(marked[1]).decode() if marked else first_line(error))
        return sorted((json.loads(row.report) for row in job.result()), key=lambda report: report["rank"])


def _check_worker(report: WorkerReport, mailbox: Folder, folder: Folder, console: Console) -> None:
    """Raise `JobError` if a probed worker can't train, and warn if it won't use the GPU that Spark gave it."""
    if report["missing"]:
        raise JobError(
            f"{_worker_name(report)} lacks {', '.join(report['missing'])} in {report['python']}. {SHIP_ADVICE}"
        )
    if not mailbox.exists(f"worker-{report['rank']}"):
        raise JobError(
            f"{_worker_name(report)} doesn't share {folder.shown} with the driver. Put --out where all can read and "
            "write: on a network file system, or at an s3://, gs:// or hdfs:// address."
        )
    if "error" in report:
        raise JobError(f"{_worker_name(report)}: {report['error']}")
    if report["gpus"] and report["platform"] != "gpu":
        console.warn(
            f"Spark gave {_worker_name(report)} the GPU {', '.join(report['gpus'])}, and it will train on the "
            f"{report['platform'].upper()}. Install 'tensorspan[cuda]' there, and pass --device gpu."
        )


def _warn_of_different_environments(reports: list[WorkerReport], console: Console) -> None:
    for key, value in reports[0]["environment"].items():
        others = [report for report in reports if report["environment"][key] != value]
        if others:
            console.warn(
                f"worker 0 has {key} {value}, and {_worker_name(others[0])} {others[0]['environment'][key]}, so the "
                "weights may differ in their last bits from run to run. Give all one environment and kind of machine."
            )


def _advice(failure: str) -> str:
    if "[train] listen" in failure:
        return ""
    lacks_package = re.search("ModuleNotFoundError|PACKAGE_NOT_INSTALLED", failure)
    return f"\n{SHIP_ADVICE if lacks_package else SLOT_ADVICE}"


def _worker_name(report: WorkerReport) -> str:
    return f"worker {report['rank']} on {report['host']}"


@contextlib.contextmanager
def _mailbox(folder: Folder) -> Iterator[Folder]:
    """Create a temporary folder for messages. Each stage gets its own, so that it never reads an earlier stage's."""
    mailbox = folder.child(f"{MAILBOXES}/{uuid.uuid4().hex}")
    mailbox.make("")
    try:
        yield mailbox
    finally:
        discard_mailboxes(folder.child(MAILBOXES))


@contextlib.contextmanager
def _collecting(spark: SparkSession, frame: DataFrame) -> Iterator[Future[list[Row]]]:
    """Collect the DataFrame in a background thread, and cancel its Spark job when the block ends."""
    tag = f"tensorspan-{uuid.uuid4().hex}"
    add_tag: Callable[[str], object]
    cancel_tag: Callable[[str], object]
    if is_connect(spark):
        add_tag, cancel_tag = spark.addTag, spark.interruptTag
    else:
        add_tag, cancel_tag = spark.sparkContext.addJobTag, spark.sparkContext.cancelJobsWithTag
    job: Future[list[Row]] = Future()

    def collect() -> None:
        try:
            add_tag(tag)
            job.set_result(frame.collect())
        except BaseException as error:
            job.set_exception(error)

    threading.Thread(target=collect, name="tensorspan-stage", daemon=True).start()
    try:
        yield job
    finally:
        deadline = time.monotonic() + CANCEL_SECONDS
        while not job.done() and time.monotonic() < deadline:  # the job may not have been submitted yet
            cancel_tag(tag)
            wait([job], PAUSE_SECONDS)
