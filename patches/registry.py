import torch

from patches.cpu import CpuDevice
from patches.cuda import CudaDevice
from patches.device import Device, DeviceError

_DEVICES: dict[str, type[Device]] = {"cuda": CudaDevice, "cpu": CpuDevice}


def get_device(name: str = "auto") -> Device:
    """The device of that name, or the best one that this machine has."""
    if name == "auto":
        # Falling back to the CPU beside an accelerator that we cannot drive would be a silent surprise.
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
    if name not in _DEVICES:
        raise DeviceError(
            f"the device {name!r} is not supported yet; set cluster.device to one of {', '.join(_DEVICES)}"
        )
    return _DEVICES[name]()
