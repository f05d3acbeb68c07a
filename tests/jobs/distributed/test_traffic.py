"""When workers connect to each other, and how often they write to the driver."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

from support import free_port, run_python, wait_for

from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._distributed.relay import STATUS, Relay

WORKER = """
    import jax, numpy as np, psutil
    from tensorspan.jobs._distributed.distributed import connected
    from tensorspan.jobs._training.process_group import ProcessGroup
    from tensorspan.models._step.devices import Devices

    def peers():
        connections = [c for c in psutil.Process().net_connections() if c.status == "ESTABLISHED"]
        return sum({port} not in (c.laddr.port, c.raddr.port) for c in connections)

    with connected({rank}, 2, "127.0.0.1", "127.0.0.1:{port}", seconds=2000):
        at_start = peers()
        devices = Devices(jax.devices())
        total = devices.all_reduce(devices.shard_globally(np.float32([1, 2, 3, 4])))
        print(at_start > 0, peers() == at_start, ProcessGroup().each({rank}), total.item(), peers() == at_start)
"""


def test_workers_are_connected_before_their_first_exchange():
    """Gloo waits only 30 seconds for a connection, so none may be left to open once workers go their own ways."""
    port = free_port()

    def last_line(rank):
        done = run_python(WORKER.format(rank=rank, port=port), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
        return done.stdout.splitlines()[-1]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(last_line, range(2))) == ["True True [0, 1] 10.0 True"] * 2


def test_the_relay_leaves_a_second_between_writes_and_loses_no_line(tmp_path):
    """Google Cloud Storage allows no more to one name. A slow machine only widens the gaps."""
    status = tmp_path / STATUS
    written = []
    with Relay(folder_at(tmp_path), rank=0) as relay:
        for line in ("one", "two"):
            relay.say(line)
            wait_for(lambda line=line: status.exists() and f'"{line}"' in status.read_text(), line)
            written.append(status.stat().st_mtime)
        relay.say("three")
    written.append(status.stat().st_mtime)
    assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(written))
    assert [text for _, text in json.loads(status.read_text())["lines"]] == ["one", "two", "three"]
