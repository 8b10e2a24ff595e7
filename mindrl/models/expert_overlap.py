"""Overlaps expert parallelism's all-to-alls with the experts' GEMMs, in the forward and the backward pass."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindrl.models.experts import ExpertLayer


class _Exchange:
    """An all-to-all that runs between `_Send` and `_Receive`. Its gradient travels back between the same points."""

    def __init__(self, group: dist.ProcessGroup, sent: Any, received: Any) -> None:
        self.group = group
        self.sent, self.received = sent.tolist(), received.tolist()

    def start(self, tensor: Tensor, backward: bool) -> Tensor:
        sent, received = (self.received, self.sent) if backward else (self.sent, self.received)
        arriving = tensor.new_empty(sum(received), *tensor.shape[1:])
        work = dist.all_to_all_single(arriving, tensor.contiguous(), received, sent, self.group, async_op=True)
        self.under_way = work, arriving.detach()
        return arriving

    def finish(self) -> Tensor:
        work, arrived = self.under_way
        del self.under_way  # so that the buffer does not live until the backward pass
        work.wait()
        return arrived


class _Send(torch.autograd.Function):
    """Starts the exchange. In the backward pass, waits for the gradient that `_Receive` sent back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.start(tensor, backward=False)

    @staticmethod
    def backward(ctx: Any, unused: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.finish(), None


class _Receive(torch.autograd.Function):
    """Waits for the exchange. In the backward pass, starts sending the gradient back."""

    @staticmethod
    def forward(ctx: Any, arriving: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.exchange.start(grad, backward=True)
        return grad, None


def _send(tensor: Tensor, group: dist.ProcessGroup, sent: Any, received: Any) -> tuple[Tensor, _Exchange]:
    """Start an all-to-all with these split sizes. Returns the arguments for the `_Receive` that waits for it."""
    exchange = _Exchange(group, sent, received)
    return _Send.apply(tensor, exchange), exchange


class OverlappedExpertLayer(ExpertLayer):
    """An MoE layer whose experts work on one half of the tokens while the other half is in its all-to-all."""

    def _compute(self, hidden: Tensor) -> Tensor:
        # Decoding has too few tokens to gain from twice the calls.
        if not self.training:
            return super()._compute(hidden)
        weights, chosen = self.route(hidden)
        # Megatron's dispatcher remembers one batch, so each half has its own.
        halves = [copy.copy(self.token_dispatcher) for _ in range(2)]
        parts = zip(halves, *(tensor.tensor_split(2) for tensor in (hidden, chosen, weights)), strict=True)
        sorted_halves = []
        for half, *tensors in parts:
            sorted_halves.append(half.dispatch_preprocess(*tensors))
            half.tokens_per_expert = half._maybe_dtoh_and_synchronize("before_ep_alltoall", half.tokens_per_expert)
        # Both halves are dispatched at once. The second travels while the experts work on the first.
        outbound = [
            [_send(tensor, half.ep_group, half.input_splits, half.output_splits) for tensor in tensors]
            for half, tensors in zip(halves, sorted_halves, strict=True)
        ]
        shared = self.shared_experts_compute(hidden)
        inbound = []
        for half, travelling in zip(halves, outbound, strict=True):
            arrived = (_Receive.apply(*one) for one in travelling)  # the tokens and their routing weights
            output, _ = self.experts(*half.dispatch_postprocess(*arrived))
            inbound.append(_send(half.combine_preprocess(output), half.ep_group, half.output_splits, half.input_splits))
        routed = torch.cat(
            [half.combine_postprocess(_Receive.apply(*one)) for half, one in zip(halves, inbound, strict=True)]
        )
        return routed if shared is None else routed + shared
