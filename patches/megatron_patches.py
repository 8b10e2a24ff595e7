"""Every monkey-patch. Anything that a ModuleSpec or a callback can do is done that way instead."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from patches.device import Device
from patches.host_torch import host_torch
from patches.megatron_import import import_megatron
from patches.patch import Patch

_CPU = ("cpu",)
_ALL = ("cpu", "cuda")


def _called_from(package: str) -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


def _stay_on_host(original: Callable[..., Any]) -> Callable[..., Any]:
    def cuda(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor if _called_from("megatron.") else original(tensor, *args, **kwargs)

    return cuda


def _cuda_type_names(original: Callable[..., Any]) -> Callable[..., Any]:
    def type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        renamed = isinstance(result, str) and _called_from("megatron.core.optimizer")
        return result.replace("torch.", "torch.cuda.") if renamed else result

    return type


def _host_tensor_to_numpy(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _reduce_contiguous(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda input_, group: original(input_.contiguous(), group)


def _l2_norm(chunk_size: int, noop_flag: Any, tensor_lists: list[list[torch.Tensor]], *_: Any) -> tuple[Any, None]:
    def squares(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.reshape(-1)
        cut = len(rows) // 4096 * 4096
        norms = [torch.linalg.vector_norm(rows[:cut].view(-1, 4096), dim=1), torch.linalg.vector_norm(rows[cut:])[None]]
        return torch.cat(norms).double().square().sum()

    return torch.stack([squares(tensor) for tensor in tensor_lists[0]]).sum().sqrt().float().reshape(1), None


def _scale_in_place(chunk_size: int, noop_flag: Any, tensor_lists: list[list[torch.Tensor]], scale: float) -> None:
    for source, target in zip(*tensor_lists, strict=True):
        torch.mul(source, scale, out=target)


PATCHES = (
    Patch(
        "megatron.core.*:torch",
        lambda original: host_torch(),
        "Megatron names CUDA for its device, streams, RNG and scalar tensors, and gloo gathers only equal sizes",
        _CPU,
    ),
    Patch("torch:Tensor.cuda", _stay_on_host, "a tied embedding is moved to CUDA under pipeline parallelism", _CPU),
    Patch("torch:Tensor.type", _cuda_type_names, "the optimizers compare type names with torch.cuda.*", _CPU),
    Patch(
        "megatron.core.tensor_parallel.random:_get_cuda_rng_state",
        lambda original: lambda *args, **kwargs: torch.get_rng_state(),
        "recompute and sequence parallelism save the device's RNG state",
        _CPU,
        ("device", "clone", "graph_safe"),
    ),
    Patch(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda original: lambda state, *args, **kwargs: torch.set_rng_state(state),
        "recompute and sequence parallelism restore the device's RNG state",
        _CPU,
        ("new_state", "device", "graph_safe"),
    ),
    Patch(
        "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
        lambda original: _host_tensor_to_numpy,
        "split sizes become numbers only if they start on CUDA",
        _CPU,
        ("tensor", "as_numpy", "record_stream"),
    ),
    Patch(
        "megatron.core.optimizer.clip_grads:l2_norm_impl",
        lambda original: _l2_norm,
        "torch's CPU norm adds a whole tensor up in one fp32 sum, so the gradient norm would move with the layout",
        _CPU,
    ),
    Patch(
        "megatron.core.optimizer.clip_grads:multi_tensor_scale_impl",
        lambda original: _scale_in_place,
        "the fallback copies every gradient in order to clip it",
        _CPU,
    ),
    Patch(
        "megatron.core.transformer.moe.moe_utils:te_general_gemm",
        lambda original: original,
        "the router reads this name, which is undefined without Transformer Engine",
        _ALL,
        may_be_absent=True,
    ),
    Patch(
        "megatron.core.tensor_parallel.mappings:_reduce",
        _reduce_contiguous,
        "a tensor that is not contiguous is reduced as a copy, and returned unreduced",
        _ALL,
        ("input_", "group"),
    ),
)


def apply_patches(device: Device) -> None:
    import_megatron()
    for patch in PATCHES:
        if device.name in patch.devices:
            patch.apply()


def undo_patches() -> None:
    for patch in reversed(PATCHES):
        patch.undo()
