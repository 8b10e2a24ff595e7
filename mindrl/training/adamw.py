from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.adamw import adamw

from mindrl.config.schema import Optimizer
from mindrl.training.offload import Offloadable

_STATE = ("exp_avg", "exp_avg_sq", "step")


class AdamW(torch.optim.Optimizer):
    """torch's fused AdamW as Megatron's inner optimizer, whichever of Apex and Transformer Engine are installed.

    Its state exists from the start, so that loading a checkpoint only has to fill it.
    """

    def __init__(self, groups: list[dict[str, Any]], settings: Optimizer, on_host: bool) -> None:
        super().__init__(groups, {})
        self.settings, self.on_host, self.moments = settings, on_host, {}
        for parameter in (parameter for group in groups for parameter in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in _STATE[:2]}
            self.state[parameter] = {**moments, "step": torch.zeros((), device=parameter.device)}
            self.moments[parameter] = Offloadable(moments.values(), on_host)

    def set_step_count(self, count: int) -> None:
        for state in self.state.values():
            state["step"].fill_(count)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        settings = self.settings
        for group in self.param_groups:
            parameters = group["params"]
            for batch in [[one] for one in parameters] if settings.swap_optimizer else [parameters]:
                with ExitStack() as stack:
                    for parameter in batch:
                        stack.enter_context(self.moments[parameter].resident(changing=True))
                    first, second, steps = ([self.state[parameter][name] for parameter in batch] for name in _STATE)
                    adamw(
                        batch,
                        [parameter.grad for parameter in batch],
                        first,
                        second,
                        [],
                        steps,
                        fused=True,
                        amsgrad=False,
                        beta1=settings.betas[0],
                        beta2=settings.betas[1],
                        lr=group["lr"],
                        weight_decay=settings.weight_decay * group["wd_mult"],
                        eps=settings.eps,
                        maximize=False,
                    )
