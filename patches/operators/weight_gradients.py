"""Weight gradients that go straight into Megatron's fp32 gradient buffer, `main_grad`."""

import torch
from torch import Tensor

from patches.devices.device import Device


def accumulates_in_place(weight: Tensor) -> bool:
    """Whether Megatron's `DistributedDataParallel` holds the weight's gradient, and lets a layer add to it."""
    has_buffer = hasattr(weight, "grad_added_to_main_grad") and weight.main_grad.dtype == torch.float32  # type: ignore[attr-defined]
    # Megatron sets this on a tied weight, and then always adds what autograd delivers.
    return has_buffer and not getattr(weight, "zero_out_wgrad", False)


def added_to_main_grad(weight: Tensor, overlap_grad_reduce: bool) -> Tensor | None:
    """What a backward pass gives autograd for a weight whose gradient it has added to `main_grad` itself."""
    if not overlap_grad_reduce:
        return None
    # Megatron's hook starts a bucket's reduction, and insists on a tensor. With this flag it does not read it.
    weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return torch.empty_like(weight)


def linear_weight_gradient(
    device: Device, weight: Tensor, output_grad: Tensor, inputs: Tensor, overlap_grad_reduce: bool
) -> Tensor | None:
    """The weight's gradient of `inputs @ weight.T`, from `output_grad` [tokens, out] and `inputs` [tokens, in].

    Where it can, this adds it to `main_grad` inside the GEMM. Returns what the backward pass is to give autograd.
    """
    if not accumulates_in_place(weight):
        return output_grad.T @ inputs
    device.add_product(weight.main_grad, output_grad.T, inputs)  # type: ignore[attr-defined]
    return added_to_main_grad(weight, overlap_grad_reduce)
