"""Megatron's gradient buffers and optimizer around a network."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor

from mindrl.config.schema import RoleConfig
from mindrl.models.network import Network
from mindrl.training.adamw import AdamW
from mindrl.training.offload import Offloadable


def _sum_gradients(model: list[Any], num_tokens: Any, **options: Any) -> None:
    finalize_model_grads(model, None, **options)


class Optimizer:
    def __init__(self, network: Network, role: RoleConfig) -> None:
        settings, config = role.optimizer, network.config
        self.clip, self.scales_loss = settings.clip_grad, config.fp16
        self.sharded = settings.distributed and parallel_state.get_data_parallel_world_size(True) > 1
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=self.sharded,
            overlap_grad_reduce=config.overlap_grad_reduce,
        )
        self.models = [DistributedDataParallel(config, buffers, chunk) for chunk in network.chunks]
        # With gradients on, the distributed optimizer's fp32 shards would be views that no optimizer accepts.
        self.megatron = torch.no_grad()(get_megatron_optimizer)(
            OptimizerConfig(
                lr=settings.lr,
                weight_decay=settings.weight_decay,
                bf16=config.bf16,
                fp16=config.fp16,
                params_dtype=config.params_dtype,
                initial_loss_scale=settings.initial_loss_scale,
                hysteresis=1,
                use_distributed_optimizer=self.sharded,
            ),
            self.models,
        )
        self.parts = self.megatron.chained_optimizers
        config.finalize_model_grads_func = _sum_gradients
        if config.overlap_grad_reduce:
            # Only the last micro-batch's backward pass starts the sums.
            holds = [model.no_sync for model in self.models]
            config.no_sync_func = holds if len(holds) > 1 else holds[0]
        if config.fp16:
            config.grad_scale_func = lambda loss: loss * self.parts[0].get_loss_scale()

        self.active = [part for part in self.parts if part.optimizer is not None]
        on_host = settings.swap_optimizer or role.offload.optimizer
        for part in self.active:
            part.optimizer = AdamW(part.optimizer.param_groups, settings, on_host)
        # In float32 the optimizer's tensors are the weights themselves.
        masters = (
            [tensor for part in self.active for tensor in part.get_parameters()] if config.bf16 or config.fp16 else []
        )
        self.masters = Offloadable(masters, on_host)
        gradients = [b.grad_data for model in self.models for b in model.buffers + model.expert_parallel_buffers]
        self.gradients = Offloadable(gradients, role.offload.gradients, keep_contents=False)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with self.gradients.resident():
            for model in self.models:
                model.zero_grad_buffer()
            yield
            self.megatron.zero_grad()

    @torch.no_grad()
    def step(self, lr: float, loss_is_finite: bool) -> tuple[str, float]:
        """(outcome, gradient norm before clipping). Every rank comes to the same outcome."""
        with self.masters.resident(changing=True):
            overflowed = self._unscale() if self.scales_loss else self.megatron.prepare_grads()
            norm = float(self.megatron.get_grad_norm())
            if not loss_is_finite:
                return "non-finite loss", norm
            if overflowed or not math.isfinite(norm):
                return "overflow" if overflowed else "non-finite gradient", norm
            for part in self.active:
                if self.clip:
                    clip_grad_by_total_norm_fp32(part.get_parameters(), self.clip, norm)
                for group in part.optimizer.param_groups:
                    group["lr"] = lr
            self.megatron.step_with_ready_grads()
        return "applied", norm

    def _unscale(self) -> bool:
        """Dense and expert weights have a loss scaler each. Both must follow an overflow on any rank."""
        before = self.loss_scale_state()
        overflowed = torch.tensor(float(self.megatron.prepare_grads()), device=self.parts[0].get_loss_scale().device)
        dist.all_reduce(overflowed, dist.ReduceOp.MAX)
        self.set_loss_scale_state(before)
        for part in self.parts:
            part.grad_scaler.update(bool(overflowed))
        return bool(overflowed)

    def loss_scale_state(self) -> dict[str, float] | None:
        if not self.scales_loss:
            return None
        return {name: float(value) for name, value in self.parts[0].grad_scaler.state_dict().items()}

    def set_loss_scale_state(self, state: dict[str, float] | None) -> None:
        for part in self.parts if state and self.scales_loss else ():
            assert state
            part.grad_scaler.load_state_dict(
                {**state, "scale": torch.tensor([state["scale"]], device=part.get_loss_scale().device)}
            )

    def set_step_count(self, count: int) -> None:
        for part in self.active:
            part.optimizer.set_step_count(count)

    @contextmanager
    def state(self, parameter: Tensor, kind: str, changing: bool = False) -> Iterator[tuple[slice, Tensor] | None]:
        """The stretch of a flattened parameter whose state this rank holds, and that state; or None."""
        with ExitStack() as stack:
            for part in self.active:
                if self.sharded and parameter in part.model_param_group_index_map:
                    group, index = part.model_param_group_index_map[parameter]
                    held = part._get_model_param_range_map(parameter)["param"]
                    master, span = part.optimizer.param_groups[group]["params"][index], slice(held.start, held.end)
                elif not self.sharded and getattr(parameter, "main_param", parameter) in part.optimizer.state:
                    master, span = getattr(parameter, "main_param", parameter), slice(None)
                else:
                    continue
                stack.enter_context(part.optimizer.moments[master].resident(changing))
                yield span, (master.detach() if kind == "master" else part.optimizer.state[master][kind]).view(-1)
                return
            yield None
