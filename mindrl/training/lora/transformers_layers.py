"""Adapters on the layers of a transformers model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from checkpoint_convert.any_model import Stored
from checkpoint_convert.regions import full
from mindrl.training.fsdp.network import TransformersNetwork
from mindrl.training.lora.adapters import Adapters


def _adapt_linear(adapters: Adapters, module: Any, name: str) -> None:
    def add(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if not adapters.enabled:
            return None
        down, up = (factor.to(inputs[0].dtype) for factor in adapters.factors(name))
        return output + F.linear(F.linear(inputs[0], down), up)

    module.register_forward_hook(add)


def _adapt_experts(adapters: Adapters, module: Any, attribute: str, parts: list[Stored]) -> None:
    """The module multiplies with its stacked tensor in ways of its own, so it is handed a merged one."""
    forward: Callable[..., Tensor] = module.forward

    def adapted(*args: Any, **kwargs: Any) -> Tensor:
        if not adapters.enabled:
            return forward(*args, **kwargs)
        weight = module._parameters[attribute]
        changes = [
            adapters.change(one.name, full(one.shape))
            if one.name in adapters
            else weight.new_zeros(one.shape, dtype=torch.float32)
            for one in parts
        ]
        module._parameters[attribute] = (weight + torch.cat(changes).view_as(weight)).to(weight.dtype)
        try:
            return forward(*args, **kwargs)
        finally:
            module._parameters[attribute] = weight

    module.forward = adapted


def adapt(network: TransformersNetwork, adapters: Adapters) -> None:
    """Attach the adapters to the network's linear layers and stacked experts."""
    for name, parts in network.stored.items():
        path, _, attribute = name.rpartition(".")
        if any(one.name in adapters for one in parts):
            module = network.module.get_submodule(path)
            if parts[0].expert is None:
                _adapt_linear(adapters, module, parts[0].name)
            else:
                _adapt_experts(adapters, module, attribute, parts)
