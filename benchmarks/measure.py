"""Time and memory of a command."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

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


def measure(command: Sequence[object], memory: Callable[[psutil.Process], int] = resident) -> Measurement:
    """The peak is of the sum over the command and its children, sampled every 50 ms."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(map(memory, [process, *process.children(recursive=True)])))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        output.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{output.read()}")
        return Measurement(seconds, peak, output.read())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
