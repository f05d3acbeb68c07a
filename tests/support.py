"""Helpers that several test files use."""

import os
import socket
import time


def child_environment(**changes):
    """This environment, less what the suite set for its own JAX."""
    return {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"} | changes


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
