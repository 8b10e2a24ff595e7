"""The core attention module that goes into Megatron's `SelfAttention`."""

from typing import Any

import torch
from torch import Tensor

from mindrl.models.stream import Stream


class CoreAttention(torch.nn.Module):
    """Applies RoPE at the stream's positions, and attends as the stream says.

    Queries, keys, values and the result are [tokens, heads, head size]. The stream takes the place of a mask.
    """

    def __init__(self, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self.layer = layer_number

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Stream, **unused: Any
    ) -> Tensor:
        stream = packed_seq_params
        return stream.attend(self.layer, stream.rotate(query), stream.rotate(key), value)
