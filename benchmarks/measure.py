"""Time and memory of a command."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import psutil

from mindrl.host import kill_process

GIB = 2**30


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def resident(process: psutil.Process) -> int:
    return process.memory_info().rss


def anonymous(process: psutil.Process) -> int:
    """Leaves out mapped files, which the kernel takes back when it needs to. Linux only."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(
    command: Sequence[object],
    memory: Callable[[psutil.Process], int] = resident,
    is_enough: Callable[[float], bool] = lambda seconds: False,
) -> Measurement:
    """The peak is of the sum over the command and its children, sampled every 50 ms. `is_enough` ends it early."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT)
        family = [process]
        for tick in count():
            if process.poll() is not None or is_enough(time.perf_counter() - start):
                break
            with suppress(psutil.Error):
                # Finding the children reads every process, which would take time from the command.
                family = family if tick % 20 else [process, *process.children(recursive=True)]
                peak = max(peak, sum(memory(one) for one in family if one.is_running()))
            time.sleep(0.05)
        seconds, code = time.perf_counter() - start, process.poll()
        if code is None:
            for one in (*process.children(recursive=True), process):
                kill_process(one)
            process.wait()
        output.seek(0)
        if code:
            raise SystemExit(f"{command} failed:\n{output.read()}")
        return Measurement(seconds, peak, output.read())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
