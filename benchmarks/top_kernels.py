"""Where a device's time goes."""

import csv
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from patches import Device

# (name, calls, seconds)
Kernels = list[tuple[str, int, float]]


def _ranked(calls: Iterable[tuple[str, float]]) -> Kernels:
    counts, totals = Counter[str](), dict[str, float]()
    for name, seconds in calls:
        counts[name] += 1
        totals[name] = totals.get(name, 0.0) + seconds
    return sorted(((name, counts[name], total) for name, total in totals.items()), key=lambda one: -one[2])


@contextmanager
def _by_torch_npu(device: Device, found: Kernels) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        with device.profile(Path(folder)):
            yield
        with open(next(Path(folder).rglob("kernel_details.csv")), newline="") as file:
            found += _ranked((row["Name"], float(row["Duration(us)"]) / 1e6) for row in csv.DictReader(file))


@contextmanager
def _by_torch(device: Device, found: Kernels) -> Iterator[None]:
    kind = getattr(torch.profiler.ProfilerActivity, device.name.upper())
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(activities=[kind], experimental_config=every_thread) as profile:
        yield
        device.api.synchronize()
    if device.traits.is_host:
        found += _ranked((event.name, event.self_cpu_time_total / 1e6) for event in profile.events() or ())
    else:  # as they were recorded: making a tree of a step's 200,000 would take a minute
        events = profile.profiler.kineto_results.events()
        on_device = (event for event in events if event.device_type() != torch.autograd.DeviceType.CPU)
        found += _ranked((event.name(), event.duration_ns() / 1e9) for event in on_device)


@contextmanager
def kernel_times(device: Device) -> Iterator[Kernels]:
    """The list is filled as the block ends, with the longest total first."""
    found: Kernels = []
    with (_by_torch if device.profiler is torch.profiler else _by_torch_npu)(device, found):
        yield found
