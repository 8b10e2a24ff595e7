"""The norm that goes into Megatron's layer specs."""

import torch
from torch import Tensor

from mindrl.models.config import GPTConfig
from mindrl.models.linear import empty_parameter


class RMSNorm(torch.nn.Module):
    """RMSNorm over the last dimension, by the device's kernel. Megatron's torch norm refuses sequence parallelism."""

    def __init__(self, config: GPTConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.normalize = config.device.rms_norm
        self.weight = empty_parameter(config, hidden_size)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.normalize(inputs, self.weight, self.eps)
