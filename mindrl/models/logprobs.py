"""Log-probs and entropy from hidden states, one tile of the logits at a time.

No vocabulary-wide tensor exists at any point: the backward pass computes each tile again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from patches import Device


@dataclass
class Head:
    device: Device
    temperature: float
    # This rank's token ids, without padding, and the ranks that hold the others.
    token_ids: range
    # (positions, vocabulary entries)
    tile: tuple[int, int]
    group: dist.ProcessGroup | None = None

    def tiles(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """(positions, vocabulary rows, their fp32 weights, logits)"""
        height, width = self.tile
        for left in range(0, len(self.token_ids), width):
            columns = slice(left, min(left + width, len(self.token_ids)))
            part = weight[columns].float()
            for top in range(0, len(hidden), height):
                rows = slice(top, min(top + height, len(hidden)))
                yield rows, columns, part, self.device.linear(hidden[rows], part)

    def locate(self, rows: slice, columns: slice, positions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Which targets lie in a tile, and their flat index there (0 for the others)."""
        row, column, width = (
            positions - rows.start,
            targets - self.token_ids.start - columns.start,
            columns.stop - columns.start,
        )
        inside = (row >= 0) & (positions < rows.stop) & (column >= 0) & (column < width)
        return inside, (row * width + column) * inside

    def reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None and self.group.size() > 1:
            dist.all_reduce(tensor, operation, self.group)
        return tensor


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, positions: Tensor, targets: Tensor, head: Head
    ) -> tuple[Tensor, Tensor]:
        scaled = hidden.float() / head.temperature
        # Running over tiles: the largest logit, the sum of exp(z), and the sum of z exp(z), for z = logit - largest.
        peak = scaled.new_full((len(scaled),), -1e30)
        mass, moment, chosen = torch.zeros_like(peak), torch.zeros_like(peak), scaled.new_zeros(len(targets))

        def raise_peak(rows: slice, higher: Tensor) -> None:
            drop = peak[rows] - higher
            moment[rows] = (moment[rows] + drop * mass[rows]) * drop.exp()
            mass[rows] *= drop.exp()
            peak[rows] = higher

        for rows, columns, _, logits in head.tiles(scaled, weight):
            inside, index = head.locate(rows, columns, positions, targets)
            chosen += torch.where(inside, logits.view(-1)[index], 0)
            raise_peak(rows, torch.maximum(peak[rows], logits.amax(1)))
            exponentials = logits.sub_(peak[rows, None]).exp()
            mass[rows] += exponentials.sum(1)
            moment[rows] += exponentials.mul_(logits).sum(1)

        raise_peak(slice(None), head.reduce(peak.clone(), dist.ReduceOp.MAX))
        mass, moment, chosen = head.reduce(torch.cat([mass, moment, chosen])).split([len(peak), len(peak), len(chosen)])
        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.save_for_backward(hidden, weight, positions, targets, peak, log_mass, entropy)
        ctx.head, ctx.main_grad = head, getattr(weight, "main_grad", None)
        ctx.set_materialize_grads(False)
        return chosen - peak[positions] - log_mass[positions], entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, positions, targets, peak, log_mass, entropy = ctx.saved_tensors
        head, scaled = ctx.head, hidden.float() / ctx.head.temperature
        logprob_grad = scaled.new_zeros(len(targets)) if logprob_grad is None else logprob_grad
        # d/dz of log p(target) is onehot - p, and of the entropy is -p (log p + entropy).
        factor = -torch.zeros_like(peak).index_add_(0, positions, logprob_grad)
        hidden_grad, weight_grad = torch.zeros_like(scaled), ctx.main_grad
        if weight_grad is None and weight.requires_grad:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)

        for rows, columns, part, logits in head.tiles(scaled, weight):
            logprobs = logits.sub_(peak[rows, None]).sub_(log_mass[rows, None])
            if entropy_grad is None:
                logit_grad = logprobs.exp_().mul_(factor[rows, None])
            else:
                logit_grad = logprobs.exp()
                logit_grad *= (
                    logprobs.add_(entropy[rows, None]).mul_(-entropy_grad[rows, None]).add_(factor[rows, None])
                )
            inside, index = head.locate(rows, columns, positions, targets)
            logit_grad.view(-1).index_add_(0, index, logprob_grad * inside)
            hidden_grad[rows] += head.device.linear(logit_grad, part.T)
            if weight_grad is not None:
                head.device.add_product(weight_grad[columns], logit_grad.T, scaled[rows])
        returned = weight_grad.to(weight.dtype) if weight_grad is not None and ctx.main_grad is None else None
        return (hidden_grad / head.temperature).to(hidden.dtype), returned, None, None, None


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, positions: Tensor, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """For each (row of `hidden`, target token) pair. One row may serve several targets."""
    logprobs, entropy = _TiledLogProbs.apply(hidden, weight, positions, targets, head)
    return logprobs, entropy.index_select(0, positions)
