"""Megatron's tensor parallel linear layers, multiplying with the device's fastest back end."""

from collections.abc import Callable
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


class DeviceLayer:
    config: GPTConfig
    weight: Tensor
    bias: Tensor | None
    skip_bias_add: bool
    # While the weight does not change, a faster form of the product.
    packed: Callable[[Tensor], Tensor] | None = None

    def _product(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_grad_enabled():
            output = _DeviceLinear.apply(inputs, self.weight, self.config.device)
        elif self.packed:
            output = self.packed(inputs)
        else:
            output = self.config.device.linear(inputs, self.weight.to(inputs.dtype))
        return output if bias is None else output + bias

    def forward(self, input_: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if torch.is_grad_enabled() or self.config.tensor_model_parallel_size > 1:
            return super().forward(input_, *args, **kwargs)  # type: ignore[misc]
        # With nothing to communicate, Megatron's checks would take as long as a decoding pass's product.
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return self._product(input_, added), returned

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        config = self.config
        # In fp32 ours also saves a gradient's temporary, which Megatron does only with Apex.
        is_simple = config.tensor_model_parallel_size == 1 and input.dtype == torch.float32 and not config.overlaps_sums
        if not (config.device.has_own_linear or self.packed or is_simple):
            return super()._forward_impl(input, weight, bias=bias, **options)  # type: ignore[misc]
        if options["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=options["tp_group"])
        elif options["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=options["tp_group"])
        return self._product(input, bias)


class ColumnLinear(DeviceLayer, tensor_parallel.ColumnParallelLinear):
    pass


class RowLinear(DeviceLayer, tensor_parallel.RowParallelLinear):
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
