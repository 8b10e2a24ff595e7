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
from patches.operators.weight_gradients import added_to_main_grad


@dataclass
class Head:
    device: Device
    temperature: float
    # This rank's token ids, without padding, and the ranks that hold the others.
    token_ids: range
    # (positions, vocabulary entries)
    tile: tuple[int, int]
    group: dist.ProcessGroup | None = None
    # Megatron's overlapped reduction learns that a gradient is complete from autograd, which must then deliver one.
    signals_gradient: bool = False

    def tiles(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """(positions, vocabulary rows, their weights, fp32 logits before the temperature)"""
        height, width = self.tile
        for left in range(0, len(self.token_ids), width):
            columns = slice(left, min(left + width, len(self.token_ids)))
            part = weight[columns]
            for top in range(0, len(hidden), height):
                rows = slice(top, min(top + height, len(hidden)))
                yield rows, columns, part, self.device.wide_linear(hidden[rows], part)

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


def _under(higher: Tensor, peak: Tensor, mass: Tensor, moment: Tensor) -> Tensor:
    """The mass and moment, counted from a higher peak."""
    drop = peak - higher
    return torch.stack([mass, moment + drop * mass]) * drop.exp()


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, positions: Tensor, targets: Tensor, head: Head
    ) -> tuple[Tensor, Tensor]:
        scale = 1 / head.temperature
        # Running over tiles: the largest logit, the sum of exp(z), and the sum of z exp(z), for z = logit - largest.
        peak = hidden.new_full((len(hidden),), -1e30, dtype=torch.float32)
        mass, moment, chosen = torch.zeros_like(peak), torch.zeros_like(peak), peak.new_zeros(len(targets))

        for rows, columns, _, logits in head.tiles(hidden, weight):
            inside, index = head.locate(rows, columns, positions, targets)
            chosen += torch.where(inside, logits.view(-1)[index], 0) * scale
            tile = head.device.softmax_statistics(logits, scale)
            higher = torch.maximum(peak[rows], tile[0])
            mass[rows], moment[rows] = _under(higher, peak[rows], mass[rows], moment[rows]) + _under(higher, *tile)
            peak[rows] = higher

        highest = head.reduce(peak.clone(), dist.ReduceOp.MAX)
        (mass, moment), peak = _under(highest, peak, mass, moment), highest
        mass, moment, chosen = head.reduce(torch.cat([mass, moment, chosen])).split([len(peak), len(peak), len(chosen)])
        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.save_for_backward(hidden, weight, positions, targets, peak, log_mass, entropy)
        ctx.head, ctx.parameter, ctx.main_grad = head, weight, getattr(weight, "main_grad", None)
        ctx.set_materialize_grads(False)
        return chosen - peak[positions] - log_mass[positions], entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, positions, targets, peak, log_mass, entropy = ctx.saved_tensors
        head, scale = ctx.head, 1 / ctx.head.temperature
        picked = peak.new_zeros(len(targets)) if logprob_grad is None else logprob_grad * scale
        # d/dz of log p(target) is onehot - p, and of the entropy is -p (log p + entropy).
        constant, slope = -torch.zeros_like(peak).index_add_(0, positions, picked), None
        if entropy_grad is not None:
            slope = -entropy_grad * scale
            constant += slope * entropy
        hidden_grad, weight_grad = torch.zeros_like(hidden, dtype=torch.float32), ctx.main_grad
        if weight_grad is None and weight.requires_grad:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)

        for rows, columns, part, logits in head.tiles(hidden, weight):
            by_row = peak[rows], log_mass[rows], constant[rows], None if slope is None else slope[rows]
            logit_grad = head.device.logit_gradients(logits, scale, *by_row)
            inside, index = head.locate(rows, columns, positions, targets)
            logit_grad.view(-1).index_add_(0, index, picked * inside)
            logit_grad = head.device.for_wide_linear(logit_grad, part)
            hidden_grad[rows] += head.device.wide_linear(logit_grad, part.T)
            if weight_grad is not None:
                head.device.add_product(weight_grad[columns], logit_grad.T, hidden[rows])
        if ctx.main_grad is not None:
            weight_grad = added_to_main_grad(ctx.parameter, head.signals_gradient)
        return (
            hidden_grad.to(hidden.dtype),
            None if weight_grad is None else weight_grad.to(weight.dtype),
            None,
            None,
            None,
        )


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, positions: Tensor, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """For each (row of `hidden`, target token) pair. One row may serve several targets."""
    logprobs, entropy = _TiledLogProbs.apply(hidden, weight, positions, targets, head)
    return logprobs, entropy.index_select(0, positions)
