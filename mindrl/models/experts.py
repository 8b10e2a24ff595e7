"""The router and the experts that go into Megatron's MoELayer."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from mindrl.models.config import GPTConfig
from mindrl.models.linear import current_weight, empty_parameter


class Router(TopKRouter):
    """Chooses as transformers does. Megatron ranks groups by another sum, and always renormalises sigmoids."""

    # The sampler's choices, for the present micro-batch.
    routes: Tensor | None = None

    def routing(self, logits: Tensor, *args: Any, **unused: Any) -> tuple[Tensor, Tensor]:
        experts = self.config.shape.experts
        logits = logits.view(-1, experts.count)
        scores = logits.sigmoid() if experts.sigmoid else logits.softmax(-1)
        ranking = scores.detach() + self.expert_bias if experts.sigmoid else scores.detach()
        if experts.groups > 1:
            grouped = ranking.view(len(ranking), experts.groups, -1)
            strength = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
            closed = torch.ones_like(strength, dtype=torch.bool)
            closed.scatter_(1, strength.topk(experts.groups_per_token).indices, False)
            ranking = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        best = ranking.topk(experts.per_token).indices
        if self.routes is not None:
            best = torch.where(self.routes >= 0, self.routes.long(), best)
        chosen = torch.zeros_like(ranking, dtype=torch.bool).scatter_(1, best, True)

        weights = scores * chosen
        if experts.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * experts.scale
        if self.training and torch.is_grad_enabled():
            weights = self._apply_aux_loss(weights, scores / scores.sum(-1, keepdim=True), chosen)
            self._apply_expert_bias(chosen)
        return weights, chosen


class ExpertLayer(MoELayer):
    """Recomputes by itself, so that a micro-batch meets its own routes again."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recomputes, self.moe_layer_recompute = self.moe_layer_recompute, False  # type: ignore[has-type]

    def forward(self, hidden_states: Tensor, *args: Any, **unused: Any) -> tuple[Tensor, None]:
        routes = self.router.routes

        def compute(hidden: Tensor) -> Tensor:
            self.router.routes = routes
            return self._compute(hidden)

        if self.recomputes and self.training:
            return tensor_parallel.checkpoint(compute, False, hidden_states), None
        return compute(hidden_states), None

    def _compute(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)[0]


def hand_routes_over(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A hook before a transformer layer, which gets the stream and does not pass it to its experts."""
    routes = kwargs["packed_seq_params"].routes
    layer.mlp.router.routes = None if routes is None else routes[:, layer.layer_number - 1]


class GroupedExperts(MegatronModule):
    """A rank's experts as two grouped products, stored as Megatron's GroupedMLP stores them."""

    def __init__(self, num_local_experts: int, config: GPTConfig, **unused: Any) -> None:
        super().__init__(config)
        self.count, width = num_local_experts, config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.weight1 = empty_parameter(config, config.hidden_size, self.count * 2 * width)
        self.weight2 = empty_parameter(config, self.count * width, config.hidden_size)

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        device, hidden = self.config.device, self.config.hidden_size
        gate_and_up = device.grouped_matmul(
            tokens, current_weight(self, "weight1").view(self.count, hidden, -1), counts
        )
        activated = (device.swiglu(gate_and_up) * weights[:, None]).to(tokens.dtype)
        return device.grouped_matmul(
            activated, current_weight(self, "weight2").view(self.count, -1, hidden), counts
        ), None
