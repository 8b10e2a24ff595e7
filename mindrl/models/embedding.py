"""The vocabulary-parallel embedding, with no host sync and no temporary gradient the size of the table."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from mindrl.models.config import GPTConfig
from patches.operators.weight_gradients import added_to_main_grad


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose backward pass adds straight into Megatron's `main_grad`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, overlap_grad_reduce: bool) -> Tensor:
        ctx.table, ctx.rows = table, rows
        ctx.overlap_grad_reduce = overlap_grad_reduce
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.table.main_grad.index_add_(0, ctx.rows, grad.float())
        return added_to_main_grad(ctx.table, ctx.overlap_grad_reduce), None, None


def local_embedding(config: GPTConfig, table: Tensor, tokens: Tensor) -> Tensor:
    """Look `tokens` [tokens] up in this TP rank's shard of the embedding, `table` [vocabulary shard, hidden].

    Returns [tokens, hidden], with zeros for the tokens that other ranks hold. The caller all-reduces it over TP.
    """
    if config.tensor_model_parallel_size == 1:
        return _Lookup.apply(table, tokens, config.overlap_grad_reduce).to(config.params_dtype)
    rows = tokens - parallel_state.get_tensor_model_parallel_rank() * len(table)
    held = rows.clamp(0, len(table) - 1)
    return torch.where((held == rows)[:, None], _Lookup.apply(table, held, config.overlap_grad_reduce), 0)
