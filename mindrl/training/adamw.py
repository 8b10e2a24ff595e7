"""The AdamW that every backend steps, with moments that can be offloaded to the host."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.adamw import adamw

from mindrl.config.schema import Optimizer
from mindrl.training.offload import Offloadable

_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.Optimizer):
    """torch's fused AdamW as Megatron's inner optimizer, whichever of Apex and Transformer Engine are installed.

    Its state exists from the start, so that loading a checkpoint only has to fill it.
    """

    def __init__(self, groups: list[dict[str, Any]], settings: Optimizer, on_host: bool) -> None:
        super().__init__(groups, {})
        self.settings, self.on_host = settings, on_host
        self.moments: dict[torch.Tensor, Offloadable] = {}
        for group in groups:
            for parameter in group["params"]:
                moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
                self.state[parameter] = {**moments, "step": torch.zeros((), device=parameter.device)}
                self.moments[parameter] = Offloadable(moments.values(), on_host)

    def set_step_count(self, count: int) -> None:
        """Set the number of steps taken so far, which the bias correction uses, for every parameter."""
        for state in self.state.values():
            state["step"].fill_(count)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters from their `grad`. With `swap_optimizer`, one's moments are resident at a time."""
        settings = self.settings
        for group in self.param_groups:
            parameters = group["params"]
            batches = [[parameter] for parameter in parameters] if settings.swap_optimizer else [parameters]
            for batch in batches:
                with ExitStack() as stack:
                    for parameter in batch:
                        stack.enter_context(self.moments[parameter].resident(changing=True))
                    states = [self.state[parameter] for parameter in batch]
                    adamw(
                        batch,
                        grads=[parameter.grad for parameter in batch],
                        exp_avgs=[state["exp_avg"] for state in states],
                        exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                        max_exp_avg_sqs=[],
                        state_steps=[state["step"] for state in states],
                        fused=True,
                        amsgrad=False,
                        beta1=settings.betas[0],
                        beta2=settings.betas[1],
                        lr=group["lr"],
                        weight_decay=settings.weight_decay * group["wd_mult"],
                        eps=settings.eps,
                        maximize=False,
                    )
