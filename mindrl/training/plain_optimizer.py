"""AdamW over fp32 tensors that a rank holds as blocks of Hugging Face tensors: FSDP2's shards, or LoRA's adapters."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.formats.blocks import block_folder_name, write_blocks
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region
from checkpoint_convert.source import Source
from mindrl.config.schema import RoleConfig
from mindrl.training.adamw import AdamW
from patches import Device


@dataclass(eq=False)
class Held:
    tensor: Tensor
    # Each block's name and region, and its index in `tensor`.
    blocks: list[tuple[str, Region, Any]]
    trains: bool = False
    # The ranks that hold the same, and whether this is the one of them that writes it.
    copies: int = 1
    is_first: bool = True

    def views(self, like: Tensor | None = None) -> Iterator[tuple[str, Region, Tensor]]:
        whole = (self.tensor if like is None else like).detach()
        return ((name, region, whole[index]) for name, region, index in self.blocks)

    def fill(self, source: Source, like: Tensor | None = None) -> None:
        for name, region, view in self.views(like):
            source.read_into(view, name, region)


def rank_folder(folder: Path, step: int) -> Path:
    return folder / iteration_name(step) / block_folder_name(dist.get_rank())


class PlainOptimizer:
    def __init__(
        self, held: Sequence[Held], gradients: Callable[[], list[Tensor]], role: RoleConfig, device: Device
    ) -> None:
        """`gradients` gives each tensor's, summed over the ranks, and lets go of them."""
        self.held, self.gradients, self.device, settings = held, gradients, device, role.optimizer
        # As in Megatron, vectors do not decay.
        groups = [
            {"params": tensors, "wd_mult": float(decays)}
            for decays in (True, False)
            if (tensors := [one.tensor for one in held if (one.tensor.dim() > 1) == decays and one.tensor.numel()])
        ]
        on_host = settings.swap_optimizer or role.offload.optimizer
        self.adam = AdamW(groups or [{"params": [], "wd_mult": 0.0}], settings, on_host)
        self.clip = settings.clip_grad

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        yield
        self.adam.zero_grad()

    @torch.no_grad()
    def step(self, lr: float, loss_is_finite: bool) -> tuple[str, float]:
        gradients, squares = self.gradients(), torch.zeros((), device=self.device.torch_device)
        for one, gradient in zip(self.held, gradients, strict=True):
            one.tensor.grad = gradient
            # Row by row, since one long sum in fp32 comes out low on a CPU.
            squares += torch.linalg.vector_norm(gradient, dim=-1).square().sum() / one.copies
        dist.all_reduce(squares)
        norm = math.sqrt(squares)
        if not (loss_is_finite and math.isfinite(norm)):
            return "non-finite gradient" if loss_is_finite else "non-finite loss", norm
        if gradients and self.clip and (factor := self.clip / (norm + 1e-6)) < 1:
            torch._foreach_mul_(gradients, factor)
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.adam.step()
        return "applied", norm

    @contextmanager
    def _state(self, one: Held, kind: str, changing: bool = False) -> Iterator[Tensor]:
        if kind == "master" or one.tensor not in self.adam.state:
            yield one.tensor if kind == "master" else torch.zeros((), device=one.tensor.device).expand_as(one.tensor)
            return
        with self.adam.moments[one.tensor].resident(changing):
            state = self.adam.state[one.tensor][kind]
            # An offloaded moment is gone again by the time that its file is written.
            yield state if changing or not self.adam.on_host else state.to("cpu", copy=True)

    def blocks(self, tensors: Sequence[Held], kind: str) -> Iterator[tuple[str, Region, Tensor, torch.dtype]]:
        for one in (one for one in tensors if one.is_first):
            with self._state(one, kind) as state:
                yield from ((*block, torch.float32) for block in one.views(state))

    def save(self, folder: Path, step: int, tensors: Sequence[Held], with_masters: bool) -> None:
        """As Megatron's engine does, with zeros for those of `tensors` that do not train."""
        for kind in ("exp_avg", "exp_avg_sq", *["master"] * with_masters):
            write_blocks(rank_folder(folder / "optimizer" / kind, step), self.blocks(tensors, kind))

    def load(
        self, folder: Path, step: int, model: ModelConfig, updates: int, with_masters: bool, partial: bool
    ) -> None:
        for kind in ("exp_avg", "exp_avg_sq", *["master"] * with_masters):
            source = open_checkpoint(folder / "optimizer" / kind / iteration_name(step), model, partial=partial)
            for one in (one for one in self.held if one.tensor.numel()):
                with self._state(one, kind, changing=True) as state:
                    one.fill(source, state)
        self.adam.set_step_count(updates)
