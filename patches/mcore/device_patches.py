"""The patches that let Megatron-Core run on a device, and that mend its faults."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patches.devices.collectives import portable_reduction
from patches.devices.device import Device
from patches.mcore.patch import Devices, Patch
from patches.mcore.torch_view import torch_view

Function = Callable[..., Any]
_NOT_CUDA = Devices("every device but cuda", lambda device: device.name != "cuda")
_NORM_BLOCK = 4096


def _called_from(package: str) -> bool:
    """Whether the function that asks was itself called from a module of `package`."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


def _to_device(original: Function, device: Device) -> Function:
    def cuda(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.to(device.torch_device) if _called_from("megatron.") else original(self, *args, **kwargs)

    return cuda


def _cuda_type_names(original: Function, device: Device) -> Function:
    def type(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        renamed = isinstance(result, str) and _called_from("megatron.core.optimizer")
        return f"torch.cuda.{result.rpartition('.')[2]}" if renamed else result

    return type


def _tensors_of(dtype: torch.dtype) -> Callable[[Any, Device], tuple[type]]:
    """A replacement for a tuple of tensor types, which `isinstance` matches with that dtype on any device."""

    class ByType(type):
        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, Tensor) and item.dtype == dtype

    return lambda original, device: (ByType("Tensors", (), {}),)


def _own_backend(original: Function, device: Device) -> Function:
    signature = inspect.signature(original)

    def create(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("backend"):
            given["backend"] = device.backend_for(given["backend"])
        return original(**given)

    return create


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    if not torch.is_tensor(tensor):
        return tensor
    return tensor.cpu().numpy() if as_numpy else tensor.cpu()


def _norm_in_blocks(tensors: list[Tensor]) -> Tensor:
    """The L2 norm of all the tensors, accumulated in float64 over blocks. One long fp32 sum comes out low."""

    def squares(tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1)
        cut = len(flat) // _NORM_BLOCK * _NORM_BLOCK
        of_blocks = torch.linalg.vector_norm(flat[:cut].view(-1, _NORM_BLOCK), dim=1)
        of_rest = torch.linalg.vector_norm(flat[cut:])[None]
        return torch.cat([of_blocks, of_rest]).double().square().sum()

    return torch.stack([squares(tensor) for tensor in tensors]).sum().sqrt()


def _l2_norm(original: Function, device: Device) -> Function:
    def norm(chunk_size: int, noop_flag: Any, tensor_lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
        if device.name == "cpu":
            return _norm_in_blocks(tensor_lists[0]).float().reshape(1), None
        norms = torch._foreach_norm(tensor_lists[0])
        return torch.linalg.vector_norm(torch.stack([one.float() for one in norms])).reshape(1), None

    return norm


def _scale(chunk_size: int, noop_flag: Any, tensor_lists: list[list[Tensor]], scale: float) -> None:
    for source, target in zip(*tensor_lists, strict=True):
        torch.mul(source, scale, out=target)


DEVICE_PATCHES = (
    *(
        Patch(f"torch.distributed:{name}", _own_backend, "`nccl` stands for the device's own backend", _NOT_CUDA)
        for name in ("init_process_group", "new_group")
    ),
    Patch(
        "megatron.*:torch",
        lambda original, device: torch_view(device),
        "Megatron names CUDA for its device, streams and RNG, and uses collectives that other backends lack",
        _NOT_CUDA,
    ),
    Patch(
        "megatron.core.*:dist_reduce_scatter_func",
        portable_reduction,
        "gradients may be averaged in a reduce-scatter",
        Devices("devices that cannot average", lambda device: "average" in device.lacks),
    ),
    Patch("torch:Tensor.cuda", _to_device, "a tied embedding is moved to CUDA under pipeline parallelism", _NOT_CUDA),
    Patch("torch.nn:Module.cuda", _to_device, "Megatron's own training loop moves the model to CUDA", _NOT_CUDA),
    Patch("torch:Tensor.type", _cuda_type_names, "the optimizers compare type names with torch.cuda.*", _NOT_CUDA),
    *(
        Patch(
            f"megatron.core.transformer.module:_{name}_TYPES",
            _tensors_of(dtype),
            "Float16Module converts only the tensors of CPU and CUDA",
            Devices("accelerators but cuda", lambda device: device.name not in ("cpu", "cuda")),
        )
        for name, dtype in (("FLOAT", torch.float32), ("HALF", torch.float16), ("BF16", torch.bfloat16))
    ),
    Patch(
        "megatron.core.tensor_parallel.random:_get_cuda_rng_state",
        lambda original, device: lambda *args, **kwargs: device.api.get_rng_state(),
        "recompute and sequence parallelism save the device's RNG state",
        _NOT_CUDA,
        "device clone graph_safe",
    ),
    Patch(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda original, device: lambda state, *args, **kwargs: device.api.set_rng_state(state),
        "recompute and sequence parallelism restore the device's RNG state",
        _NOT_CUDA,
        "new_state device graph_safe",
    ),
    Patch(
        "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
        lambda original, device: _to_host,
        "split sizes become numbers only if they start on CUDA",
        _NOT_CUDA,
        "tensor as_numpy record_stream",
    ),
    Patch(
        "megatron.core.optimizer.clip_grads:l2_norm_impl",
        _l2_norm,
        "the fallback waits for the device at each tensor; on CPU, its one fp32 sum would move with the layout",
    ),
    Patch(
        "megatron.core.optimizer.clip_grads:multi_tensor_scale_impl",
        lambda original, device: _scale,
        "the fallback copies every gradient in order to clip it",
    ),
    Patch(
        "megatron.core.transformer.moe.moe_utils:te_general_gemm",
        lambda original, device: original,
        "the router reads this name, which 0.16 leaves undefined without Transformer Engine",
        may_be_absent=True,
    ),
    Patch(
        "megatron.core.tensor_parallel.mappings:_reduce",
        lambda original, device: lambda input_, group: original(input_.contiguous(), group),
        "0.16 reduces a copy of a tensor that is not contiguous, and returns the tensor unreduced",
        parameters="input_ group",
    ),
)
