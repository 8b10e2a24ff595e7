"""`torch` as Megatron's modules see it on a device other than CUDA: what they ask of CUDA, the device answers.

Only Megatron's own `torch` names are rebound to it, so other libraries keep the real one.
"""

from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from patches.devices.collectives import stand_ins
from patches.devices.device import Device

_FACTORIES = (
    "arange",
    "as_tensor",
    "empty",
    "empty_like",
    "full",
    "ones",
    "rand",
    "randn",
    "tensor",
    "zeros",
    "zeros_like",
)
# Names that only annotate or decorate, and touch no device.
_INERT = ("amp", "CUDAGraph", "MemPool", "OutOfMemoryError", "FloatTensor", "HalfTensor", "BFloat16Tensor")
_NO_NVTX = SimpleNamespace(
    range=lambda *args, **kwargs: nullcontext(), range_push=lambda *args: None, range_pop=lambda: None
)


def _overlay(module: ModuleType, **overrides: Any) -> ModuleType:
    """A copy of `module` in which the names in `overrides` are replaced."""
    view = ModuleType(module.__name__)
    vars(view).update(vars(module), __getattr__=lambda name: getattr(module, name), **overrides)
    return view


def _cuda_view(device: Device) -> ModuleType:
    def counterpart(name: str) -> Any:
        if name in _INERT:
            return getattr(torch.cuda, name)
        if not hasattr(device.api, name):
            raise AttributeError(f"Megatron asked for torch.cuda.{name}, which has no counterpart on {device.name}")
        return getattr(device.api, name)

    view = ModuleType("torch.cuda")
    # A whole device, since torch would take a bare index to mean CUDA.
    vars(view).update(__getattr__=counterpart, current_device=lambda: device.torch_device, nvtx=_NO_NVTX)
    return view


def _means_cuda(device: Any) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _creating_on(own: Device, factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if _means_cuda(kwargs.get("device")):
            kwargs["device"] = own.torch_device
        if own.name == "cpu":
            kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _device_type(own: Device) -> type:
    """A stand-in for the class `torch.device`, which gives the device `own` where CUDA is asked for."""

    class LikeTorchDevice(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
            return own.torch_device if args and _means_cuda(args[0]) else torch.device(*args, **kwargs)

        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, torch.device)

    return LikeTorchDevice("device", (), {})


def torch_view(device: Device) -> ModuleType:
    """A stand-in for the module `torch`, whose `cuda`, tensor factories and collectives work on `device`."""
    factories = {name: _creating_on(device, getattr(torch, name)) for name in _FACTORIES}
    return _overlay(
        torch,
        cuda=_cuda_view(device),
        device=_device_type(device),
        distributed=_overlay(dist, **stand_ins(device)),
        **factories,
    )
