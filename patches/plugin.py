"""`use_device`, the one call that readies a process to run Megatron-Core on a device."""

import os

from patches.devices.device import Device
from patches.devices.registry import get_device
from patches.errors import DeviceError
from patches.mcore.applying import apply_patches
from patches.operators.kernel import Switches


def use_device(name: str = "auto", *, deterministic: bool = False, **switches: bool) -> Device:
    """Make Megatron-Core run on a device, with its kernels. Call it before building a process group or a model.

    The process takes the device of its `LOCAL_RANK`. `switches` are the `use_*` keys of a recipe's `kernels`.
    """
    device = get_device(name, Switches(**switches), deterministic)
    if not device.count():
        raise DeviceError(f"no {device.name} device is visible")
    device.select(int(os.environ.get("LOCAL_RANK", "0")))
    apply_patches(device)
    return device
