"""New weights into vLLM's model, through its own reload."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from mindrl.errors import RunError


@contextmanager
def _without_lora_wrappers(model: torch.nn.Module) -> Iterator[None]:
    """Take vLLM's LoRA wrappers out for the block. They hide the layers from the names by which weights load."""
    wrapped = []
    for module in model.modules():
        for name, child in module._modules.items():
            if hasattr(child, "base_layer"):
                wrapped.append((module, name, child))
    for module, name, wrapper in wrapped:
        module._modules[name] = wrapper.base_layer  # type: ignore[union-attr, assignment]
    try:
        yield
    finally:
        for module, name, wrapper in wrapped:
            module._modules[name] = wrapper


def _first_elements(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter.data[(0,) * parameter.ndim]
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.numel()
    }


@contextmanager
def _requiring_every_parameter(model: torch.nn.Module) -> Iterator[None]:
    """After sleep, a parameter that gets no tensor holds garbage. It is found by a NaN that nothing overwrites.

    vLLM's own warning goes by names, and also lists experts and MLA's derived weights that it did write.
    """
    for element in _first_elements(model).values():
        element.fill_(torch.nan)
    yield
    elements = _first_elements(model)
    is_unwritten = torch.stack([element.isnan() for element in elements.values()]).tolist()
    if missing := list(compress(elements, is_unwritten)):
        raise RunError(
            f"the weight sync left {len(missing)} of vLLM's parameters unwritten, such as {', '.join(missing[:3])}: "
            "vLLM builds another model from this config than the trainer does"
        )


def reload_weights(runner: Any, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Load (Hugging Face name, whole tensor) pairs into the model of vLLM's model runner.

    It is a `RunError` if they leave a parameter of an unquantized model unwritten.
    """
    model = runner.get_model()
    # A quantized model has scales that no checkpoint holds.
    checking = nullcontext() if runner.model_config.quantization else _requiring_every_parameter(model)
    with _without_lora_wrappers(model), checking:
        runner.reload_weights(weights_iterator=tensors)
