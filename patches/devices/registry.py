"""Finds a device by its name, among the built-in ones and the plug-ins of the entry point `mindrl.devices`."""

from collections.abc import Collection
from importlib.metadata import entry_points

import torch

from patches.devices.cpu import CpuDevice
from patches.devices.cuda import CudaDevice
from patches.devices.device import Device
from patches.devices.npu import NpuDevice
from patches.devices.xpu import XpuDevice
from patches.errors import DeviceError
from patches.operators.kernel import Switches

_BUILT_IN: dict[str, type[Device]] = {"cpu": CpuDevice, "cuda": CudaDevice, "npu": NpuDevice, "xpu": XpuDevice}
_ENTRY_POINTS = "mindrl.devices"


def device_names() -> list[str]:
    """The names of the built-in devices, and then of the installed plug-ins, each once."""
    plugins = [entry.name for entry in entry_points(group=_ENTRY_POINTS)]
    return list(dict.fromkeys([*_BUILT_IN, *plugins]))


def _device_class(name: str) -> type[Device]:
    """The class of the named device. A plug-in may replace a built-in device."""
    for entry in entry_points(group=_ENTRY_POINTS, name=name):
        try:
            found = entry.load()
        except Exception as error:
            raise DeviceError(f"the plug-in {entry.value} for the device {name} does not load: {error}") from error
        if not (isinstance(found, type) and issubclass(found, Device)):
            raise DeviceError(f"the plug-in {entry.value} for the device {name} is not a subclass of patches.Device")
        return found
    if name not in _BUILT_IN:
        raise DeviceError(f"unknown device {name!r}; choose from {', '.join(device_names())}")
    return _BUILT_IN[name]


def _local_name() -> str:
    # Falling back to the CPU beside an accelerator that we cannot drive would be a silent surprise.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type != "mps" else "cpu"


def name_in_cluster(resources: Collection[str]) -> str:
    """The name of the device that a Ray cluster with these resources has. This machine's own settles a tie."""
    for name in (_local_name(), *device_names()):
        if _device_class(name).ray_resource in resources:
            return name
    return "cpu"


def get_device(name: str = "auto", switches: Switches | None = None, deterministic: bool = False) -> Device:
    """The device of that name, or for `auto` the best one that this machine has. Nothing is patched."""
    return _device_class(_local_name() if name == "auto" else name)(switches, deterministic)
