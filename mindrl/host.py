"""This machine: its cores, its environment and its processes."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def kill_process(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()


@contextmanager
def ending_with_us(processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Kill the processes when the block ends, or when this process does, even by SIGKILL."""
    command = [sys.executable, __file__, *(str(p.pid) for p in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _kill_when_input_closes(process_ids: Iterable[str]) -> None:
    processes = []
    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(process_id)))  # which notices if the id is reused
    sys.stdin.read()
    for process in processes:
        kill_process(process)


if __name__ == "__main__":
    _kill_when_input_closes(sys.argv[1:])
