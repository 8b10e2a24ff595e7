"""Stand-ins for the collectives that a device's backend lacks."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from patches.devices.device import Device
from patches.errors import DeviceError

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single")


def portable_reduction(reduction: Callable[..., Any], device: Device) -> Callable[..., Any]:
    """Wrap a reducing collective of `torch.distributed`, such as `all_reduce`, for what the device's backend lacks.

    An average becomes a division and a sum. Reducing float64 raises `DeviceError`.
    """
    signature = inspect.signature(reduction)
    # The parameter that holds this rank's contribution: the second, where the output is another tensor.
    has_own_output = "scatter" in reduction.__name__
    name = list(signature.parameters)[1 if has_own_output else 0]

    def reduce(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_list = isinstance(given[name], list)
        parts = given[name] if is_list else [given[name]]
        if "float64" in device.lacks and parts[0].dtype == torch.float64 and parts[0].device.type != "cpu":
            raise DeviceError(f"{device.backend} cannot reduce float64, and float32 in its place would lose digits")
        if "average" in device.lacks and given.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.AVG:
            if not parts[0].is_floating_point():
                raise DeviceError(f"{device.backend} cannot average, and {parts[0].dtype} cannot be divided exactly")
            # Dividing first leaves nothing to do after an asynchronous sum.
            size = dist.get_world_size(given.get("group"))
            shares = [part / size if has_own_output else part.div_(size) for part in parts]
            given["op"] = dist.ReduceOp.SUM
            given[name] = shares if is_list else shares[0]
        return reduction(**given)

    return reduce


def _all_gather(
    backend: str, tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """`dist.all_gather`, by broadcasts where the sizes are uneven, as they are in expert tensor parallelism."""
    if all(output.shape == tensor.shape for output in tensor_list):
        return dist.all_gather(tensor_list, tensor, group=group, async_op=async_op)
    if async_op:
        raise DeviceError(f"{backend} cannot gather uneven sizes, and the broadcasts that stand in are synchronous")
    tensor_list[dist.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(tensor_list):
        if output.numel():
            dist.broadcast(output, group=group, group_src=rank)
    return None


def stand_ins(device: Device) -> dict[str, Callable[..., Any]]:
    """The collectives that must be replaced on this device, by their names in `torch.distributed`."""
    found: dict[str, Callable[..., Any]] = {}
    if device.lacks & {"average", "float64"}:
        found = {name: portable_reduction(getattr(dist, name), device) for name in _REDUCTIONS if hasattr(dist, name)}
    if "uneven_all_gather" in device.lacks:
        found["all_gather"] = partial(_all_gather, device.backend)
    return found
