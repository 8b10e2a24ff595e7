"""New weights into vLLM's model, through its own reload."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mindrl.errors import RunError


@contextmanager
def _without_lora_wrappers(model: torch.nn.Module) -> Iterator[None]:
    """They hide the layers from the names by which weights are loaded."""
    wrapped = [
        (m, name, child) for m in model.modules() for name, child in m._modules.items() if hasattr(child, "base_layer")
    ]
    for module, name, wrapper in wrapped:
        module._modules[name] = wrapper.base_layer  # type: ignore[union-attr, assignment]
    try:
        yield
    finally:
        for module, name, wrapper in wrapped:
            module._modules[name] = wrapper


@contextmanager
def _requiring_every_parameter(model: Any) -> Iterator[None]:
    """vLLM only warns of a parameter that got nothing, though after sleep it holds garbage."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    load_weights, missing = model.load_weights, list[str]()

    def load_and_count(weights: Iterator[tuple[str, Tensor]]) -> set[str] | None:
        # Parameters that vLLM derives from others, such as MLA's W_UV, are off the model while it loads.
        expected = [name for name, _ in model.named_parameters() if name in parameters]
        loaded = load_weights(weights)
        if loaded is not None:
            # A tied parameter is loaded under one of its names.
            written = {id(parameters[name]) for name in loaded if name in parameters}
            missing.extend(name for name in expected if id(parameters[name]) not in written)
        return loaded

    model.load_weights = load_and_count
    try:
        yield
    finally:
        del model.load_weights
    if missing:
        raise RunError(
            f"the weight sync left {len(missing)} of vLLM's parameters unwritten, such as {', '.join(missing[:3])}: "
            "vLLM builds another model from this config than the trainer does"
        )


def reload_weights(runner: Any, tensors: Iterator[tuple[str, Tensor]]) -> None:
    model = runner.get_model()
    with _without_lora_wrappers(model):
        if runner.model_config.quantization:  # its scales are computed, not loaded
            runner.reload_weights(weights_iterator=tensors)
            return
        with _requiring_every_parameter(model):
            runner.reload_weights(weights_iterator=tensors)
