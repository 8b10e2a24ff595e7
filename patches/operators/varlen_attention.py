"""Tree attention by a kernel for sequences of varying lengths, whose causal mask is aligned bottom-right.

Each segment is one sequence. Its keys are a copy of its ancestors' followed by its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patches.operators.segment_tree import SegmentTree, Sequences

# Of one call, unless a single segment needs more. It bounds the memory that the copies take.
_MOST_KEYS = 2**18


class _Copies(torch.autograd.Function):
    """`index_select`, with the copies' gradients summed in fp32."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, source.shape
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float())
        return total.to(grad.dtype), None


@contextmanager
def _copied(sources: tuple[Tensor, Tensor], index: Tensor) -> Iterator[list[Tensor]]:
    """Rows of `sources`. An operator that saves them saves their source, and they are copied again for it."""
    copies = [_Copies.apply(source, index) for source in sources]
    origins = {(copy.data_ptr(), copy.shape): source.detach() for copy, source in zip(copies, sources, strict=True)}

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        source = origins.get((tensor.data_ptr(), tensor.shape))
        return (tensor.detach(), False) if source is None else (source, True)

    def unpack(saved: tuple[Tensor, bool]) -> Tensor:
        return saved[0].index_select(0, index) if saved[1] else saved[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield copies


def varlen_tree_attention(
    attend: Callable[[Tensor, Tensor, Tensor, Sequences, float], Tensor],
    most_sequences: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: SegmentTree,
    scale: float,
) -> Tensor:
    # The kernels want one size for keys and values, in whole 16-byte words.
    value_size, size = value.shape[-1], -(-max(key.shape[-1], value.shape[-1]) // 8) * 8
    query, key, value = (
        F.pad(t, (0, size - t.shape[-1])) if t.shape[-1] < size else t.contiguous() for t in (query, key, value)
    )
    calls, outputs = tree.as_sequences(most_sequences, _MOST_KEYS), []
    for call, queries in zip(calls, query.split([call.query_ends[-1] for call in calls]), strict=True):
        if isinstance(call.keys, slice):
            outputs.append(attend(queries, key[call.keys], value[call.keys], call, scale))
        else:
            with _copied((key, value), call.keys) as (keys, values):
                outputs.append(attend(queries, keys, values, call, scale))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[..., :value_size]
