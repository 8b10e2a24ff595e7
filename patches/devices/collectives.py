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
    signature = inspect.signature(reduction)
    # The parameter that holds this rank's contribution: the second, where the output is another tensor.
    place = 1 if "scatter" in reduction.__name__ else 0
    name = list(signature.parameters)[place]

    def reduce(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        parts = given[name] if isinstance(given[name], list) else [given[name]]
        if "float64" in device.lacks and parts[0].dtype == torch.float64 and parts[0].device.type != "cpu":
            raise DeviceError(f"{device.backend} cannot reduce float64, and float32 in its place would lose digits")
        if "average" in device.lacks and given.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.AVG:
            if not parts[0].is_floating_point():
                raise DeviceError(f"{device.backend} cannot average, and {parts[0].dtype} cannot be divided exactly")
            # Dividing first leaves nothing to do after an asynchronous sum.
            size = dist.get_world_size(given.get("group"))
            shares = [part / size if place else part.div_(size) for part in parts]
            given.update({"op": dist.ReduceOp.SUM, name: shares if isinstance(given[name], list) else shares[0]})
        return reduction(**given)

    return reduce


def _all_gather(
    backend: str, tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """Expert tensor parallelism gathers uneven sizes."""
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
    """By their names in `torch.distributed`."""
    found: dict[str, Callable[..., Any]] = {}
    if device.lacks & {"average", "float64"}:
        found = {name: portable_reduction(getattr(dist, name), device) for name in _REDUCTIONS if hasattr(dist, name)}
    if "uneven_all_gather" in device.lacks:
        found["all_gather"] = partial(_all_gather, device.backend)
    return found
