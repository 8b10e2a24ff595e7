"""Megatron's gradient buffers and optimizer around a network."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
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


def _all_reduce_gradients(model: list[Any], num_tokens: Any, **options: Any) -> None:
    """Megatron's `finalize_model_grads`, without its division by the tokens: the loss has its denominator."""
    finalize_model_grads(model, None, **options)


class Optimizer:
    """Gradient accumulation in fp32, the all-reduce, clipping and the AdamW step, for a Megatron network.

    `models` are the network's chunks in Megatron's DDP wrapper. `sharded` says that this is the distributed optimizer
    (ZeRO-1). `parts` are Megatron's chained optimizers, for dense and for expert weights.
    """

    def __init__(self, network: Network, role_config: RoleConfig) -> None:
        settings = role_config.optimizer
        config = network.config
        self.clip = settings.clip_grad
        self.scales_loss = config.fp16
        self.sharded = (
            settings.distributed and parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
        )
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
        config.finalize_model_grads_func = _all_reduce_gradients
        if config.overlap_grad_reduce:
            # Only the last micro-batch's backward pass starts the all-reduce.
            holds = [model.no_sync for model in self.models]
            config.no_sync_func = holds if len(holds) > 1 else holds[0]
        if config.fp16:
            config.grad_scale_func = lambda loss: loss * self.parts[0].get_loss_scale()

        self.active = [part for part in self.parts if part.optimizer is not None]
        on_host = settings.swap_optimizer or role_config.offload.optimizer
        for part in self.active:
            part.optimizer = AdamW(part.optimizer.param_groups, settings, on_host)
        # In float32 the optimizer's tensors are the weights themselves.
        masters = []
        if config.bf16 or config.fp16:
            masters = [tensor for part in self.active for tensor in part.get_parameters()]
        self.masters = Offloadable(masters, on_host)
        gradients = [
            buffer.grad_data for model in self.models for buffer in model.buffers + model.expert_parallel_buffers
        ]
        self.gradients = Offloadable(gradients, role_config.offload.gradients, keep_contents=False)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Surround an update's backward passes and its `step`. The gradient buffers start as zeros on the device."""
        with self.gradients.resident():
            for model in self.models:
                model.zero_grad_buffer()
            yield
            self.megatron.zero_grad()

    @torch.no_grad()
    def step(self, lr: float, loss_is_finite: bool) -> tuple[str, float]:
        """Clip the gradients and step, unless something is not finite. Every rank comes to the same outcome.

        Returns the outcome (`applied`, `overflow`, `non-finite loss` or `non-finite gradient`) and the gradient's norm
        before clipping.
        """
        with self.masters.resident(changing=True):
            overflowed = self._unscale() if self.scales_loss else self.megatron.prepare_grads()
            norm = float(self.megatron.get_grad_norm())
            if not loss_is_finite:
                return "non-finite loss", norm
            if overflowed:
                return "overflow", norm
            if not math.isfinite(norm):
                return "non-finite gradient", norm
            for part in self.active:
                if self.clip:
                    clip_grad_by_total_norm_fp32(part.get_parameters(), self.clip, norm)
                for group in part.optimizer.param_groups:
                    group["lr"] = lr
            self.megatron.step_with_ready_grads()
        return "applied", norm

    def _unscale(self) -> bool:
        """Divide float16's loss scale out of the gradients, and return whether any rank overflowed.

        Dense and expert weights have a loss scaler each. Both must follow an overflow on any rank.
        """
        before = self.loss_scale_state()
        overflowed = torch.tensor(float(self.megatron.prepare_grads()), device=self.parts[0].get_loss_scale().device)
        dist.all_reduce(overflowed, dist.ReduceOp.MAX)
        self.set_loss_scale_state(before)
        for part in self.parts:
            part.grad_scaler.update(bool(overflowed))
        return bool(overflowed)

    def loss_scale_state(self) -> dict[str, float] | None:
        """The loss scaler's state as plain numbers, for a checkpoint; or None unless the run is in float16."""
        if not self.scales_loss:
            return None
        return {name: float(value) for name, value in self.parts[0].grad_scaler.state_dict().items()}

    def set_loss_scale_state(self, state: dict[str, float] | None) -> None:
        """Give every loss scaler a state from `loss_scale_state`, if there is one and the run is in float16."""
        if not state or not self.scales_loss:
            return
        for part in self.parts:
            part.grad_scaler.load_state_dict(
                {**state, "scale": torch.tensor([state["scale"]], device=part.get_loss_scale().device)}
            )

    def set_step_count(self, count: int) -> None:
        """Set the number of steps taken so far, which Adam's bias correction uses."""
        for part in self.active:
            part.optimizer.set_step_count(count)

    def _master(self, parameter: Tensor) -> tuple[AdamW, Tensor, range] | None:
        """This rank's fp32 master of a parameter, between its optimizer and the elements that it covers."""
        for part in self.active:
            if self.sharded and parameter in part.model_param_group_index_map:
                group, index = part.model_param_group_index_map[parameter]
                held = part._get_model_param_range_map(parameter)["param"]
                return part.optimizer, part.optimizer.param_groups[group]["params"][index], range(held.start, held.end)
            master = getattr(parameter, "main_param", parameter)
            if not self.sharded and master in part.optimizer.state:
                return part.optimizer, master, range(parameter.numel())
        return None

    def span(self, parameter: Tensor) -> range:
        """The elements of a flattened parameter whose optimizer state this rank holds. There may be none."""
        found = self._master(parameter)
        return found[2] if found else range(0)

    def state(self, parameter: Tensor, kind: str, parameters: Offloadable) -> Tensor:
        """The flat fp32 `weights`, `exp_avg` or `exp_avg_sq` of a parameter's `span`, where it lies now.

        `parameters` offloads the model's weights, which in float32 are the master weights too.
        """
        found = self._master(parameter)
        assert found
        adam, master, _ = found
        if kind != "weights":
            return adam.moments[master].locate(adam.state[master][kind]).view(-1)
        holder = parameters if parameter.dtype == torch.float32 else self.masters
        return holder.locate(master).view(-1)

    @torch.no_grad()
    def copy_masters_to_weights(self) -> None:
        """Round the master weights into the model's, and all-gather those, as at the end of a step."""
        with self.masters.resident():
            for part in self.active:
                if self.sharded or part.config.bf16 or part.config.fp16:
                    part._copy_main_params_to_model_params()
        if self.sharded:
            for model in self.models:
                model.start_param_sync()
