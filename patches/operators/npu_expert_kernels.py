"""torch-npu's operators for experts, with backward passes made of the same operators."""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from patches.operators.kernel import HALF, Kernel, Limits
from patches.operators.npu_kernels import float_limit
from patches.operators.transfer import on_device

# Values of `group_type`: the axis of a grouped GEMM that is cut into groups.
_BY_ROWS, _BY_INNER_AXIS = 0, 2


def _ends(counts: Tensor, device: torch.device) -> Tensor:
    # A running sum of int64 would run on AI CPU.
    return on_device(counts.int().cumsum(0, dtype=torch.int32).long(), device)


def _grouped(left: Tensor, right: Tensor, ends: Tensor, axis: int) -> Tensor:
    return torch_npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=3, group_type=axis, group_list_type=0
    )[0]


class _GroupedMatmul(torch.autograd.Function):
    """`reference.grouped_matmul`. Each of its gradients is one more grouped GEMM."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        inputs = inputs.contiguous()
        ends = _ends(counts, inputs.device)
        ctx.save_for_backward(inputs, weights, counts, ends)
        return _grouped(inputs, weights, ends, _BY_ROWS)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weights, counts, ends = ctx.saved_tensors
        output_grad = output_grad.contiguous()
        weight_grad = None
        if ctx.needs_input_grad[1]:
            # The documentation does not say what an empty group's result holds.
            weight_grad = _grouped(inputs.T, output_grad, ends, _BY_INNER_AXIS).view(weights.shape)
            weight_grad.masked_fill_(on_device(counts == 0, inputs.device)[:, None, None], 0)
        return _grouped(output_grad, weights.mT, ends, _BY_ROWS), weight_grad, None


def _grouped_limits(inputs: Tensor, weights: Tensor, counts: Tensor) -> Limits:
    yield float_limit(inputs)
    yield len(weights) > 1024, "up to 1024 experts on a rank"
    yield max(weights.shape[1:]) >= 65536, "matrices with sides below 65536"


def _accumulate(total: Tensor, inputs: Tensor, grads: Tensor, counts: Tensor) -> None:
    tensors = total.view(-1, total.shape[2]), inputs.contiguous(), grads.contiguous(), _ends(counts, inputs.device)
    torch_npu.npu_grouped_matmul_add_(*tensors, transpose_x=True, transpose_weight=False, group_type=_BY_INNER_AXIS)


def _accumulate_limits(total: Tensor, inputs: Tensor, grads: Tensor, counts: Tensor) -> Limits:
    yield inputs.dtype not in HALF, "float16 or bfloat16"
    yield from _grouped_limits(inputs, total, counts)


def _sum_of_copies(copies: Tensor, places: Tensor) -> Tensor:
    # The operator learns the number of copies from the shape of their weights.
    return torch_npu.npu_moe_token_unpermute(copies.contiguous(), places.flatten().int(), copies.new_ones(places.shape))


class _Permute(torch.autograd.Function):
    """`reference.permute`, whose backward pass is an unpermute."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        copies, places = torch_npu.npu_moe_token_permute(tokens.contiguous(), experts.contiguous())
        places = places.view(experts.shape).long()
        ctx.mark_non_differentiable(places)
        ctx.save_for_backward(places)
        return copies, places

    @staticmethod
    def backward(ctx: Any, copies_grad: Tensor, unused: Tensor) -> tuple[Tensor, None]:
        return _sum_of_copies(copies_grad, *ctx.saved_tensors), None


class _Unpermute(torch.autograd.Function):
    """Sums each token's copies. torch-npu's own backward pass would keep them all, for weights that are all 1."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _sum_of_copies(copies, places)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None]:
        # Sorting copies by their places puts each in its place.
        return torch_npu.npu_moe_token_permute(output_grad.contiguous(), *ctx.saved_tensors)[0], None


def _permute_limits(rows: Tensor, index: Tensor) -> Limits:
    yield rows.dtype != torch.bfloat16, "bfloat16"
    yield index.shape[1] > 512, "up to 512 experts for a token"
    yield index.numel() >= 16777215, "fewer than 16,777,215 copies"


KERNELS = {
    "grouped_matmul": Kernel("npu_grouped_matmul", _GroupedMatmul.apply, _grouped_limits),
    "accumulate_grouped_product": Kernel("npu_grouped_matmul_add_", _accumulate, _accumulate_limits),
    "permute": Kernel("npu_moe_token_permute", _Permute.apply, _permute_limits),
    "unpermute": Kernel("npu_moe_token_unpermute", _Unpermute.apply, _permute_limits),
}
