"""Four workers train, checkpoint and resume a state of twice the memory that each may use, all on an S3 server.

    python benchmarks/large_state.py

It needs `make s3`, Linux, 12 GB of memory and 20 GB of disk. A worker whose peak resident memory passes the cap is
killed, and that fails the run. Each has a cache of its own, as on a machine of its own, and a relay counts its bytes.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet
from _report import table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from servers import Relay, seaweedfs

WORKERS = 4
CAP_BYTES = 2_400_000_000  # Python, JAX and buffers take about 1 GB of that
FIELDS = 26
BUCKETS = 2 * CAP_BYTES // (FIELDS * 17 * 3 * 4) + 1  # 17 floats a row, and Adam's two averages of each
ROWS = 2_400_000
CONFIG = """
[data]
label = "y"
[split]
valid = 0.005
test = 0.005
[model]
name = "fm"
[train]
batch_size = 16384
epochs = 1
checkpoint_steps = 80
restarts = 0
[features]
"""
OWN_CACHE = "import os; os.environ['TENSORSPAN_CACHE'] = os.path.join(os.path.dirname(__file__), str(os.getpid()))"


class CountingRelay(Relay):
    """Counts the bytes that go to each process."""

    def __init__(self, target: int) -> None:
        super().__init__(target)
        self.by_process: collections.Counter[int | None] = collections.Counter()

    def finish_request(self, client: socket.socket, address: tuple[str, int]) -> None:
        process = next((c.pid for c in psutil.net_connections("tcp4") if c.laddr == address), None)
        counts = self.by_process

        class Counted:
            recv = client.recv

            def sendall(self, data: bytes) -> None:
                counts[process] += len(data)
                client.sendall(data)

        super().finish_request(Counted(), address)


def watched(command: list[str], folder: Path, should_stop: Callable[[], bool]) -> dict[int, int]:
    """The peak memory of each worker that trained. When `should_stop`, one is killed."""
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    peaks: dict[int, int] = {}
    is_stopped = False
    with subprocess.Popen(command, cwd=folder, env=environment) as job:
        while job.poll() is None:
            for child in psutil.Process(job.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError, TypeError):
                    if "tensorspan.jobs._distributed.worker" in child.cmdline():
                        status = Path(f"/proc/{child.pid}/status").read_text()
                        peaks[child.pid] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
                        if peaks[child.pid] > CAP_BYTES:
                            child.kill()
            if not is_stopped and should_stop():
                psutil.Process(list(peaks)[-1]).kill()
                is_stopped = True
            time.sleep(0.5)
    if max(peaks.values()) > CAP_BYTES or (job.returncode and not is_stopped):
        sys.exit(f"The job failed, with peaks of {list(peaks.values())} bytes.")
    return dict(list(peaks.items())[-WORKERS:])  # the first ones only looked at the cluster


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    ids = {f"c{index}": rng.integers(1 << 30, size=ROWS, dtype=np.int32) for index in range(FIELDS)}
    pyarrow.parquet.write_table(pa.table(ids | {"y": rng.random(ROWS) < 0.3}), folder / "log.parquet", ROWS // 8)
    features = "".join(f'{name} = {{ kind = "hashed", buckets = {BUCKETS} }}\n' for name in ids)
    (folder / "job.toml").write_text(CONFIG + features)
    for name in ("site", "s3"):
        (folder / name).mkdir()
    (folder / "site" / "sitecustomize.py").write_text(OWN_CACHE)
    tensorspan = [sys.executable, "-m", "tensorspan.jobs"]

    with seaweedfs(folder / "s3") as server, CountingRelay(server.port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        prepare = ["prepare", "log.parquet", "--config=job.toml", f"--out={server.uri('data')}"]
        subprocess.run(tensorspan + prepare, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        def sizes(prefix: str) -> dict[str, int]:
            selector = pyarrow.fs.FileSelector(f"bucket/{prefix}", allow_not_found=True, recursive=True)
            return {file.path: file.size for file in server.filesystem().get_file_info(selector) if file.is_file}

        def has_checkpoint() -> bool:
            return any(path.endswith(".json") for path in sizes("run/checkpoints"))

        train = ["train", server.uri("data", relay.port), f"--out={server.uri('run', relay.port)}"]
        train += ["--resume", f"--workers={WORKERS}"]
        rows = []
        for name, should_stop in [("to the first checkpoint", has_checkpoint), ("resumed, to the end", lambda: False)]:
            needed = sum(sizes("data").values()) + sum(sizes("run/checkpoints").values())
            peaks = watched(tensorspan + train, folder, should_stop)
            most = max(relay.by_process[process] for process in peaks)
            state = sum(sizes("run/checkpoints").values())
            megabytes = [size / 1e6 for size in (state, CAP_BYTES, max(peaks.values()), needed / WORKERS, most)]
            rows.append([name, *megabytes, most / (needed / WORKERS)])
        relay.shutdown()
    table(["MB", "state", "cap", "highest peak", "a worker's share", "most downloaded", "downloaded / share"], rows)


if __name__ == "__main__":
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
