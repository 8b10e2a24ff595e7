"""`torch` as Megatron's modules see it on a CPU: what they ask of CUDA, the host answers.

Only Megatron's own `torch` names are rebound to it, so other libraries keep the real one.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist


class _Stream:
    """Stands for streams and events: host work is done when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record_event(self) -> "_Stream":
        return self

    def wait_stream(self, other: "_Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass


def _overlay(module: ModuleType, **overrides: Any) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(vars(module), __getattr__=lambda name: getattr(module, name), **overrides)
    return view


def _on_host(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

    return create


def _all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, **kwargs: Any) -> Any:
    """gloo refuses uneven sizes, which expert tensor parallelism gathers."""
    if all(output.shape == tensor.shape for output in outputs):
        return dist.all_gather(outputs, tensor, group=group, **kwargs)
    outputs[dist.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)
    return None


@cache
def host_torch() -> ModuleType:
    stream = _Stream()
    cuda = _overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        manual_seed=torch.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        Stream=_Stream,
        current_stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
    )
    factories = {name: _on_host(getattr(torch, name)) for name in ("zeros", "ones", "empty", "tensor")}
    return _overlay(torch, cuda=cuda, distributed=_overlay(dist, all_gather=_all_gather), **factories)
