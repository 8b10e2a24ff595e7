"""Megatron's tensor parallel linear layers, multiplying with the device's fastest back end."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from mindrl.models.config import GPTConfig
from patches import Device


class _DeviceLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, device: Device) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.device, ctx.main_grad = device, getattr(weight, "main_grad", None)
        return device.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight = ctx.saved_tensors
        if weight.requires_grad:
            # Straight into Megatron's gradient buffer.
            ctx.device.add_product(ctx.main_grad, output_grad.flatten(0, -2).T, inputs.flatten(0, -2))
        return ctx.device.linear(output_grad, weight.T), None, None


class _OnDevice:
    config: GPTConfig

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        device = self.config.device
        if not device.has_own_linear:
            return super()._forward_impl(input, weight, bias=bias, **options)  # type: ignore[misc]
        if options["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=options["tp_group"])
        elif options["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=options["tp_group"])
        output = _DeviceLinear.apply(input, weight, device) if torch.is_grad_enabled() else device.linear(input, weight)
        return output if bias is None else output + bias


class ColumnLinear(_OnDevice, tensor_parallel.ColumnParallelLinear):
    pass


class RowLinear(_OnDevice, tensor_parallel.RowParallelLinear):
    pass


def current_weight(module: torch.nn.Module, name: str = "weight") -> Tensor:
    """With its adapter merged in, if it has one."""
    merged = vars(module).get("adapted", {}).get(name)
    return merged() if merged else getattr(module, name)


def empty_parameter(config: GPTConfig, *shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=config.device.torch_device))


class ReplicatedLinear(torch.nn.Module):
    """Whole on every TP rank. With `on_split_tokens`, each rank sees only its share of the tokens."""

    def __init__(self, config: GPTConfig, inputs: int, outputs: int, on_split_tokens: bool) -> None:
        super().__init__()
        self.weight = empty_parameter(config, outputs, inputs)
        self.weight.sequence_parallel = on_split_tokens  # type: ignore[attr-defined]
        # Megatron's linear layers store an empty entry of this name.
        self._register_load_state_dict_pre_hook(lambda state, prefix, *_: state.pop(f"{prefix}_extra_state", None))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.nn.functional.linear(inputs, self.weight.to(inputs.dtype))
