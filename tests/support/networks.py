"""Two hosts on one machine: network namespaces that a veth pair joins, with no route to anything else."""

import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

LINK = "veth0"


class Host(NamedTuple):
    namespace: str
    address: str
    resolver: Path

    @property
    def prefix(self):
        """What a command begins with in order to run on this host."""
        # torch's TCP store looks its peers' names up. The mount is seen by this command alone.
        own_resolver = "sh", "-c", 'mount --bind "$0" /etc/resolv.conf && exec "$@"', self.resolver
        return "ip", "netns", "exec", self.namespace, *own_resolver

    def ip(self, *arguments):
        subprocess.run(["ip", "-netns", self.namespace, *arguments], check=True)

    def bytes_received(self):
        command = [*self.prefix, "cat", f"/sys/class/net/{LINK}/statistics/rx_bytes"]
        return int(subprocess.check_output(command))


@contextmanager
def two_hosts(folder):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    (resolver := folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    # The addresses are of the range that is kept for tests of networks.
    hosts = [Host(f"mindrl-{uuid.uuid4().hex[:8]}", f"198.18.0.{number}", resolver) for number in (1, 2)]
    with ExitStack() as stack:
        for host in hosts:
            made = subprocess.run(["ip", "netns", "add", host.namespace], capture_output=True, text=True)
            if made.returncode:
                pytest.skip(f"cannot make a network namespace: {made.stderr.strip()}")
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
        hosts[0].ip("link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", hosts[1].namespace)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", LINK)
            host.ip("link", "set", LINK, "up")
            host.ip("link", "set", "lo", "up")
        yield hosts
