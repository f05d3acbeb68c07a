"""The process that a barrier task starts, and the commands that the driver can have it run."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge._base.user_code import Pickled

from .._base.console import Console
from .._base.epochs import StopRule
from .._base.errors import JobError
from .._config.settings import Train
from .relay import Relay
from .reports import ProbeResult, WorkerAddress

PR_SET_PDEATHSIG = 1
# Losing a worker causes none of these, so a restart wouldn't help.
PROGRAMMING_ERRORS = (AttributeError, ImportError, LookupError, NameError, TypeError)


def probe(mailbox: Folder, settings: Train, reads_remotely: bool, address: WorkerAddress) -> ProbeResult:
    """Report what this worker would train on. If it can see the driver's `mailbox`, leave a file there as proof."""
    from .._training.hardware import checked_environment, devices_of, set_up
    from .distributed import check_tls

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # so workers on a shared GPU survive to report it
    with contextlib.suppress(OSError):
        if mailbox.exists("driver"):
            mailbox.publish(f"worker-{address['rank']}", b"")
    try:
        check_tls()
        set_up(settings, allocator=False)
        devices = devices_of(settings.device)
        environment = checked_environment(settings, reads_remotely, Console(False))
    except JobError as error:
        return {"error": str(error)}
    return {
        "environment": environment,
        "devices": len(devices),
        "platform": devices[0].platform,
        "visible": list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))),
    }


def run_distributed(
    work: Pickled, mailbox: Folder, settings: Train, has_callbacks: bool, address: WorkerAddress
) -> ProbeResult:
    """Connect to the other workers and run `work`, with its output relayed to the driver."""
    from tensorspan import models

    from .distributed import connected

    models.configure(portable=settings.portable)
    with Relay(mailbox, address["rank"]) as console, connected(**address, seconds=settings.worker_timeout):
        try:
            _run_work(work, console, console.should_stop if has_callbacks else None)
        except (JobError, bridge.DatasetError, bridge.features.FeatureError) as error:
            console.report_fatal_error(str(error))  # at once, before the other workers fail because this one is gone
            raise
    return {}


def _run_work(work: Pickled, console: Console, should_stop: StopRule | None) -> None:
    """Unpickle the work and run it. Its arrays may start JAX, so the workers must already be connected."""
    try:
        work.open()(console, should_stop)
    except PROGRAMMING_ERRORS as error:
        raise JobError(f"a worker can't train this model:\n{traceback.format_exc(limit=-3).rstrip()}") from error


def _exit_when_input_closes() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    """Read a command from standard input, run it, and write its result as JSON to the file in the first argument."""
    # The worker must die with its supervisor. On Linux the kernel kills it, even if it is stopped. On any system, the
    # thread below exits once standard input closes.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    command, address = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    try:
        result = pickle.loads(command)(address)
        Path(sys.argv[1]).write_text(json.dumps(result))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for the other workers


if __name__ == "__main__":
    main()
