"""Machines for the tests: network namespaces that a bridge joins, each with its own addresses and local disk."""

import contextlib
import shlex
import shutil
import subprocess
import uuid
from typing import NamedTuple

import pytest

IPV6_NETWORK = "fd77::/64"


class Host(NamedTuple):
    namespace: str
    address: str
    ipv6: str
    own_disk: object  # a folder, which the host sees at `disk`
    disk: object  # the same path on all hosts

    def command(self, *arguments):
        mount = shlex.join(["mount", "--bind", str(self.own_disk), str(self.disk)])
        return ["ip", "netns", "exec", self.namespace, "sh", "-c", f'{mount} && exec "$@"', "-", *map(str, arguments)]


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextlib.contextmanager
def hosts(folder, count):
    """No link leads from them to this machine's own network."""
    names = [f"tensorspan-{uuid.uuid4().hex[:8]}-{index}" for index in range(count)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces, or has no iproute2")
    try:
        ip(f"-n {names[0]} link add eth0 type bridge")
        for index, name in enumerate(names[1:]):
            ip(f"netns add {name}")
            ip(f"-n {names[0]} link add port{index} type veth peer name eth0 netns {name}")
            ip(f"-n {names[0]} link set port{index} master eth0 up")
        found = []
        (folder / "disk").mkdir()
        for number, name in enumerate(names, 1):
            host = Host(name, f"10.77.0.{number}", f"fd77::{number}", folder / f"disk-{number}", folder / "disk")
            host.own_disk.mkdir()
            ip(f"-n {name} address add {host.address}/24 dev eth0")
            ip(f"-n {name} address add {host.ipv6}/64 dev eth0 nodad")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
            found.append(host)
        yield found
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
