"""How much memory a rank's machine has to spare."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit and of the usage, and the usage's fields that cannot be reclaimed.
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)


def available_host_memory() -> int:
    """The bytes that can still be allocated, within a container's limit if there is one."""
    available = psutil.virtual_memory().available
    for limit_file, usage_file, fields in _CONTAINER_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or its limit is "max"
            limit = int((_CGROUP / limit_file).read_text())
            usage = dict(line.split() for line in (_CGROUP / usage_file).read_text().splitlines())
            available = min(available, limit - sum(int(usage.get(field, 0)) for field in fields))
    return available
